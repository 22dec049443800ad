//! Controls of one job. Each is a standing value, which the job's leader applies.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{State, WorkloadKind};
use sluice_proto::v1::Job;
use tonic::Status;

use super::{
    access::{Token, Verb},
    controllers::Controllers,
    errors::no_such_job,
    filter::{self, LONGEST_SPAN},
    reading::{Reader, Which},
};
use crate::{
    job::ObjectKind,
    store::{self, Change, LockedJob, OverridesRow},
};

/// How long a call waits for its control to take effect: longer than a leader takes to poll.
/// Past it, the control still stands.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy)]
pub(super) enum Control {
    Cancel,
    Hold,
    Release,
    Requeue { attempt: Option<i32> },
    SetPriority(i32),
    ExtendTo(Duration),
    ExtendBy(Duration),
}

pub(super) struct Caller {
    pub(super) name: String,
    pub(super) is_operator: bool,
}

pub(super) struct Controls {
    pub(super) reader: Reader,
    pub(super) controllers: Arc<Controllers>,
    pub(super) store: store::Controls,
}

impl Controls {
    /// Returns the job once the control has taken effect, or as it is if its leader is slow.
    pub(super) async fn apply(
        &self,
        token: &Token,
        namespace: &str,
        which: Option<Which>,
        control: Control,
    ) -> Result<Job, Status> {
        let Reader { access, jobs } = &self.reader;
        let job = self
            .reader
            .find(token, filter::namespace(namespace)?, which)
            .await?;
        let (name, is_operator) = access.identify(token).await?;
        if !matches!(control, Control::ExtendTo(_) | Control::ExtendBy(_)) {
            access.require_for(&job, token, Verb::Delete).await?;
        }
        let caller = Caller { name, is_operator };
        let decide = |job: &LockedJob| {
            Decision {
                job,
                caller: &caller,
            }
            .decide(control)
        };
        let changed = self.store.change(job.id, &caller.name, decide).await?;
        if changed.ok_or_else(|| no_such_job(job.id))? {
            self.until_applied(&[job.id]).await;
        }
        jobs.by_id(job.id).await?.ok_or_else(|| no_such_job(job.id))
    }

    pub(super) async fn until_applied(&self, jobs: &[i64]) {
        let deadline = Instant::now() + PATIENCE;
        while !jobs.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
            if !matches!(self.store.any_unapplied(jobs).await, Ok(true)) {
                return;
            }
        }
    }
}

impl Control {
    fn action(self) -> &'static str {
        match self {
            Self::Cancel => "cancel",
            Self::Hold => "hold",
            Self::Release => "release",
            Self::Requeue { .. } => "requeue",
            Self::SetPriority(_) => "set-priority",
            Self::ExtendTo(_) | Self::ExtendBy(_) => "extend",
        }
    }
}

impl Caller {
    fn must_operate(&self, to: &str) -> Result<(), Status> {
        match self.is_operator {
            true => Ok(()),
            false => Err(Verb::Operate.refusal(&self.name, to)),
        }
    }
}

/// The rules of what one caller may ask of one job.
pub(super) struct Decision<'a> {
    pub(super) job: &'a LockedJob,
    pub(super) caller: &'a Caller,
}

