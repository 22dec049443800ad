//! Jobs, with their transitions and assignments, and the shelves of those that no leader has taken yet.

use std::{collections::BTreeMap, sync::Arc};

use sluice_model::{
    Attempt, AttemptToken, ClusterName, JobId, JobSpec, QueueName, Reason, ReasonCode, State, Time,
    WorkloadKey,
};
use sluice_proto::internal;
use sluice_queue::{
    term::{
        Assignment, Cause, Creation, Error, Fate, JobStatus, JobWrite, ObjectKind, Record, Shelf,
        ShelfRow, StoredJob, Transition, Verdict, job_of,
    },
    testing::OPERATOR,
};

use super::constraints;
use crate::Submission;

/// How far an attempt token may move the ids on.
const MOST_IDS_SKIPPED: i64 = 100_000_000;

/// One job, and all its history.
#[derive(Clone, Debug)]
pub struct JobRow {
    /// The cluster that has it now.
    pub cluster: ClusterName,
    pub record: Record,
    pub shelved: bool,
    pub transitions: Vec<Transition>,
    /// The released ones too, in the order in which they were stored.
    pub assignments: Vec<Assignment>,
    submitted: Option<Arc<Submitted>>,
}

#[derive(Debug)]
struct Submitted {
    shelf: Shelf,
    clusters: Vec<ClusterName>,
    spec: Arc<JobSpec>,
    manifest: internal::Manifest,
    submitter: internal::Identity,
}

impl JobRow {
    /// The shelf that it is on, or came from.
    pub(super) fn shelf(&self) -> Option<Shelf> {
        self.submitted.as_ref().map(|it| it.shelf)
    }

    /// The clusters that may take it, if there are several.
    pub(super) fn candidate_clusters(&self) -> Option<&[ClusterName]> {
        Some(&self.submitted.as_ref()?.clusters[..]).filter(|it| it.len() > 1)
    }

    fn add_step(&mut self, from: Option<State>, reason: Option<Reason>, now: Time) {
        self.transitions.push(Transition {
            step: self.transitions.len() as u32,
            at: now,
            attempt: Attempt::FIRST,
            from,
            to: self.record.status.state,
            reason,
        });
    }

    /// Changes the columns that a leader may change.
    fn update(&mut self, write: &JobWrite<'_>) -> Result<(), Error> {
        let (record, new) = (&mut self.record, write.record);
        if write.guard != Some((record.status.state, record.status.attempt)) {
            return Err(Error::Conflict);
        }
        constraints::check_update(&record.status, &new.status)?;
        record.status = new.status.clone();
        if write.spec_changed {
            record.spec = new.spec.clone();
        }
        if write.labels_changed {
            record.labels = new.labels.clone();
        }
        Ok(())
    }

    fn put_assignment(&mut self, new: &Assignment) -> Result<(), Error> {
        match self
            .assignments
            .iter_mut()
            .find(|it| it.serial == new.serial)
        {
            Some(old) => {
                constraints::check_unreleased(old)?;
                // An assignment's place and origin are never written again.
                *old = Assignment {
                    slot: old.slot,
                    attempt: old.attempt,
                    node: old.node.clone(),
                    numa_nodes: old.numa_nodes,
                    assigned_at: old.assigned_at,
                    ..new.clone()
                };
            }
            None => self.assignments.push(new.clone()),
        }
        constraints::check_assignment(new.serial, &self.assignments)
    }
}

#[derive(Default)]
pub(crate) struct Jobs {
    rows: BTreeMap<JobId, JobRow>,
    last_id: i64,
    shelf_reasons: BTreeMap<Shelf, Reason>,
    verdicts: BTreeMap<JobId, Verdict>,
}

impl Jobs {
    pub(crate) fn get(&self, id: JobId) -> Option<&JobRow> {
        self.rows.get(&id)
    }

    /// By id.
    pub(crate) fn all(&self) -> impl DoubleEndedIterator<Item = &JobRow> {
        self.rows.values()
    }

    pub(crate) fn put(&mut self, row: JobRow) {
        self.rows.insert(row.record.id, row);
    }

    pub(crate) fn new_id(&mut self) -> JobId {
        self.last_id += 1;
        JobId(self.last_id)
    }

    /// The ids in these tokens that no job has, and that could have been given out.
    pub(crate) fn unused_ids(&self, tokens: &[AttemptToken]) -> Vec<JobId> {
        let possible = 1..=self.last_id + MOST_IDS_SKIPPED;
        let ids = tokens.iter().filter_map(job_of);
        ids.filter(|id| possible.contains(&id.0) && !self.rows.contains_key(id))
            .collect()
    }

