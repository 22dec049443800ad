//! What Slurm and the pods have done, and what follows from it.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, Read},
    mem,
    time::{Duration, Instant},
};

use sluice_proto::internal::{PartitionState, PodState, SlurmCluster};

use super::{Ledger, Tracked, now};
use crate::{
    judge::{Case, Delay, Step, is_cut_short},
    options::OUTPUT_FILE,
    record::{Cause, Ending, Record},
    slurm::{Failure, Job, JobId, Jobs, Phase},
    telemetry,
};

const BRIEFLY: Duration = Duration::from_secs(3);
const PAUSE_BETWEEN_SUBMISSIONS: Duration = Duration::from_secs(2);
/// slurmctld saves its jobs within about five seconds.
const SAVING_MILLIS: i64 = 30_000;

/// By UID. A pod that has not started has no entry.
pub(crate) type States = HashMap<String, io::Result<PodState>>;

pub(crate) struct Poll {
    pub(crate) began: Instant,
    pub(crate) jobs: Result<Jobs, Failure>,
    pub(crate) states: States,
    pub(crate) storage_delay: Duration,
}

/// Its outcome must be given to [`Ledger::submitted`].
pub(crate) struct Submission {
    pub(crate) name: String,
    pub(crate) arguments: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) release: Vec<JobId>,
    pub(crate) cancel: Vec<JobId>,
}

/// Why a partition takes no jobs now. Slurm is left to refuse one that `sinfo` has not listed.
fn closed_state(cluster: &SlurmCluster, name: &str) -> Option<&'static str> {
    let mut partitions = cluster.partitions.iter();
    let closed = partitions.find(|it| it.name == name && !it.available)?;
    Some(match closed.state() {
        PartitionState::Up => "has no usable node",
        PartitionState::Drained => "is drained",
        PartitionState::Inactive => "is inactive",
        PartitionState::Down | PartitionState::Unspecified => "is down",
    })
}

impl Ledger {
    /// The pods whose files may have changed.
    pub(crate) fn pods_to_read(&self, jobs: Option<&Jobs>) -> Vec<String> {
        let is_queued = |record: &Record| {
            let job = || jobs?.get(&record.name)?.get(&record.job?);
            job().is_some_and(|job| job.phase == Phase::Pending)
        };
        let entries = self.launches.values();
        let active = entries.filter(|e| !e.record.has_ended() && !is_queued(&e.record));
        let unfinished = active.flat_map(Tracked::unfinished);
        unfinished.map(|member| member.uid.clone()).collect()
    }

    /// The launches whose turn it is to be submitted.
    pub(crate) fn take_submissions(&mut self) -> Vec<Submission> {
        let cluster = &self.cluster;
        let is_open =
            |name: &str| cluster.partitions_known && closed_state(cluster, name).is_none();
        let mut due = Vec::new();
        while let Some(name) = self.line.next(Instant::now(), is_open) {
            let Some(entry) = self.launches.get_mut(&name) else {
                self.line.leave(&name);
                continue;
            };
            entry.quiet_since = None;
            let arguments = entry.record.arguments.clone();
            due.push(Submission { name, arguments });
        }
        due
    }

    pub(super) fn join_line(&mut self, name: &str) {
        if let Some(entry) = self.launches.get(name).filter(|e| !e.record.has_ended()) {
            self.line.join(name, entry.backlog(), entry.record.rank);
            self.explain_wait(name);
        }
    }

    /// Says why a launch that is in line is not being submitted.
    fn explain_wait(&mut self, name: &str) {
        let Some(entry) = self.launches.get_mut(name).filter(|_| self.line.has(name)) else {
            return;
        };
        match self.line.hindrance(name, Instant::now()) {
            Some(refusal) => entry.wait_out(refusal),
            None if entry.paused_by.is_none() => entry.waiting.clear(),
            None => {}
        }
        let partition = &entry.record.partition;
        if let Some(state) = closed_state(&self.cluster, partition) {
            entry.waiting = format!("Waiting for Slurm's partition {partition}, which {state}");
        }
        self.show(name);
    }

