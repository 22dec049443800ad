//! The launches that Slurm has yet to take, and whose turn it is.
//!
//! Each namespace has a *backlog* for each partition, in Sluice's order. Backlogs take turns, and a
//! refusal pauses only its own. A paused backlog tries one launch now and then, and the pause ends
//! when Slurm takes one.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{record::Rank, slurm::Failure};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// How long a backlog with nothing in it stays paused. A Job retries a pod within six minutes.
const MEMORY: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct BacklogId {
    pub(super) namespace: String,
    pub(super) partition: String,
}

#[derive(Default)]
struct Backlog {
    /// The line's serial number when this backlog last had a turn.
    served: u64,
    pause: Option<Pause>,
}

/// What is known of the refusals that have paused a backlog. It outlasts the process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Refusal {
    /// The latest.
    pub(super) failure: Failure,
    /// Whether launches may wait for long. One command that went unanswered does not show that.
    pub(super) persists: bool,
    /// Whether one was unknown, for which one launch at most fails.
    has_met_unknown: bool,
}

struct Pause {
    refusal: Refusal,
    refused_at: Instant,
    length: Duration,
    probe_at: Instant,
    /// How many jobs have left Slurm since the refusal, less those submitted in their place.
    openings: u32,
}

impl Pause {
    fn new(refusal: Refusal, now: Instant) -> Self {
        Self {
            refusal,
            refused_at: now,
            length: SHORTEST_PAUSE,
            probe_at: now + SHORTEST_PAUSE,
            openings: 0,
        }
    }

    fn is_full(&self) -> bool {
        matches!(self.refusal.failure, Failure::Full(_))
    }
}

/// On what grounds a launch may be submitted.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Free,
    /// In the place of a job that has left Slurm.
    Opening,
    /// To learn whether the pause is over.
    Probe,
}

#[derive(Clone, Copy, PartialEq)]
enum WaiterState {
    Waiting,
    Trying(Pass, Instant),
    /// Slurm may have made its job after all. It joins again once a poll has shown that it did not.
    Resting,
}

struct Waiter {
    backlog: BacklogId,
    rank: Rank,
    serial: u64,
    tries: u32,
    state: WaiterState,
}

pub(super) struct Line {
    waiters: BTreeMap<String, Waiter>,
    backlogs: BTreeMap<BacklogId, Backlog>,
    serial: u64,
    most_at_once: usize,
}

impl Backlog {
    fn pass(&self, waiter: &Waiter, now: Instant) -> Option<Pass> {
        let Some(pause) = &self.pause else {
            return Some(Pass::Free);
        };
        match pause.refusal.failure {
            Failure::Full(_) if pause.openings > 0 => Some(Pass::Opening),
            Failure::Full(_) => None,
            // The refusal may have been of something that only other launches ask for.
            _ => (waiter.tries == 0).then_some(Pass::Free),
        }
        .or((pause.probe_at <= now).then_some(Pass::Probe))
    }
}

impl Line {
    /// `paused` is what [`Self::paused`] last returned, before a restart.
    pub(super) fn new(
        most_at_once: usize,
        paused: Vec<(BacklogId, Refusal)>,
        now: Instant,
    ) -> Self {
        let restore = |(id, refusal)| {
            (
                id,
                Backlog {
                    served: 0,
                    pause: Some(Pause::new(refusal, now)),
                },
            )
        };
        Self {
            waiters: BTreeMap::new(),
            backlogs: paused.into_iter().map(restore).collect(),
            serial: 0,
            most_at_once,
        }
    }

    /// The pauses that must survive a restart.
    pub(super) fn paused(&self) -> Vec<(BacklogId, Refusal)> {
        let paused = self
            .backlogs
            .keys()
            .filter_map(|id| Some((id.clone(), self.refusal_of(id)?.clone())));
        paused.filter(|(_, refusal)| refusal.persists).collect()
    }

    pub(super) fn refusal_of(&self, backlog: &BacklogId) -> Option<&Refusal> {
        Some(&self.backlogs.get(backlog)?.pause.as_ref()?.refusal)
    }

    /// A launch that has been in line before keeps its place.
    pub(super) fn join(&mut self, name: &str, backlog: BacklogId, rank: Rank) {
        self.serial += 1;
        self.backlogs.entry(backlog.clone()).or_default();
        let waiter = self.waiters.entry(name.to_owned()).or_insert(Waiter {
            backlog,
            rank,
            serial: self.serial,
            tries: 0,
            state: WaiterState::Waiting,
        });
        waiter.state = WaiterState::Waiting;
    }