    pub(crate) fn skip_ids_to(&mut self, id: JobId) {
        self.last_id = self.last_id.max(id.0);
    }

    /// A job's row as this write would leave it. `uncommitted` has the transaction's earlier writes.
    pub(crate) fn written(
        &self,
        write: &JobWrite<'_>,
        cluster: &ClusterName,
        uncommitted: &BTreeMap<JobId, JobRow>,
    ) -> Result<JobRow, Error> {
        let id = write.record.id;
        let mut row = match (write.guard, uncommitted.get(&id).or(self.get(id))) {
            (Some(_), Some(row)) => row.clone(),
            (Some(_), None) => return Err(Error::Conflict),
            (None, _) => {
                let committed = self
                    .all()
                    .filter(|it| !uncommitted.contains_key(&it.record.id));
                constraints::check_insert(
                    write.record,
                    cluster,
                    committed.chain(uncommitted.values()),
                )?;
                JobRow {
                    cluster: cluster.clone(),
                    record: write.record.clone(),
                    shelved: false,
                    transitions: Vec::new(),
                    assignments: Vec::new(),
                    submitted: None,
                }
            }
        };
        if write.guard.is_some() && write.row_changed {
            row.update(write)?;
        }
        constraints::check_row(&row)?;
        for transition in write.transitions {
            constraints::check_transition(transition, &row.transitions)?;
            row.transitions.push(transition.clone());
        }
        for assignment in &write.assignments {
            row.put_assignment(assignment)?;
        }
        Ok(row)
    }

    /// A job as a leader reads it.
    pub(crate) fn read(&self, row: &JobRow) -> StoredJob {
        let open = row.assignments.iter().filter(|it| it.released_at.is_none());
        let mut assignments = Vec::from_iter(open.cloned());
        assignments.sort_by_key(|it| it.slot);
        StoredJob {
            record: Record {
                steps: row
                    .transitions
                    .iter()
                    .map(|it| it.step + 1)
                    .max()
                    .unwrap_or(0),
                serials: row
                    .assignments
                    .iter()
                    .map(|it| it.serial + 1)
                    .max()
                    .unwrap_or(0),
                ..row.record.clone()
            },
            assignments,
            is_migratable: row.candidate_clusters().is_some(),
            verdict: self.verdict(row.record.id),
            submission: row.submitted.as_ref().map(|it| (it.shelf, it.spec.clone())),
        }
    }

    pub(crate) fn submit(&mut self, submission: Submission, now: Time) -> JobId {
        let (shelf, obstacle) = (submission.shelf(), submission.obstacle());
        let Submission {
            clusters,
            kind,
            namespace,
            name,
            spec,
            manifest,
            submitter,
            secret,
        } = submission;
        let (id, spec) = (self.new_id(), Arc::new(spec));

        let mut row = JobRow {
            cluster: clusters.first().cloned().unwrap_or_default(),
            record: Record {
                id,
                key: WorkloadKey {
                    kind,
                    namespace,
                    id: format!("{:x}-{secret}", id.0).into(),
                },
                kind: ObjectKind::named(kind.as_str()),
                labels: Arc::default(),
                name: name.into(),
                submitted_at: now,
                status: new_status(spec.pods()),
                spec: spec.clone(),
                steps: 0,
                serials: 0,
            },
            shelved: true,
            transitions: Vec::new(),
            assignments: Vec::new(),
            submitted: Some(Arc::new(Submitted {
                shelf,
                clusters,
                spec,
                manifest,
                submitter,
            })),
        };
        row.add_step(None, obstacle.clone(), now);
        if obstacle.is_none() {
            row.record.status.state = State::Pending;
            row.add_step(Some(State::New), None, now);
        }
        let stored = || Reason::new(ReasonCode::Behind, "it is stored, and is planned next");
        row.record.status.reason = Some(obstacle.unwrap_or_else(stored));
        self.put(row);
        id
    }

    /// Returns whether it was shelved.
    pub(crate) fn cancel_shelved(&mut self, id: JobId, now: Time) -> bool {
        let Some(row) = self.rows.get_mut(&id).filter(|row| row.shelved) else {
            return false;
        };
        let reason = Some(Reason::new(ReasonCode::Cancelled, format!("by {OPERATOR}")));
        let status = &mut row.record.status;
        let from = std::mem::replace(&mut status.state, State::Cancelled);
        (status.closed, status.finished_at, status.reason) = (true, Some(now), reason.clone());
        status.cause = Some(Cause::Cancelled);
        row.add_step(Some(from), reason, now);
        let cluster = row.cluster.clone();
        self.take(&[id], &cluster);
        true
    }

