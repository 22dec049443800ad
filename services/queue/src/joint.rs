//! Decides joint reservations from what their parties hold. No I/O.
//!
//! A timeout breaks any deadlock. Joints that have timed out then take turns in the pools that they
//! share, so they cannot keep splitting the same nodes between them.

use std::time::Duration;

use sluice_model::{PoolName, Time};

const MOST_NAMED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Gathering,
    /// Between rounds, with nothing held.
    Resting,
    Agreed,
    Failed,
}

impl Phase {
    const ALL: [Self; 4] = [Self::Gathering, Self::Resting, Self::Agreed, Self::Failed];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Gathering => "gathering",
            Self::Resting => "resting",
            Self::Agreed => "agreed",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|phase| phase.as_str() == text)
    }
}

/// All that a party needs to know of its joint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub phase: Phase,
    pub round: i32,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Joint {
    pub(crate) id: i64,
    pub(crate) quorum: usize,
    pub(crate) hold_timeout: Duration,
    pub(crate) retry_interval: Duration,
    pub(crate) ends_at: Time,
    pub(crate) verdict: Verdict,
    pub(crate) since: Time,
    pub(crate) held_since: Option<Time>,
    pub(crate) parties: Vec<Party>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Party {
    pub(crate) name: String,
    pub(crate) pool: Option<PoolName>,
    pub(crate) held_round: Option<i32>,
    pub(crate) has_ended: bool,
}

pub(crate) fn judge(joints: &mut [Joint], now: Time) {
    for joint in &mut *joints {
        joint.judge(now);
    }
    joints.sort_by_key(|joint| (joint.since, joint.id));
    let busy = joints.iter().filter(|joint| joint.has_its_turn(now));
    let mut busy: Vec<_> = busy.flat_map(Joint::pools).cloned().collect();
    for joint in joints {
        let is_due =
            joint.verdict.phase == Phase::Resting && joint.since + joint.retry_interval <= now;
        if is_due && !joint.pools().any(|pool| busy.contains(pool)) {
            busy.extend(joint.pools().cloned());
            joint.verdict.round += 1;
            joint.enter(Phase::Gathering, joint.verdict.message.clone(), now);
        }
    }
}

impl Joint {
    fn pools(&self) -> impl Iterator<Item = &PoolName> {
        self.parties.iter().filter_map(|party| party.pool.as_ref())
    }

    /// One that finds no room at all gives up its turn, though not its place in line.
    fn has_its_turn(&self, now: Time) -> bool {
        self.verdict.phase == Phase::Gathering
            && self.verdict.round > 1
            && (self.held_since.is_some() || now < self.since + self.hold_timeout)
    }

    fn enter(&mut self, phase: Phase, message: String, now: Time) {
        (self.verdict.phase, self.verdict.message) = (phase, message);
        (self.since, self.held_since) = (now, None);
    }

    fn names(&self, is_meant: impl Fn(&Party) -> bool) -> String {
        let names: Vec<_> = self
            .parties
            .iter()
            .filter(|it| is_meant(it))
            .map(|it| &*it.name)
            .collect();
        let (named, rest) = names.split_at(names.len().min(MOST_NAMED));
        match rest.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }

    fn judge(&mut self, now: Time) {
        let (is_gathering, quorum) = (self.verdict.phase == Phase::Gathering, self.quorum);
        let holds = |party: &Party| {
            is_gathering && !party.has_ended && party.held_round == Some(self.verdict.round)
        };
        let holding = self.parties.iter().filter(|it| holds(it)).count();
        let tally = match is_gathering && (holding > 0 || self.verdict.round == 1) {
            true => format!(
                "{holding} of the {quorum} parties that it needs held their nodes, but not {}",
                self.names(|it| !holds(it))
            ),
            false => self.last_tally().to_owned(),
        };
        if holding >= quorum {
            self.enter(Phase::Agreed, String::new(), now);
        } else if self.parties.iter().filter(|it| !it.has_ended).count() < quorum {
            let message = format!(
                "it needs {quorum} parties, and {} ended",
                self.names(|it| it.has_ended)
            );
            self.enter(Phase::Failed, message, now);
        } else if self.ends_at <= now {
            self.enter(
                Phase::Failed,
                format!("{tally}; its joint reservation's lifetime is over"),
                now,
            );
        } else if self
            .held_since
            .is_some_and(|since| since + self.hold_timeout <= now)
        {
            let pause = humantime::format_duration(self.retry_interval);
            self.enter(
                Phase::Resting,
                format!("{tally}; all let go, and try again after {pause}"),
                now,
            );
        } else if holding > 0 {
            self.held_since.get_or_insert(now);
            self.verdict.message = tally;
        }
    }

    fn last_tally(&self) -> &str {
        self.verdict.message.split(';').next().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn joint(id: i64, quorum: usize) -> Joint {
        let party = |pool: &str| Party {
            name: format!("lab/{pool}"),
            pool: Some(pool.into()),
            held_round: None,
            has_ended: false,
        };
        Joint {
            id,
            quorum,
            hold_timeout: 10 * SECOND,
            retry_interval: 5 * SECOND,
            ends_at: Time(0) + 100 * SECOND,
            verdict: Verdict {
                phase: Phase::Gathering,
                round: 1,
                message: String::new(),
            },
            since: Time(0),
            held_since: None,
            parties: vec![party("east"), party("west")],
        }
    }

    fn at(joints: &mut [Joint], seconds: u32) -> Vec<Phase> {
        judge(joints, Time(0) + seconds * SECOND);
        joints.sort_by_key(|joint| joint.id);
        joints.iter().map(|joint| joint.verdict.phase).collect()
    }

    #[test]
    fn crossed_joints_both_let_go_and_then_take_turns() {
        use Phase::{Agreed, Gathering, Resting};
        let mut joints = [joint(1, 2), joint(2, 2)];
        joints[0].parties[0].held_round = Some(1);
        joints[1].parties[1].held_round = Some(1);
        assert_eq!(at(&mut joints, 0), [Gathering, Gathering]);
        assert_eq!(at(&mut joints, 10), [Resting, Resting]);
        assert!(joints[0].verdict.message.contains("but not lab/west;"));
        assert_eq!(at(&mut joints, 15), [Gathering, Resting]);

        // A hold from an earlier round may have been let go since.
        joints[0].parties[1].held_round = Some(2);
        assert_eq!(at(&mut joints, 16), [Gathering, Resting]);
        joints[0].parties[0].held_round = Some(2);
        assert_eq!(at(&mut joints, 17), [Agreed, Gathering]);
    }

    #[test]
    fn a_joint_with_no_room_keeps_its_turn_for_one_timeout_and_names_its_laggards_at_the_end() {
        let mut joints = [joint(1, 2), joint(2, 2)];
        joints
            .iter_mut()
            .for_each(|it| it.parties[0].held_round = Some(1));
        for seconds in [0, 10, 15] {
            at(&mut joints, seconds);
        }
        assert_eq!(at(&mut joints, 24)[1], Phase::Resting);
        assert_eq!(at(&mut joints, 25)[1], Phase::Gathering);
        assert_eq!(at(&mut joints, 100), [Phase::Failed; 2]);
        assert!(
            joints[0]
                .verdict
                .message
                .ends_with("but not lab/west; its joint reservation's lifetime is over")
        );
    }

    #[test]
    fn a_party_that_ends_fails_the_rest_only_if_they_are_too_few() {
        let mut joints = [joint(1, 2), joint(2, 1)];
        joints
            .iter_mut()
            .for_each(|it| it.parties[0].has_ended = true);
        assert_eq!(at(&mut joints, 0), [Phase::Failed, Phase::Gathering]);
        joints[1].parties[1].held_round = Some(1);
        assert_eq!(at(&mut joints[1..], 1), [Phase::Agreed]);
    }
}
