//! The launches that Slurm has yet to take, and whose turn it is.
//!
//! Each namespace has a *lane* for each partition. Lanes take turns, and a refusal pauses only its
//! own. A paused lane tries one launch now and then, and the pause ends when Slurm takes one.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use crate::slurm::Failure;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// How long a lane with nothing in it stays paused. A Job retries a pod within six minutes.
const MEMORY: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneId {
    pub(super) namespace: String,
    pub(super) partition: String,
}

#[derive(Default)]
struct Lane {
    /// The line's serial number when this lane last had a turn.
    served: u64,
    pause: Option<Pause>,
}

struct Pause {
    failure: Failure,
    refused_at: Instant,
    length: Duration,
    probe_at: Instant,
    /// Whether it has met an unknown refusal, for which one launch at most fails.
    has_met_unknown: bool,
    /// How many jobs have left Slurm since the refusal, less those submitted in their place.
    vacancies: u32,
}

/// On what grounds a launch may be submitted.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Free,
    Vacancy,
    /// To learn whether the pause is over.
    Probe,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Trying(Pass, Instant),
    /// Slurm may have made its job after all. It joins again once a poll has shown that it did not.
    Resting,
}

struct Ticket {
    lane: LaneId,
    serial: u64,
    tries: u32,
    stage: Stage,
}

pub(super) struct Line {
    tickets: BTreeMap<String, Ticket>,
    lanes: BTreeMap<LaneId, Lane>,
    serial: u64,
    most_at_once: usize,
}

impl Lane {
    fn pass(&self, ticket: &Ticket, now: Instant) -> Option<Pass> {
        let Some(pause) = &self.pause else {
            return Some(Pass::Free);
        };
        match pause.failure {
            Failure::Full(_) if pause.vacancies > 0 => Some(Pass::Vacancy),
            Failure::Full(_) => None,
            // The refusal may have been of something that only other launches ask for.
            _ => (ticket.tries == 0).then_some(Pass::Free),
        }
        .or((pause.probe_at <= now).then_some(Pass::Probe))
    }
}

impl Line {
    pub(super) fn new(most_at_once: usize) -> Self {
        Self {
            tickets: BTreeMap::new(),
            lanes: BTreeMap::new(),
            serial: 0,
            most_at_once,
        }
    }

    /// A launch that has been in line before keeps its place.
    pub(super) fn join(&mut self, name: &str, lane: LaneId) {
        self.serial += 1;
        self.lanes.entry(lane.clone()).or_default();
        let ticket = self.tickets.entry(name.to_owned()).or_insert(Ticket {
            lane,
            serial: self.serial,
            tries: 0,
            stage: Stage::Waiting,
        });
        ticket.stage = Stage::Waiting;
    }

    pub(super) fn leave(&mut self, name: &str) {
        self.tickets.remove(name);
    }

    /// The next launch to submit. Its outcome must be given to [`Self::accepted`] or [`Self::refused`].
    pub(super) fn next(&mut self, now: Instant, is_open: impl Fn(&str) -> bool) -> Option<String> {
        let is_trying = |ticket: &&Ticket| matches!(ticket.stage, Stage::Trying(..));
        if self.tickets.values().filter(is_trying).count() >= self.most_at_once {
            return None;
        }
        let ready = self.tickets.iter_mut().filter_map(|(name, ticket)| {
            let lane = self.lanes.get(&ticket.lane)?;
            let is_ready = ticket.stage == Stage::Waiting && is_open(&ticket.lane.partition);
            let pass = lane.pass(ticket, now).filter(|_| is_ready)?;
            // Probes go round, so that one hopeless launch cannot keep its lane paused.
            let tries = if pass == Pass::Probe { ticket.tries } else { 0 };
            Some(((lane.served, tries, ticket.serial), name, ticket, pass))
        });
        let (_, name, ticket, pass) = ready.min_by_key(|(order, ..)| *order)?;
        ticket.stage = Stage::Trying(pass, now);
        ticket.tries = ticket.tries.saturating_add(1);
        let lane = self.lanes.get_mut(&ticket.lane)?;
        self.serial += 1;
        lane.served = self.serial;
        match (pass, &mut lane.pause) {
            (Pass::Vacancy, Some(pause)) => pause.vacancies -= 1,
            (Pass::Probe, Some(pause)) => {
                pause.length = LONGEST_PAUSE.min(pause.length * 2);
                pause.probe_at = now + pause.length;
            }
            _ => {}
        }
        Some(name.clone())
    }

