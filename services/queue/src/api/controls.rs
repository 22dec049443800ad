//! Controls of one job. Each is a standing value, which the job's leader applies.

use std::time::{Duration, Instant};

use prost::Message;
use sluice_model::{State, WorkloadKind};
use sluice_proto::{
    internal,
    v1::{self, Job},
};
use sqlx::{FromRow, PgConnection};
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    audit::Entry,
    errors::no_such_job,
    filter::{self, LONGEST_SPAN},
    jobs::{self, status},
};

/// Longer than a leader takes to poll. Past it, the control still stands.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(25);

/// How a request names a job.
pub(super) enum Which {
    Id(i64),
    Name(String),
}

/// Each request has its own type for the same choice.
macro_rules! names_a_job {
    ($($request:ident),*) => {$(
        impl From<v1::$request::Job> for Which {
            fn from(job: v1::$request::Job) -> Self {
                match job {
                    v1::$request::Job::Id(id) => Self::Id(id),
                    v1::$request::Job::Name(name) => Self::Name(name),
                }
            }
        }
    )*};
}

names_a_job!(
    get_job_request,
    cancel_job_request,
    explain_job_request,
    hold_job_request,
    release_job_request,
    requeue_job_request,
    set_job_priority_request,
    extend_job_request
);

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

struct Caller {
    name: String,
    is_operator: bool,
}

/// A row of `sluice.overrides`.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromRow)]
struct Overrides {
    held: Option<bool>,
    priority: Option<i32>,
    limit_seconds: Option<f64>,
    requeue_attempt: Option<i32>,
    cancelled: bool,
}

#[derive(Default, FromRow)]
struct Subject {
    name: String,
    kind: String,
    state: String,
    attempt: i32,
    own_priority: i32,
    own_limit_seconds: Option<f64>,
    on_slurm: bool,
    is_submitted: bool,
    submitter: String,
    spec: Vec<u8>,
    holder: Option<String>,
    #[sqlx(flatten)]
    overrides: Overrides,
}

impl Api {
    /// Returns the job once the control has taken effect, or as it is if its leader is slow.
    pub(super) async fn control(
        &self,
        token: &Token,
        namespace: &str,
        which: Option<Which>,
        control: Control,
    ) -> Result<Job, Status> {
        let job = self
            .find(token, filter::namespace(namespace)?, which)
            .await?;
        let (name, is_operator) = self.access.identify(token).await?;
        if !matches!(control, Control::ExtendTo(_) | Control::ExtendBy(_)) {
            self.access.require_for(&job, token, Verb::Delete).await?;
        }
        let caller = Caller { name, is_operator };

        let mut db = self.db.begin().await.map_err(status)?;
        let subject = lock(&mut db, job.id).await.map_err(status)?;
        let subject = subject.ok_or_else(|| no_such_job(job.id))?;
        if let Some((overrides, detail)) = subject.decide(control, &caller)? {
            put(&mut db, job.id, overrides, &caller.name)
                .await
                .map_err(status)?;
            let entry = Entry {
                actor: &caller.name,
                action: control.action(),
                job: Some(&job),
                target: &job.name,
                detail: &detail,
            };
            entry.commit(db).await?;
            self.until_applied(&[job.id]).await;
        } else {
            db.rollback().await.map_err(status)?;
        }
        let after = jobs::by_id(&self.db, job.id).await?;
        after.ok_or_else(|| no_such_job(job.id))
    }

    pub(super) async fn until_applied(&self, jobs: &[i64]) {
        let deadline = Instant::now() + PATIENCE;
        while !jobs.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
            let sql =
                "select bool_or(applied < version) from sluice.overrides where job_id = any($1)";
            let waits = sqlx::query_scalar(sql).bind(jobs);
            if !matches!(waits.fetch_one(&self.db).await, Ok(Some(true))) {
                return;
            }
        }
    }
}

/// Makes controls of one job take turns, without locking the row that its leader writes.
async fn lock(db: &mut PgConnection, job: i64) -> sqlx::Result<Option<Subject>> {
    sqlx::query(
        "insert into sluice.overrides (job_id, actor, version)
         select id, '', 0 from sluice.jobs where id = $1
         on conflict (job_id) do update set version = overrides.version",
    )
    .bind(job)
    .execute(&mut *db)
    .await?;
    sqlx::query_as(
        "select name, kind, state::text, attempt, submitter, spec, held, requeue_attempt,
                cancelled, submission is not null as is_submitted,
                jobs.priority as own_priority, overrides.priority,
                date_part('epoch', jobs.time_limit) as own_limit_seconds,
                date_part('epoch', overrides.time_limit) as limit_seconds,
                exists (select from sluice.pools where name = jobs.pool and backend = 'slurm') as on_slurm,
                (select actor from sluice.controls where job_id = $1 and action = 'hold'
                 order by id desc limit 1) as holder
         from sluice.jobs join sluice.overrides on job_id = id where id = $1",
    )
    .bind(job)
    .fetch_optional(db)
    .await
}

