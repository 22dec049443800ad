//! What to do next about a launch, from its record, its Slurm job and its pods' files.

#[cfg(test)]
mod tests;

use sluice_proto::internal::{PodState, PodStatePhase, PodStateReason, container_report::State};

use crate::{
    record::{Cause, Ending, Member, Record},
    slurm::{Job, Outcome, Phase},
};

/// A job that keeps vanishing is failing in a way that the bridge cannot see.
const MOST_LOSSES: u32 = 3;
/// How long after its grace period a pod's supervisor may take to report.
const STOP_MARGIN_MILLIS: i64 = 15_000;
/// Slurm sends its warning up to this much earlier than asked, and counts whole seconds.
const WARNING_SLACK_SECONDS: u64 = 62;
pub(crate) const SIGKILL_EXIT: i32 = 137;

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Wait,
    Submit,
    Release,
    /// Stop the pods, each with its grace period.
    Expire(Cause),
    /// The launch ends when Slurm says that the job has.
    Cancel(Option<Cause>),
    End(Cause),
}

/// How long a step must have been called for before it is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Delay {
    None,
    /// Slurm may be about to change its mind.
    Brief,
    /// The pods' last writes may not be visible yet.
    Storage,
}

/// The pods' states must have been read after Slurm was asked.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub(crate) record: &'a Record,
    /// `None` if Slurm answered, and did not list it.
    pub(crate) job: Option<&'a Job>,
    /// In the order of the record's members.
    pub(crate) states: &'a [Option<PodState>],
    pub(crate) now: i64,
    /// Its partition takes no jobs, so what Slurm says of it now may change.
    pub(crate) is_closed: bool,
}

pub(crate) fn is_final(state: Option<&PodState>) -> bool {
    let finals = [PodStatePhase::Succeeded, PodStatePhase::Failed];
    state.is_some_and(|state| finals.contains(&state.phase()))
}

/// Whether a pod's end is for the launch's ending to explain.
pub(crate) fn is_cut_short(
    member: &Member,
    state: Option<&PodState>,
    ending: Option<Ending>,
) -> bool {
    let Some(state) = state.filter(|_| is_final(state)) else {
        return true;
    };
    match state.reason() {
        PodStateReason::Signalled => true,
        PodStateReason::StopRequested => member.stop_by.is_none(),
        PodStateReason::Unspecified => ending == Some(Ending::OutOfMemory) && was_killed(state),
        _ => false,
    }
}

pub(crate) fn was_killed(state: &PodState) -> bool {
    let mut containers = state.init_containers.iter().chain(&state.containers);
    state.phase() == PodStatePhase::Failed
        && containers.any(|container| {
            matches!(&container.state, Some(State::Terminated(end)) if end.exit_code == SIGKILL_EXIT)
        })
}

impl<'a> Case<'a> {
    pub(crate) fn judge(self) -> (Step, Delay) {
        let Some(job) = self.job else {
            return self.unlisted();
        };
        let broken = job.outcome.and_then(|outcome| self.explain(outcome));
        match job.phase {
            Phase::Over if self.was_turned_away(job) => (Step::Submit, Delay::Storage),
            Phase::Over => self.over(job, broken),
            Phase::Completing => (Step::Wait, Delay::None),
            // The rest of a heterogeneous job cannot go on without that component.
            _ if broken.is_some() => (Step::Cancel(broken), Delay::None),
            Phase::Pending => self.pending(job),
            Phase::Running => self.running(job),
        }
    }

    /// Whether its node seems to have cancelled it as a second copy of a job that Slurm lost.
    /// A job that somebody cancels while it is pending has no nodes.
    fn was_turned_away(self, job: &Job) -> bool {
        let record = self.record;
        record.doubtful_id
            && job.has_nodes
            && job.outcome == Some(Outcome::Cancelled)
            && record.losses < MOST_LOSSES
            && record.cause.is_none()
            && !self.has_run()
            && !self.is_withdrawn()
    }