    pub(super) fn accepted(&mut self, name: &str) {
        if let Some(ticket) = self.tickets.remove(name)
            && let Stage::Trying(Pass::Free | Pass::Probe, began) = ticket.stage
            && let Some(lane) = self.lanes.get_mut(&ticket.lane)
        {
            // One that was under way before the refusal says nothing of it.
            lane.pause.take_if(|pause| pause.refused_at < began);
        }
    }

    /// Returns whether the launch must fail. If not, it waits to [join](Self::join) again.
    pub(super) fn refused(&mut self, name: &str, failure: &Failure, now: Instant) -> bool {
        let Some(ticket) = self.tickets.get_mut(name) else {
            return false;
        };
        ticket.stage = Stage::Resting;
        if let Failure::Refused(_) = failure {
            return true;
        }
        let mut pauses = self.lanes.values().filter_map(|lane| lane.pause.as_ref());
        let is_news = !pauses.any(|pause| pause.failure == *failure);
        let lane = self.lanes.entry(ticket.lane.clone()).or_default();
        let pause = lane.pause.get_or_insert(Pause {
            failure: failure.clone(),
            refused_at: now,
            length: SHORTEST_PAUSE,
            probe_at: now + SHORTEST_PAUSE,
            has_met_unknown: false,
            vacancies: 0,
        });
        (pause.failure, pause.refused_at, pause.vacancies) = (failure.clone(), now, 0);
        let Failure::Unknown(_) = failure else {
            return false;
        };
        !mem::replace(&mut pause.has_met_unknown, true) && is_news
    }

    /// One of the bridge's jobs has left Slurm. A limit may be on the user, and so on every lane.
    pub(super) fn note_vacancy(&mut self) {
        for pause in self.lanes.values_mut().filter_map(|it| it.pause.as_mut()) {
            pause.vacancies = pause.vacancies.saturating_add(1);
        }
    }

    /// The refusal that a launch waits out.
    pub(super) fn hindrance(&self, name: &str, now: Instant) -> Option<&Failure> {
        let ticket = self.tickets.get(name)?;
        let lane = self.lanes.get(&ticket.lane)?;
        let is_hindered = ticket.tries > 0 || lane.pass(ticket, now) != Some(Pass::Free);
        Some(&lane.pause.as_ref().filter(|_| is_hindered)?.failure)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tickets.contains_key(name)
    }

