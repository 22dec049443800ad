//! What leaders have learned: past runs, the start times of lines, and which lanes keep failing.

use std::collections::BTreeMap;

use sluice_model::{Change, ClusterName, JobId, Lifetime, Namespace, RunHistory, Time};
use sluice_queue::term::{
    LaneKey, LineChanges, LineId, Members, Probation, Prospect, Shelf, Times,
};

use super::{JobRow, jobs::Jobs};

struct LineRow {
    first: (JobId, Times),
    last: (JobId, Times),
    /// For a shelf, the job that last left it.
    front: Option<JobId>,
}

impl LineRow {
    /// Jobs are spread out by id between the first and the last.
    fn times_of(&self, id: JobId) -> Times {
        let ((first_id, first), (last_id, last)) = (self.first, self.last);
        let ahead = (id.min(last_id).0 - first_id.0).max(0);
        let between =
            |a: Time, b: Time| Time(a.0 + (b.0 - a.0) * ahead / (last_id.0 - first_id.0).max(1));
        (between(first.0, last.0), between(first.1, last.1))
    }
}

#[derive(Default)]
struct OfCluster {
    run_histories: BTreeMap<(Namespace, u64), RunHistory>,
    lines: BTreeMap<LineId, LineRow>,
    probations: BTreeMap<LaneKey, Probation>,
}

#[derive(Default)]
pub(crate) struct Estimates(BTreeMap<ClusterName, OfCluster>);

impl Estimates {
    pub(crate) fn run_histories(&self, cluster: &ClusterName) -> Vec<RunHistory> {
        let ours = self.0.get(cluster).into_iter();
        ours.flat_map(|it| it.run_histories.values())
            .cloned()
            .collect()
    }

    pub(crate) fn put_run_histories(&mut self, cluster: &ClusterName, changes: &[Change]) {
        let rows = &mut self.0.entry(cluster.clone()).or_default().run_histories;
        for change in changes {
            if let Change::RemoveRunHistory(namespace, key) = change {
                rows.remove(&(namespace.clone(), key.0));
            }
        }
        for change in changes {
            if let Change::PutRunHistory(it) = change {
                rows.insert((it.namespace.clone(), it.key.0), (**it).clone());
            }
        }
    }

    pub(crate) fn put_lines(&mut self, cluster: &ClusterName, changes: &LineChanges, jobs: &Jobs) {
        let rows = &mut self.0.entry(cluster.clone()).or_default().lines;
        rows.retain(|id, _| !changes.replaces_all && !changes.gone.contains(id));
        for (id, line) in &changes.put {
            let (first, last, front) = match line.members {
                Members::InMemory(first, last) => (first, last, None),
                Members::Shelved { front, .. } => {
                    let shelf = || jobs.on_shelf(Shelf(id.0));
                    (
                        shelf().next().unwrap_or(front),
                        shelf().next_back().unwrap_or(front),
                        Some(front),
                    )
                }
            };
            rows.insert(
                *id,
                LineRow {
                    first: (first, line.first),
                    last: (last, line.last),
                    front,
                },
            );
        }
    }

    /// Absent unless the job runs, or waits with an estimate.
    pub(crate) fn prospect(&self, job: &JobRow, jobs: &Jobs, now: Time) -> Option<Prospect> {
        let (record, status) = (&job.record, &job.record.status);
        let shelf = job.shelf().filter(|_| job.shelved);
        let line_id = shelf.map(|it| LineId(it.0)).or(status.line);
        let line = line_id.and_then(|id| self.0.get(&job.cluster)?.lines.get(&id));
        let start = match (status.started_at, line_id) {
            _ if status.state.is_finished() => return None,
            (Some(at), _) => (at, at),
            (None, Some(_)) => line?.times_of(record.id),
            (None, None) => status.estimated_start.zip(status.start_by)?,
        };
        // A shelved job should run as long as the last to leave its shelf, if that is the same work.
        let like = match job.shelved {
            true => line
                .and_then(|it| jobs.get(it.front?))
                .filter(|it| it.record.spec == record.spec),
            false => Some(job),
        };
        let expected = like.and_then(|it| Some(it.record.status.expected.as_ref()?.runtime));
        let limit = match record.spec.lifetime {
            Lifetime::Limited(limit) => Some(limit),
            Lifetime::Open | Lifetime::Permanent => None,
        };
        let ran = now.since(status.started_at.unwrap_or(now));
        let time_left = expected.or(limit).map(|it| it.saturating_sub(ran));
        Some(Prospect { start, time_left })
    }

    pub(crate) fn probations(&self, cluster: &ClusterName) -> Vec<(LaneKey, Probation)> {
        let rows = self
            .0
            .get(cluster)
            .into_iter()
            .flat_map(|it| &it.probations);
        rows.map(|(lane, it)| (*lane, it.clone())).collect()
    }

    pub(crate) fn put_probations(
        &mut self,
        cluster: &ClusterName,
        changes: &[(LaneKey, Option<Probation>)],
    ) {
        let rows = &mut self.0.entry(cluster.clone()).or_default().probations;
        for (lane, probation) in changes {
            match probation {
                Some(probation) => rows.insert(*lane, probation.clone()),
                None => rows.remove(lane),
            };
        }
    }
}
