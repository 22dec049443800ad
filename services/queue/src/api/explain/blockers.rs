//! The jobs that a job waits for.

use std::collections::HashMap;

use sluice_model::ReasonCode;
use sluice_proto::v1::{Blocker, Job, JobState};
use tonic::Status;

use super::{Explainer, is_in_line};
use crate::{
    api::access::{Token, Verb},
    store::BlockerSearch,
};

const MOST: usize = 10;

/// Where to look for what its reason speaks of, with the most telling first.
fn searches(job: &Job) -> Vec<BlockerSearch> {
    if job.finish_time.is_some() {
        return Vec::new();
    }
    let reason = job.reason.clone().unwrap_or_default();
    let code = ReasonCode::parse(&reason.code);
    let is_contending = matches!(
        code,
        Some(ReasonCode::Behind | ReasonCode::Reserved | ReasonCode::Resources | ReasonCode::Quota)
    );
    let mut searches = Vec::new();
    if job.state() == JobState::New {
        searches.push(BlockerSearch::Dependencies);
    }
    if is_contending {
        searches.extend(named_job(&reason.message).map(BlockerSearch::NamedInReason));
    }
    searches.push(BlockerSearch::OnReservedNodes);
    if code == Some(ReasonCode::Quota) {
        searches.push(BlockerSearch::UsingQuota);
    }
    if is_in_line(job) && (is_contending || job.reason.is_none()) {
        searches.push(BlockerSearch::JustAhead);
    }
    searches
}

/// The scheduler says "for job 7" or "job 7 goes first". Names in its sentences have no spaces.
fn named_job(message: &str) -> Option<i64> {
    let mut clauses = message.split([';', ',']);
    clauses.find_map(|clause| {
        let id = match clause.split_once(" for job ") {
            Some((_, rest)) => rest.split(' ').next()?,
            None => (clause.trim().strip_prefix("job ")?).strip_suffix(" goes first")?,
        };
        id.parse().ok()
    })
}

impl Explainer {
    /// Those in namespaces that the caller may not read have no names.
    pub(super) async fn blockers(&self, token: &Token, job: &Job) -> Result<Vec<Blocker>, Status> {
        let mut blockers: Vec<Blocker> = Vec::new();
        let mut visible = HashMap::from([(job.namespace.clone(), true)]);
        for search in searches(job) {
            for mut blocker in self.store.blockers(job.id, search).await? {
                if blockers.iter().any(|known| known.job_id == blocker.job_id) {
                    continue;
                }
                if !visible.contains_key(&blocker.namespace) {
                    let allowed =
                        self.reader
                            .access
                            .allows(token, Verb::Get, Some(&blocker.namespace));
                    visible.insert(blocker.namespace.clone(), allowed.await?);
                }
                if visible.get(&blocker.namespace) != Some(&true) {
                    blocker.namespace.clear();
                    blocker.name.clear();
                    // It names the job's CronJob or its submitter.
                    blocker.runtime_basis.clear();
                }
                blockers.push(blocker);
                if blockers.len() == MOST {
                    return Ok(blockers);
                }
            }
        }
        Ok(blockers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_that_a_reason_names_is_found() {
        for (message, job) in [
            ("the room is reserved for job 7 from 10:00 UTC", Some(7)),
            ("job 8 goes first; reserved for 10:00 UTC", Some(8)),
            (
                "queue a has a limit of 4, and 2 is kept for job 9, which is ahead",
                Some(9),
            ),
            ("jobs ahead of it go first", None),
            ("rack job has room for 3", None),
        ] {
            assert_eq!(
                named_job(&format!("needs 1 cpu; {message}")),
                job,
                "{message}"
            );
        }
    }
}