    /// If the outcome cannot be saved, a later poll finds the job.
    pub(crate) fn submitted(&mut self, name: &str, outcome: Result<JobId, Failure>) {
        if let Some(entry) = self.launches.get_mut(name) {
            entry.quiet_since = Some(Instant::now());
        }
        let refusal = outcome.as_ref().err();
        let must_fail = refusal.is_some_and(|why| self.line.refused(name, why, Instant::now()));
        // Before the launch fails, so that no crash can let another fail for the same refusal.
        self.pause_file.save(self.line.paused());
        let saved = match outcome {
            Ok(id) => self.adopt(name, id),
            Err(why) if must_fail => {
                let message = format!("Slurm refused it: {why}");
                self.end(name, Cause::new(Ending::Refused, message))
            }
            Err(why) => {
                tracing::warn!(launch = name, %why, "the submission will be tried again");
                self.explain_wait(name);
                Ok(())
            }
        };
        if let Err(error) = saved {
            tracing::error!(launch = name, %error, "cannot record a submission");
        }
    }

    pub(crate) fn review(&mut self, mut poll: Poll) -> Commands {
        let problem = poll.jobs.as_ref().err().map(Failure::to_string);
        self.set_problem(problem.as_deref());
        if problem.is_some() {
            self.ids.note_silence(now());
        }
        self.line.forget_idle_backlogs(Instant::now());
        let mut commands = Commands::default();
        for name in self.launches.keys().cloned().collect::<Vec<_>>() {
            let jobs = poll.jobs.as_mut().ok();
            let jobs = jobs.map(|jobs| jobs.remove(&name).unwrap_or_default());
            let read = self.read_states(&name, &mut poll.states);
            let reviewed = read.and_then(|()| match jobs {
                Some(jobs) => self.review_launch(&name, &jobs, &poll, &mut commands),
                None => Ok(()),
            });
            if let Err(error) = reviewed.and_then(|()| self.sweep(&name)) {
                tracing::error!(launch = name, %error, "cannot use the launch's files");
            }
            self.explain_wait(&name);
        }
        self.pause_file.save(self.line.paused());
        let open = self.launches.values().filter(|e| !e.record.has_ended());
        telemetry::polled(problem.is_none(), open.count());
        if let Ok(unclaimed) = &poll.jobs {
            commands.cancel.extend(self.strays.to_cancel(unclaimed));
        }
        commands
    }

    fn read_states(&mut self, name: &str, read: &mut States) -> io::Result<()> {
        let Some(entry) = self
            .launches
            .get_mut(name)
            .filter(|e| !e.record.has_ended())
        else {
            return Ok(());
        };
        for (member, state) in entry.record.members.iter().zip(&mut entry.states) {
            match read.remove(&member.uid) {
                Some(Ok(new)) => *state = Some(new),
                // It will never be readable, so the pod is judged as one that left no result.
                Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {}
                Some(Err(error)) => return Err(error),
                None => {}
            }
        }
        self.show(name);
        Ok(())
    }

    fn review_launch(
        &mut self,
        name: &str,
        jobs: &BTreeMap<JobId, Job>,
        poll: &Poll,
        commands: &mut Commands,
    ) -> io::Result<()> {
        let is_current = |since: Instant| since < poll.began;
        let entry = self.launches.get(name);
        let Some(entry) = entry.filter(|entry| entry.quiet_since.is_some_and(is_current)) else {
            return Ok(());
        };
        let mut live = jobs.values().filter(|job| job.phase != Phase::Over);
        let recorded = entry.record.job.and_then(|id| jobs.get(&id));
        let has_ended = entry.record.has_ended();
        let job = match entry.record.job {
            _ if has_ended => None,
            Some(_) => recorded,
            None => live.next(),
        };
        let is_duplicate = |other: &&Job| Some(other.id) != job.map(|job| job.id);
        let others = live.filter(|job| job.phase != Phase::Completing);
        commands
            .cancel
            .extend(others.filter(is_duplicate).map(|j| j.id));
        if has_ended {
            return Ok(());
        }
        if let Some(job) = job {
            if recorded.is_none() {
                self.adopt(name, job.id)?;
            }
            self.observe(name, job)?;
        }
        let step = self.next_step(name, job, poll.storage_delay);
        self.take_step(name, step, job.map(|job| job.id), commands)
    }

    fn adopt(&mut self, name: &str, id: JobId) -> io::Result<()> {
        tracing::info!(launch = name, slurm_id = id.0, "submitted");
        self.line.accepted(name);
        if let Some(entry) = self.launches.get_mut(name) {
            entry.waiting.clear();
            entry.paused_by = None;
        }
        let doubtful_id = self.ids.take(id, now());
        self.amend(name, |record| {
            (record.job, record.submitted_at, record.saved_by_slurm) = (Some(id), now(), false);
            record.doubtful_id = doubtful_id;
        })
    }