    pub(super) fn leave(&mut self, name: &str) {
        self.waiters.remove(name);
    }

    /// The next launch to submit. Its outcome must be given to [`Self::accepted`] or [`Self::refused`].
    pub(super) fn next(&mut self, now: Instant, is_open: impl Fn(&str) -> bool) -> Option<String> {
        let is_trying = |waiter: &&Waiter| matches!(waiter.state, WaiterState::Trying(..));
        if self.waiters.values().filter(is_trying).count() >= self.most_at_once {
            return None;
        }
        let ready = self.waiters.iter_mut().filter_map(|(name, waiter)| {
            let backlog = self.backlogs.get(&waiter.backlog)?;
            let is_ready =
                waiter.state == WaiterState::Waiting && is_open(&waiter.backlog.partition);
            let pass = backlog.pass(waiter, now).filter(|_| is_ready)?;
            // Probes go round, so that one hopeless launch cannot keep its backlog paused. A limit
            // on submissions is the same for all.
            let goes_round =
                pass == Pass::Probe && !backlog.pause.as_ref().is_some_and(Pause::is_full);
            let tries = if goes_round { waiter.tries } else { 0 };
            Some((
                (backlog.served, tries, waiter.rank, waiter.serial),
                name,
                waiter,
                pass,
            ))
        });
        let (_, name, waiter, pass) = ready.min_by_key(|(order, ..)| *order)?;
        waiter.state = WaiterState::Trying(pass, now);
        waiter.tries = waiter.tries.saturating_add(1);
        let backlog = self.backlogs.get_mut(&waiter.backlog)?;
        self.serial += 1;
        backlog.served = self.serial;
        match (pass, &mut backlog.pause) {
            (Pass::Opening, Some(pause)) => pause.openings -= 1,
            (Pass::Probe, Some(pause)) => {
                pause.length = LONGEST_PAUSE.min(pause.length * 2);
                pause.probe_at = now + pause.length;
            }
            _ => {}
        }
        Some(name.clone())
    }

    pub(super) fn accepted(&mut self, name: &str) {
        if let Some(waiter) = self.waiters.remove(name)
            && let WaiterState::Trying(Pass::Free | Pass::Probe, began) = waiter.state
            && let Some(backlog) = self.backlogs.get_mut(&waiter.backlog)
        {
            // One that was under way before the refusal says nothing of it.
            backlog.pause.take_if(|pause| pause.refused_at < began);
        }
    }

    /// Returns whether the launch must fail. If not, it waits to [join](Self::join) again.
    pub(super) fn refused(&mut self, name: &str, failure: &Failure, now: Instant) -> bool {
        let Some(waiter) = self.waiters.get_mut(name) else {
            return false;
        };
        waiter.state = match failure {
            // Slurm surely made no job, and the next opening is this launch's.
            Failure::Full(_) => WaiterState::Waiting,
            _ => WaiterState::Resting,
        };
        if let Failure::Refused(_) = failure {
            return true;
        }
        let mut pauses = self
            .backlogs
            .values()
            .filter_map(|backlog| backlog.pause.as_ref());
        let is_news = !pauses.any(|pause| pause.refusal.failure == *failure);
        let backlog = self.backlogs.entry(waiter.backlog.clone()).or_default();
        let first = Refusal {
            failure: failure.clone(),
            persists: false,
            has_met_unknown: false,
        };
        let pause = backlog.pause.get_or_insert(Pause::new(first, now));
        (pause.refused_at, pause.openings) = (now, 0);
        let refusal = &mut pause.refusal;
        refusal.failure = failure.clone();
        // A second try follows a poll that Slurm answered, so Slurm is not simply down.
        refusal.persists |= waiter.tries > 1 || !matches!(failure, Failure::Unanswered(_));
        matches!(failure, Failure::Unknown(_))
            && !mem::replace(&mut refusal.has_met_unknown, true)
            && is_news
    }

    /// One of the bridge's jobs has left Slurm. A limit may be on the user, and so on every backlog.
    pub(super) fn note_opening(&mut self) {
        for pause in self
            .backlogs
            .values_mut()
            .filter_map(|it| it.pause.as_mut())
        {
            pause.openings = pause.openings.saturating_add(1);
        }
    }