impl Decision<'_> {
    /// The new overrides and a note for the record, unless all is as asked already.
    pub(super) fn decide(&self, control: Control) -> Result<Option<Change>, Status> {
        let state = State::parse(&self.job.state);
        if matches!(control, Control::Cancel) && state == Some(State::Cancelled) {
            return Ok(None);
        }
        if state.is_none_or(State::is_finished) {
            return Err(self.cannot(format!(
                "has finished ({}); to run it again, submit it again",
                self.job.state
            )));
        }
        let (mut new, mut detail) = (self.job.overrides, String::new());
        match control {
            Control::Cancel => new.cancelled = true,
            _ if new.cancelled => return Err(self.cannot("is being cancelled")),
            Control::Hold => {
                self.must_be_stoppable()?;
                new.held = Some(true);
            }
            Control::Release => new.held = self.release()?,
            Control::Requeue { attempt } if attempt.is_some_and(|it| it < self.job.attempt) => {}
            Control::Requeue { .. } if !self.has_started() => {
                return Err(self.cannot("is in the queue already; `sluice hold` keeps it out"));
            }
            Control::Requeue { .. } => {
                self.must_be_stoppable()?;
                new.requeue_attempt = Some(self.job.attempt);
                detail = format!("attempt {}", self.job.attempt);
            }
            Control::SetPriority(priority) => {
                let before = self.job.overrides.priority.unwrap_or(self.job.priority);
                if priority > before {
                    self.caller.must_operate("raise a job's priority")?;
                }
                new.priority = (priority != before).then_some(priority).or(new.priority);
                detail = format!("from {before} to {priority}");
            }
            Control::ExtendTo(limit) => detail = self.extend(&mut new, |_| limit)?,
            Control::ExtendBy(more) => {
                detail = self.extend(&mut new, |limit| limit.saturating_add(more))?;
            }
        }
        Ok((new != self.job.overrides).then_some(Change {
            overrides: new,
            action: control.action(),
            detail,
        }))
    }

    fn cannot(&self, why: impl AsRef<str>) -> Status {
        Status::failed_precondition(format!("the job {} {}", self.job.name, why.as_ref()))
    }

    fn has_started(&self) -> bool {
        State::parse(&self.job.state).is_some_and(|state| !state.is_waiting())
    }

    fn must_be_stoppable(&self) -> Result<(), Status> {
        let is_suspendable =
            ObjectKind::named(&self.job.kind).workload_kind() == WorkloadKind::Suspendable;
        if self.has_started() && !self.job.is_submitted && !is_suspendable {
            return Err(self.cannot(format!(
                "is a {} that has started, and only a Job or a submitted job can be stopped and \
                 started again; cancel it instead",
                self.job.kind
            )));
        }
        Ok(())
    }

    /// A hold by `sluice.dev/hold` is its submitter's, and stays if only the other is the caller's.
    fn release(&self) -> Result<Option<bool>, Status> {
        let by_key = self.job.is_held_by_key;
        let may_lift = |holder: &str| self.caller.is_operator || holder == self.caller.name;
        let holder = match self.job.overrides.held {
            Some(true) => self.job.holder.as_deref().unwrap_or_default(),
            None if by_key => &self.job.submitter,
            not_held => return Ok(not_held),
        };
        if !may_lift(holder) {
            self.caller
                .must_operate(&format!("lift the hold of {holder:?}"))?;
        }
        Ok((by_key && may_lift(&self.job.submitter)).then_some(false))
    }

    fn extend(
        &self,
        new: &mut OverridesRow,
        lengthen: impl Fn(Duration) -> Duration,
    ) -> Result<String, Status> {
        self.caller.must_operate("extend a job's time limit")?;
        let Some(before) = self.job.overrides.time_limit.or(self.job.time_limit) else {
            return Err(self.cannot("has no time limit, so it may run as long as it needs"));
        };
        if self.job.on_slurm && self.has_started() {
            return Err(self.cannot(
                "is on Slurm, which keeps the limit that it was given; \
                 hold it, extend it and release it to start it again with more time",
            ));
        }
        let after = lengthen(before);
        let [was, now] = [before, after].map(humantime::format_duration);
        if !(before..=LONGEST_SPAN).contains(&after) {
            return Err(self.cannot(format!(
                "has a limit of {was}; give a longer one, of at most 3650 days"
            )));
        }
        if after > before {
            new.time_limit = Some(after);
        }
        Ok(format!("from {was} to {now}"))
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn job(kind: &str, state: &str) -> LockedJob {
        LockedJob {
            kind: kind.into(),
            state: state.into(),
            attempt: 2,
            time_limit: Some(Duration::from_mins(1)),
            submitter: "owner".into(),
            ..LockedJob::default()
        }
    }

    fn ask(job: &LockedJob, user: &str, control: Control) -> Result<Option<OverridesRow>, Code> {
        let caller = Caller {
            name: user.into(),
            is_operator: user == "operator",
        };
        let decided = Decision {
            job,
            caller: &caller,
        }
        .decide(control)
        .map_err(|it| it.code())?;
        Ok(decided.map(|change| change.overrides))
    }

    #[test]
    fn a_hold_of_ones_own_is_no_way_to_lift_anothers() {
        let mut job = job("Job", "new");
        job.is_held_by_key = true;
        let held =
            |job: &LockedJob, user| ask(job, user, Control::Release).map(|it| it.unwrap().held);
        assert_eq!(held(&job, "peer"), Err(Code::PermissionDenied));
        assert_eq!(held(&job, "owner"), Ok(Some(false)));
        (job.overrides.held, job.holder) = (Some(true), Some("peer".into()));
        assert_eq!(held(&job, "peer"), Ok(None));
        assert_eq!(ask(&job, "owner", Control::Hold), Ok(None));
        assert_eq!(held(&job, "owner"), Err(Code::PermissionDenied));
        assert_eq!(held(&job, "operator"), Ok(Some(false)));
    }

    #[test]
    fn a_repeated_requeue_spares_the_next_attempt() {
        let requeue = |attempt| {
            ask(
                &job("Job", "running"),
                "owner",
                Control::Requeue { attempt },
            )
        };
        assert_eq!(requeue(Some(1)), Ok(None));
        assert_eq!(requeue(Some(2)).unwrap().unwrap().requeue_attempt, Some(2));
    }

    #[test]
    fn a_job_on_slurm_is_extended_only_while_it_waits() {
        let extend = |state| {
            let job = LockedJob {
                on_slurm: true,
                ..job("Job", state)
            };
            ask(&job, "operator", Control::ExtendBy(Duration::from_secs(30)))
        };
        assert_eq!(extend("running"), Err(Code::FailedPrecondition));
        assert_eq!(
            extend("pending").unwrap().unwrap().time_limit,
            Some(Duration::from_secs(90))
        );
    }
}