    fn pending(self, job: &Job) -> (Step, Delay) {
        let step = if self.record.cause.is_some() {
            Step::Cancel(None)
        } else if self.is_withdrawn() {
            Step::Cancel(Some(withdrawn()))
        } else if self.record.started_at.is_some() && job.held {
            // A restarted slurmctld may have forgotten the start. The pods run on, and may yet finish.
            let message = "Slurm forgot that it had started, and a pod runs only once";
            let delay = if self.are_all_final() {
                Delay::None
            } else {
                Delay::Storage
            };
            return (Step::Cancel(Some(Cause::new(Ending::Lost, message))), delay);
        } else if self.record.started_at.is_some() {
            let message = "Slurm requeued it, but a pod runs only once";
            Step::Cancel(Some(Cause::new(Ending::Preempted, message)))
        } else if job.is_hopeless() && !self.is_closed {
            return (Step::Cancel(Some(hopeless(job))), Delay::Brief);
        } else if job.held && self.record.released {
            Step::Release
        } else {
            Step::Wait
        };
        (step, Delay::None)
    }

    fn running(self, job: &Job) -> (Step, Delay) {
        let overdue = |by: i64| self.now > by.saturating_add(STOP_MARGIN_MILLIS);
        let mut unfinished = self.pods().filter(|(_, state)| !is_final(*state));
        if self.are_all_final() {
            return (Step::Cancel(None), Delay::Brief);
        }
        let is_late = |limit| job.seconds_used > limit;
        let step = match self.record.ending() {
            None if unfinished.all(|(member, _)| member.stop_by.is_some_and(overdue)) => {
                let message = "Its pods did not stop in time, so its Slurm job was cancelled";
                Step::Cancel(Some(Cause::new(Ending::Stopped, message)))
            }
            None if self.record.limits.seconds.is_some_and(is_late) => {
                Step::Expire(self.out_of_time())
            }
            None | Some(Ending::TimeLimit) => Step::Wait,
            Some(_) => Step::Cancel(None),
        };
        (step, Delay::None)
    }

    fn over(self, job: &Job, broken: Option<Cause>) -> (Step, Delay) {
        let ours = self.record.cause.clone();
        let cause = ours.or(broken);
        if let Some(cause) = self.unharmed(cause.as_ref()).or(cause) {
            return (Step::End(cause), Delay::None);
        }
        if self.was_signalled() {
            let cause = self.signalled(job.seconds_used, job.limit_seconds);
            return (Step::End(cause), Delay::None);
        }
        if job.is_hopeless() {
            return (Step::End(hopeless(job)), Delay::None);
        }
        let (how, delay) = match (job.wait_status & 0x7f, job.wait_status >> 8) {
            _ if job.reason == "JobLaunchFailure" => ("could not be launched".into(), Delay::None),
            (0, code) => (format!("exited with {code}"), Delay::Storage),
            (signal, _) => (format!("was killed by signal {signal}"), Delay::Brief),
        };
        let message = format!("Its Slurm job {how}, and a pod left no result");
        (Step::End(Cause::new(Ending::LaunchFailure, message)), delay)
    }

    /// The job was never made, was lost in a crash of slurmctld, or was purged after its end.
    fn unlisted(self) -> (Step, Delay) {
        let record = self.record;
        let has_run = self.has_run();
        let may_be_lost =
            (!record.released || !record.saved_by_slurm) && record.losses < MOST_LOSSES;
        let ours = record.cause.clone();
        let step = if let Some(cause) = self.unharmed(ours.as_ref()).or(ours) {
            Step::End(cause)
        } else if self.was_signalled() {
            let states = self.states.iter().flatten();
            let ended = states.clone().filter_map(|state| state.ended_at_millis);
            let started = states.filter_map(|state| state.started_at_millis);
            let started = started.chain(record.started_at).min().unwrap_or(self.now);
            let millis = ended.max().unwrap_or(started).saturating_sub(started);
            Step::End(self.signalled(millis.unsigned_abs() / 1000, record.limits.seconds))
        } else if !has_run && self.is_withdrawn() {
            Step::End(withdrawn())
        } else if !has_run && (record.job.is_none() || may_be_lost) {
            Step::Submit
        } else {
            let message = "Slurm no longer lists its job, and a pod left no result";
            return (Step::End(Cause::new(Ending::Lost, message)), Delay::Storage);
        };
        (step, Delay::None)
    }