    /// The refusal that a launch waits out.
    pub(super) fn hindrance(&self, name: &str, now: Instant) -> Option<&Refusal> {
        let waiter = self.waiters.get(name)?;
        let backlog = self.backlogs.get(&waiter.backlog)?;
        let is_hindered = waiter.tries > 0 || backlog.pass(waiter, now) != Some(Pass::Free);
        Some(&backlog.pause.as_ref().filter(|_| is_hindered)?.refusal)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.waiters.contains_key(name)
    }

    pub(super) fn forget_idle_backlogs(&mut self, now: Instant) {
        self.backlogs.retain(|id, backlog| {
            (backlog.pause.as_ref()).is_some_and(|pause| now < pause.refused_at + MEMORY)
                || self.waiters.values().any(|waiter| waiter.backlog == *id)
        });
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    /// Launches are named for their namespace, which is one letter, and their job, which is one digit.
    struct Rig {
        line: Line,
        now: Instant,
        taken: Vec<String>,
        failed: Vec<String>,
    }

    impl Rig {
        fn of(names: &str) -> Self {
            let mut rig = Self {
                line: Line::new(2, Vec::new(), Instant::now()),
                now: Instant::now(),
                taken: Vec::new(),
                failed: Vec::new(),
            };
            rig.join(names);
            rig
        }

        fn join(&mut self, names: &str) {
            for name in names.split_whitespace() {
                let backlog = BacklogId {
                    namespace: name[..1].into(),
                    partition: "batch".into(),
                };
                let rank = Rank {
                    priority: Reverse(name.ends_with("urgent").into()),
                    job: name[1..2].parse().unwrap(),
                };
                self.line.join(name, backlog, rank);
            }
        }

        /// Submits all that may be after that long, and returns how many times Slurm was asked.
        fn run(&mut self, after: Duration, slurm: impl Fn(&str) -> Option<Failure>) -> usize {
            self.now += after + Duration::from_millis(1);
            self.line.forget_idle_backlogs(self.now);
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
    fn backlogs_take_turns_a_few_at_a_time_and_only_on_an_open_partition() {
        let mut rig = Rig::of("a1 a2 a3 b1");
        assert_eq!(rig.line.next(rig.now, |_| false), None);
        let next = [(); 3].map(|()| rig.line.next(rig.now, |_| true));
        assert_eq!(next, [Some("a1".into()), Some("b1".into()), None]);
    }

    #[test]
    fn an_unknown_refusal_fails_one_launch_of_all_tenants_and_the_rest_outlast_it() {
        let mut rig = Rig::of("a1 a2 a3 b1 b2");
        rig.run(AT_ONCE, |_| Some(unknown()));
        assert_eq!(
            rig.line.hindrance("b2", rig.now).unwrap().failure,
            unknown()
        );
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
    fn a_pause_outlasts_a_restart() {
        let mut rig = Rig::of("a1 a2");
        rig.run(AT_ONCE, |_| Some(unknown()));
        let saved = serde_json::to_string(&rig.line.paused()).unwrap();
        rig.line = Line::new(2, serde_json::from_str(&saved).unwrap(), rig.now);
        rig.join("a2 a3");
        assert_eq!(rig.run(AT_ONCE, |_| Some(unknown())), 2);
        assert_eq!(rig.failed, ["a1"]);
    }

    #[test]
    fn a_passing_refusal_persists_once_a_launch_has_met_it_twice() {
        let mut rig = Rig::of("a1 a2");
        let persists = [AT_ONCE, SHORTEST_PAUSE].map(|after| {
            rig.run(after, |_| Some(Failure::Unanswered("disabled".into())));
            rig.line.hindrance("a2", rig.now).unwrap().persists
        });
        assert_eq!(persists, [false, true]);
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
    fn at_a_limit_on_submissions_each_job_that_ends_lets_in_the_next_in_sluices_order() {
        let mut rig = Rig::of("a2 a1 a4 a3");
        let full = |_: &str| Some(Failure::Full("AssocMaxSubmitJobLimit".into()));
        assert_eq!(rig.run(AT_ONCE, full), 1);
        assert_eq!(rig.run(AT_ONCE, full), 0);
        assert!(rig.line.hindrance("a4", rig.now).unwrap().persists);
        rig.join("a5urgent");
        for _ in 0..2 {
            rig.line.note_opening();
            assert_eq!(rig.run(AT_ONCE, |_| None), 1);
        }
        // The limit has been raised.
        rig.run(SHORTEST_PAUSE, |_| None);
        assert_eq!(rig.taken, ["a5urgent", "a1", "a2", "a3", "a4"]);
    }
}