    /// Makes these jobs a cluster's, and takes any that are shelved off their shelves.
    pub(crate) fn take(&mut self, ids: &[JobId], cluster: &ClusterName) -> Vec<StoredJob> {
        for id in ids {
            if let Some(row) = self.rows.get_mut(id) {
                (row.cluster, row.shelved) = (cluster.clone(), false);
            }
        }
        let rows = &self.rows;
        let has_jobs = |shelf| {
            rows.values()
                .any(|it| it.shelved && it.shelf() == Some(shelf))
        };
        self.shelf_reasons.retain(|shelf, _| has_jobs(*shelf));
        ids.iter()
            .filter_map(|id| Some(self.read(self.get(*id)?)))
            .collect()
    }

    /// Oldest first.
    pub(crate) fn on_shelf(&self, shelf: Shelf) -> impl DoubleEndedIterator<Item = JobId> {
        let rows = self
            .all()
            .filter(move |it| it.shelved && it.shelf() == Some(shelf));
        rows.map(|it| it.record.id)
    }

    pub(crate) fn shelves(&self, cluster: &ClusterName) -> Vec<ShelfRow> {
        let mut counts = BTreeMap::new();
        let shelved = self.all().filter(|it| it.shelved && it.cluster == *cluster);
        for shelf in shelved.filter_map(JobRow::shelf) {
            *counts.entry(shelf).or_default() += 1;
        }
        let row = |(shelf, jobs)| ShelfRow {
            shelf,
            jobs,
            reason: self.shelf_reasons.get(&shelf).cloned(),
        };
        counts.into_iter().map(row).collect()
    }

    /// The queue of each shelved job.
    pub(crate) fn shelved_queues(&self) -> impl Iterator<Item = &QueueName> {
        self.all()
            .filter(|it| it.shelved)
            .map(|it| &it.record.spec.queue)
    }

    pub(crate) fn explain_shelf(&mut self, shelf: Shelf, reason: Option<&Reason>) {
        match reason.filter(|_| self.on_shelf(shelf).next().is_some()) {
            Some(reason) => self.shelf_reasons.insert(shelf, reason.clone()),
            None => self.shelf_reasons.remove(&shelf),
        };
    }

    /// The job that a token names, if the token is really its own.
    pub(crate) fn named_by(&self, token: &AttemptToken) -> Option<&JobRow> {
        self.get(job_of(token)?)
            .filter(|row| row.record.key.id == token.token)
    }

    pub(crate) fn fate(&self, token: &AttemptToken, cluster: &ClusterName) -> Fate {
        let Some(row) = self.named_by(token) else {
            return Fate::Unknown;
        };
        let (status, is_here) = (&row.record.status, row.cluster == *cluster);
        if row.shelved && is_here {
            Fate::Shelved(row.record.id)
        } else if status.closed || (!is_here && status.attempt > token.attempt) {
            Fate::Gone
        } else {
            Fate::Unknown
        }
    }

    pub(crate) fn creation(&self, wanted: &Creation) -> Option<internal::Creation> {
        let row = self.get(wanted.job)?;
        let submitted = row.submitted.as_ref()?;
        Some(internal::Creation {
            attempt_token: Some((&wanted.attempt_token).into()),
            job_id: wanted.job.0,
            namespace: row.record.key.namespace.to_string(),
            name: row.record.name.to_string(),
            manifest: Some(submitted.manifest.clone()),
            submitter: Some(submitted.submitter.clone()),
            array_index: None,
            repeated: wanted.repeated,
            trace: wanted.trace.map(|it| it.to_string()).unwrap_or_default(),
        })
    }

    pub(crate) fn set_verdict(&mut self, parties: &[JobId], verdict: &Verdict) {
        self.verdicts
            .extend(parties.iter().map(|&id| (id, verdict.clone())));
    }

    pub(crate) fn verdict(&self, id: JobId) -> Option<Verdict> {
        self.verdicts.get(&id).cloned()
    }
}

/// That of a job that has only just been stored.
pub(crate) fn new_status(pods: u32) -> JobStatus {
    JobStatus {
        state: State::New,
        attempt: Attempt::FIRST,
        pool: None,
        pools_tried: Vec::new(),
        reason: None,
        cause: None,
        estimated_start: None,
        start_by: None,
        is_promised: false,
        promise: None,
        line: None,
        expected: None,
        backfilled: false,
        exit_code: None,
        held_round: None,
        pods,
        not_before: None,
        admitted_at: None,
        assumed_at: None,
        started_at: None,
        finished_at: None,
        failed_pods: 0,
        displaced: 0,
        closed: false,
    }
}