async fn put(db: &mut PgConnection, job: i64, it: Overrides, actor: &str) -> sqlx::Result<()> {
    sqlx::query(
        "update sluice.overrides
         set held = $2, priority = $3, time_limit = make_interval(secs => $4),
             requeue_attempt = $5, actor = $6, cancelled = $7, version = version + 1
         where job_id = $1",
    )
    .bind(job)
    .bind(it.held)
    .bind(it.priority)
    .bind(it.limit_seconds)
    .bind(it.requeue_attempt)
    .bind(actor)
    .bind(it.cancelled)
    .execute(db)
    .await
    .map(drop)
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

impl Subject {
    /// The new overrides and a note for the record, unless all is as asked already.
    fn decide(
        &self,
        control: Control,
        caller: &Caller,
    ) -> Result<Option<(Overrides, String)>, Status> {
        let state = State::parse(&self.state);
        if matches!(control, Control::Cancel) && state == Some(State::Cancelled) {
            return Ok(None);
        }
        if state.is_none_or(State::is_finished) {
            return Err(self.cannot(format!(
                "has finished ({}); to run it again, submit it again",
                self.state
            )));
        }
        let (mut new, mut detail) = (self.overrides, String::new());
        match control {
            Control::Cancel => new.cancelled = true,
            _ if new.cancelled => return Err(self.cannot("is being cancelled")),
            Control::Hold => {
                self.must_be_stoppable()?;
                new.held = Some(true);
            }
            Control::Release => new.held = self.release(caller)?,
            Control::Requeue { attempt } if attempt.is_some_and(|it| it < self.attempt) => {}
            Control::Requeue { .. } if !self.has_started() => {
                return Err(self.cannot("is in the queue already; `sluice hold` keeps it out"));
            }
            Control::Requeue { .. } => {
                self.must_be_stoppable()?;
                new.requeue_attempt = Some(self.attempt);
                detail = format!("attempt {}", self.attempt);
            }
            Control::SetPriority(priority) => {
                let before = self.overrides.priority.unwrap_or(self.own_priority);
                if priority > before {
                    caller.must_operate("raise a job's priority")?;
                }
                new.priority = (priority != before).then_some(priority).or(new.priority);
                detail = format!("from {before} to {priority}");
            }
            Control::ExtendTo(limit) => detail = self.extend(caller, &mut new, |_| limit)?,
            Control::ExtendBy(more) => {
                detail = self.extend(caller, &mut new, |limit| limit.saturating_add(more))?;
            }
        }
        Ok((new != self.overrides).then_some((new, detail)))
    }

    fn cannot(&self, why: impl AsRef<str>) -> Status {
        Status::failed_precondition(format!("the job {} {}", self.name, why.as_ref()))
    }

    fn has_started(&self) -> bool {
        State::parse(&self.state).is_some_and(|state| !state.is_waiting())
    }

    fn must_be_stoppable(&self) -> Result<(), Status> {
        if self.has_started() && !self.is_submitted && self.kind != WorkloadKind::Job.as_str() {
            return Err(self.cannot(format!(
                "is a {} that has started, and only a Job or a submitted job can be stopped and \
                 started again; cancel it instead",
                self.kind
            )));
        }
        Ok(())
    }

    /// A hold by `sluice.dev/hold` is its submitter's, and stays if only the other is the caller's.
    fn release(&self, caller: &Caller) -> Result<Option<bool>, Status> {
        let by_key = internal::JobSpec::decode(&*self.spec).is_ok_and(|spec| spec.hold);
        let may_lift = |holder: &str| caller.is_operator || holder == caller.name;
        let holder = match self.overrides.held {
            Some(true) => self.holder.as_deref().unwrap_or_default(),
            None if by_key => &self.submitter,
            not_held => return Ok(not_held),
        };
        if !may_lift(holder) {
            caller.must_operate(&format!("lift the hold of {holder:?}"))?;
        }
        Ok((by_key && may_lift(&self.submitter)).then_some(false))
    }

    fn extend(
        &self,
        caller: &Caller,
        new: &mut Overrides,
        lengthen: impl Fn(Duration) -> Duration,
    ) -> Result<String, Status> {
        caller.must_operate("extend a job's time limit")?;
        let before = self.overrides.limit_seconds.or(self.own_limit_seconds);
        let Some(before) = before.and_then(|it| Duration::try_from_secs_f64(it).ok()) else {
            return Err(self.cannot("has no time limit, so it may run as long as it needs"));
        };
        if self.on_slurm && self.has_started() {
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
            new.limit_seconds = Some(after.as_secs_f64());
        }
        Ok(format!("from {was} to {now}"))
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn job(kind: &str, state: &str) -> Subject {
        Subject {
            kind: kind.into(),
            state: state.into(),
            attempt: 2,
            own_limit_seconds: Some(60.0),
            submitter: "owner".into(),
            ..Subject::default()
        }
    }

    fn ask(job: &Subject, user: &str, control: Control) -> Result<Option<Overrides>, Code> {
        let caller = Caller {
            name: user.into(),
            is_operator: user == "operator",
        };
        let decided = job.decide(control, &caller).map_err(|it| it.code())?;
        Ok(decided.map(|(overrides, _)| overrides))
    }

    #[test]
    fn a_hold_of_ones_own_is_no_way_to_lift_anothers() {
        let mut job = job("Job", "new");
        let spec = internal::JobSpec {
            hold: true,
            ..Default::default()
        };
        job.spec = spec.encode_to_vec();
        let held =
            |job: &Subject, user| ask(job, user, Control::Release).map(|it| it.unwrap().held);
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
            let job = Subject {
                on_slurm: true,
                ..job("Job", state)
            };
            ask(&job, "operator", Control::ExtendBy(Duration::from_secs(30)))
        };
        assert_eq!(extend("running"), Err(Code::FailedPrecondition));
        assert_eq!(
            extend("pending").unwrap().unwrap().limit_seconds,
            Some(90.0)
        );
    }
}