    fn observe(&mut self, name: &str, job: &Job) -> io::Result<()> {
        let Some(entry) = self.launches.get_mut(name) else {
            return Ok(());
        };
        entry.waiting.clone_from(&job.reason);
        // Slurm gives a start time to a job that was cancelled while pending, too.
        // One that its node is about to refuse is running, briefly.
        let is_running = job.phase == Phase::Running && !entry.record.doubtful_id;
        let has_run = is_running || entry.states.iter().any(Option::is_some);
        self.amend(name, |record| {
            let started = job.started_at_millis.filter(|_| has_run);
            record.started_at = record.started_at.or(started);
            record.saved_by_slurm |= now().saturating_sub(record.submitted_at) > SAVING_MILLIS;
        })
    }

    fn next_step(&mut self, name: &str, job: Option<&Job>, storage_delay: Duration) -> Step {
        let Some(entry) = self.launches.get_mut(name) else {
            return Step::Wait;
        };
        let case = Case {
            record: &entry.record,
            job,
            states: &entry.states,
            now: now(),
            is_closed: closed_state(&self.cluster, &entry.record.partition).is_some(),
        };
        let (step, delay) = case.judge();
        let delay = match delay {
            Delay::None if step == Step::Submit => PAUSE_BETWEEN_SUBMISSIONS,
            Delay::None => Duration::ZERO,
            Delay::Brief => BRIEFLY,
            Delay::Storage => storage_delay,
        };
        let kind = mem::discriminant(&step);
        let earlier = entry.delayed.take().filter(|(earlier, _)| *earlier == kind);
        let since = earlier.map_or_else(Instant::now, |(_, since)| since);
        if since.elapsed() >= delay {
            return step;
        }
        entry.delayed = Some((kind, since));
        Step::Wait
    }

    fn take_step(
        &mut self,
        name: &str,
        step: Step,
        id: Option<JobId>,
        commands: &mut Commands,
    ) -> io::Result<()> {
        match step {
            Step::Wait => {}
            Step::Release => commands.release.extend(id),
            Step::Submit => {
                self.amend(name, |record| {
                    if record.job.take().is_some() {
                        record.losses += 1;
                        telemetry::resubmitted();
                    }
                })?;
                self.join_line(name);
            }
            Step::Expire(cause) => {
                self.amend(name, |record| record.cause = Some(cause))?;
                self.stop_unfinished(name)?;
            }
            Step::Cancel(cause) => {
                self.amend(name, |record| record.cause = record.cause.take().or(cause))?;
                commands.cancel.extend(id);
            }
            Step::End(cause) => self.end(name, cause)?,
        }
        Ok(())
    }

    fn stop_unfinished(&self, name: &str) -> io::Result<()> {
        let entry = self.launches.get(name).into_iter();
        for member in entry.flat_map(Tracked::unfinished) {
            let grace = Duration::from_secs(member.grace_seconds.into());
            self.store.request_stop(&member.uid, grace)?;
        }
        Ok(())
    }

    fn end(&mut self, name: &str, mut cause: Cause) -> io::Result<()> {
        let Some(entry) = self.launches.get(name) else {
            return Ok(());
        };
        let is_cut = |(member, state)| is_cut_short(member, state, Some(cause.ending));
        let cut: Vec<_> = entry.pods().map(is_cut).collect();
        if cause.ending == Ending::LaunchFailure
            && let Ok(output) = self.output_of(name)
            && !output.is_empty()
        {
            cause = Cause::new(cause.ending, format!("{}: {output}", cause.message));
        }
        tracing::info!(launch = name, ending = ?cause.ending, "ended");
        self.amend(name, |record| {
            for (member, cut) in record.members.iter_mut().zip(cut) {
                member.cut_short = cut;
            }
            (record.cause, record.ended_at) = (Some(cause), Some(now()));
        })?;
        if let Some(entry) = self.launches.get(name) {
            telemetry::ended(&entry.record);
            if entry.record.job.is_some() {
                self.line.note_opening();
            }
        }
        self.line.leave(name);
        // A supervisor can outlive its job on a node that Slurm has lost touch with.
        self.stop_unfinished(name)
    }

    /// The beginning of what Slurm and the supervisors printed.
    fn output_of(&self, name: &str) -> io::Result<String> {
        let file = File::open(self.store.launch_dir(name)?.join(OUTPUT_FILE))?;
        let mut bytes = Vec::new();
        file.take(800).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }
}