    /// The ending of a launch whose pods all ended for reasons of their own, whatever Slurm says.
    fn unharmed(self, cause: Option<&Cause>) -> Option<Cause> {
        let ending = cause.map(|cause| cause.ending);
        let mut pods = self.pods();
        if pods.any(|(member, state)| is_cut_short(member, state, ending)) {
            return None;
        }
        Some(match self.has_reason(PodStateReason::StopRequested) {
            true => Cause::new(Ending::Stopped, "A pod was asked to stop"),
            false => Cause::new(Ending::Finished, "Every pod ran to its end"),
        })
    }

    /// After its warning, Slurm calls a job that obeys it COMPLETED or FAILED.
    fn signalled(self, seconds_used: u64, limit: Option<u64>) -> Cause {
        let warning = self.record.limits.warning;
        let early = warning.map_or(2, |warning| warning + WARNING_SLACK_SECONDS);
        match limit {
            Some(limit) if seconds_used.saturating_add(early) >= limit => self.out_of_time(),
            _ => Cause::new(Ending::Cancelled, "A signal from outside Sluice ended it"),
        }
    }

    fn explain(self, outcome: Outcome) -> Option<Cause> {
        let (ending, message) = match outcome {
            Outcome::Exited => return None,
            Outcome::Timeout => return Some(self.out_of_time()),
            Outcome::Deadline => (Ending::TimeLimit, "It could not end by its --deadline"),
            Outcome::Cancelled => (
                Ending::Cancelled,
                "Its Slurm job was cancelled from outside",
            ),
            Outcome::Preempted => (Ending::Preempted, "Slurm gave its nodes to another job"),
            Outcome::BootFailure => (Ending::NodeFailure, "One of its Slurm nodes did not boot"),
            Outcome::NodeFailure => (Ending::NodeFailure, "One of its Slurm nodes failed"),
            Outcome::OutOfMemory => (Ending::OutOfMemory, "It used more memory than it requested"),
        };
        Some(Cause::new(ending, message))
    }

    fn out_of_time(self) -> Cause {
        let slurms = self.job.and_then(|job| job.limit_seconds);
        let limit = self.record.limits.seconds.into_iter().chain(slurms).min();
        let limit = limit.map_or_else(String::new, |seconds| format!(" of {seconds} s"));
        let message = format!("It reached its time limit{limit}");
        Cause::new(Ending::TimeLimit, message)
    }

    fn pods(self) -> impl Iterator<Item = (&'a Member, Option<&'a PodState>)> {
        let states = self.states.iter().map(Option::as_ref);
        self.record.members.iter().zip(states)
    }

    fn has_run(self) -> bool {
        self.record.started_at.is_some() || self.states.iter().any(Option::is_some)
    }

    fn are_all_final(self) -> bool {
        self.pods().all(|(_, state)| is_final(state))
    }

    fn is_withdrawn(self) -> bool {
        self.pods().any(|(member, _)| member.stop_by.is_some())
    }

    fn was_signalled(self) -> bool {
        self.has_reason(PodStateReason::Signalled)
    }

    fn has_reason(self, reason: PodStateReason) -> bool {
        self.states.iter().flatten().any(|s| s.reason() == reason)
    }
}

fn withdrawn() -> Cause {
    let message = "A pod was asked to stop before its Slurm job started";
    Cause::new(Ending::Stopped, message)
}

fn hopeless(job: &Job) -> Cause {
    let message = format!("Slurm can never run it as submitted ({})", job.reason);
    Cause::new(Ending::Unsatisfiable, message)
}