    pub(super) fn forget_idle_lanes(&mut self, now: Instant) {
        self.lanes.retain(|id, lane| {
            (lane.pause.as_ref()).is_some_and(|pause| now < pause.refused_at + MEMORY)
                || self.tickets.values().any(|ticket| ticket.lane == *id)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Launches are named for their namespace, which is one letter.
    struct Rig {
        line: Line,
        now: Instant,
        taken: Vec<String>,
        failed: Vec<String>,
    }

    impl Rig {
        fn of(names: &str) -> Self {
            let mut rig = Self {
                line: Line::new(2),
                now: Instant::now(),
                taken: Vec::new(),
                failed: Vec::new(),
            };
            rig.join(names);
            rig
        }

        fn join(&mut self, names: &str) {
            for name in names.split_whitespace() {
                let lane = LaneId {
                    namespace: name[..1].into(),
                    partition: "batch".into(),
                };
                self.line.join(name, lane);
            }
        }

        /// Submits all that may be after that long, and returns how many times Slurm was asked.
        fn run(&mut self, after: Duration, slurm: impl Fn(&str) -> Option<Failure>) -> usize {
            self.now += after + Duration::from_millis(1);
            self.line.forget_idle_lanes(self.now);
            let (mut asked, mut resting) = (0, Vec::new());
            while let Some(name) = self.line.next(self.now, |_| true) {
                asked += 1;
                match slurm(&name) {
                    None => {
                        self.line.accepted(&name);
                        self.taken.push(name);
                    }
                    Some(failure) if self.line.refused(&name, &failure, self.now) => {
                        self.line.leave(&name);
                        self.failed.push(name);
                    }
                    Some(_) => resting.push(name),
                }
                self.now += Duration::from_millis(1);
            }
            self.join(&resting.join(" "));
            asked
        }
    }

    const AT_ONCE: Duration = Duration::ZERO;
    const A_DAY: Duration = Duration::from_hours(24);

    fn unknown() -> Failure {
        Failure::Unknown("Closed for the weekend".into())
    }

    #[test]
    fn lanes_take_turns_a_few_at_a_time_and_only_on_an_open_partition() {
        let mut rig = Rig::of("a1 a2 a3 b1");
        assert_eq!(rig.line.next(rig.now, |_| false), None);
        let next = [(); 3].map(|()| rig.line.next(rig.now, |_| true));
        assert_eq!(next, [Some("a1".into()), Some("b1".into()), None]);
    }

    #[test]
    fn an_unknown_refusal_fails_one_launch_of_all_tenants_and_the_rest_outlast_it() {
        let mut rig = Rig::of("a1 a2 a3 b1 b2");
        rig.run(AT_ONCE, |_| Some(unknown()));
        assert_eq!(rig.line.hindrance("b2", rig.now), Some(&unknown()));
        for _ in 0..100 {
            assert_eq!(rig.run(LONGEST_PAUSE, |_| Some(unknown())), 2);
        }
        rig.run(LONGEST_PAUSE, |_| None);
        assert_eq!((rig.failed, rig.taken.len()), (vec!["a1".into()], 4));
    }

    #[test]
    fn a_pause_outlasts_the_launch_that_failed_but_not_for_ever() {
        let mut rig = Rig::of("a1");
        rig.run(AT_ONCE, |_| Some(unknown()));
        rig.join("a2");
        rig.run(MEMORY / 2, |_| Some(unknown()));
        rig.line.leave("a2");
        rig.run(MEMORY, |_| None);
        rig.join("a3");
        rig.run(AT_ONCE, |_| Some(unknown()));
        assert_eq!(rig.failed, ["a1", "a3"]);
    }

    #[test]
    fn bad_launches_stop_no_good_one_and_fail_only_when_it_shows_them_to_be_bad() {
        let filter = |name: &str| name.ends_with("bad").then(unknown);
        let mut rig = Rig::of("a1bad a2bad a3bad a4bad b1");
        rig.run(AT_ONCE, filter);
        assert_eq!((rig.failed.len(), rig.taken.len()), (1, 1));
        // A launch that Slurm takes shows that the refusal is of particular ones.
        rig.join("a5");
        rig.run(AT_ONCE, filter);
        assert_eq!((rig.failed.len(), rig.taken.len()), (2, 2));
        rig.run(A_DAY, filter);
        rig.run(LONGEST_PAUSE, filter);
        assert_eq!(rig.failed.len(), 2);
    }

    #[test]
    fn only_a_lasting_refusal_fails_every_launch_that_meets_it() {
        let mut rig = Rig::of("a1 a2");
        let outage = |_: &str| Some(Failure::Unanswered("down".into()));
        rig.run(AT_ONCE, outage);
        rig.run(A_DAY, outage);
        assert!(rig.failed.is_empty());
        rig.run(LONGEST_PAUSE, |_| Some(Failure::Refused("bad".into())));
        rig.run(LONGEST_PAUSE, |_| Some(Failure::Refused("bad".into())));
        assert_eq!(rig.failed.len(), 2);
    }

    #[test]
    fn at_a_limit_on_submissions_each_job_that_ends_lets_in_the_next() {
        let mut rig = Rig::of("a1 a2 a3 a4");
        let full = |_: &str| Some(Failure::Full("AssocMaxSubmitJobLimit".into()));
        assert_eq!(rig.run(AT_ONCE, full), 1);
        assert_eq!(rig.run(AT_ONCE, full), 0);
        for _ in 0..2 {
            rig.line.note_vacancy();
            assert_eq!(rig.run(AT_ONCE, |_| None), 1);
        }
        // The limit has been raised.
        rig.run(SHORTEST_PAUSE, |_| None);
        assert_eq!(rig.taken, ["a1", "a2", "a3", "a4"]);
    }
}
