//! Asks each cluster that could take a submission when it would start it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use sluice_model::{Attempt, Report, Suspension, WorkloadKey};
use sluice_proto::v1::{self, BatchSubmitJobsResponse};
use sluice_runtime::now;
use tonic::Status;

use crate::{
    forecast::lateness,
    store::{CheckedSubmission, DryRuns},
};

pub(super) async fn forecast(
    store: &DryRuns,
    submissions: Vec<CheckedSubmission>,
) -> Result<BatchSubmitJobsResponse, Status> {
    let mut questions = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (index, submission) in submissions.iter().enumerate() {
        for cluster in &submission.clusters {
            questions
                .entry(cluster)
                .or_default()
                .extend(as_report(submission).map(|it| (index, it)));
        }
    }
    let mut asking = Vec::new();
    for (cluster, (_, reports)) in &questions {
        asking.push(store.ask(cluster, reports));
    }
    let mut offers = BTreeMap::<usize, Vec<_>>::new();
    for ((indexes, _), answer) in questions.values().zip(join_all(asking).await) {
        for (&index, forecast) in indexes.iter().zip(answer?.unwrap_or_default()) {
            offers.entry(index).or_default().push(forecast);
        }
    }
    let result = |(index, submission): (usize, CheckedSubmission)| {
        Some(v1::SubmitJobResponse {
            job: Some(submission.job),
            forecast: Some(offers.remove(&index)?.into_iter().min_by_key(lateness)?),
            ..Default::default()
        })
    };
    let results = submissions
        .into_iter()
        .enumerate()
        .map(result)
        .collect::<Option<_>>();
    let silence =
        "it would be accepted, but no controller or matcher can say when it would start; try again";
    Ok(BatchSubmitJobsResponse {
        results: results.ok_or_else(|| Status::unavailable(silence))?,
    })
}

fn as_report(submission: &CheckedSubmission) -> Option<Report> {
    Some(Report {
        awaits_quorum: false,
        object_kind: submission.job.kind.as_str().into(),
        key: WorkloadKey {
            kind: sluice_model::WorkloadKind::parse(&submission.job.kind)?,
            namespace: submission.job.namespace.as_str().into(),
            id: submission.name.as_str().into(),
        },
        name: submission.name.as_str().into(),
        created_at: now(),
        attempt: Attempt::FIRST,
        spec: submission.spec.clone(),
        members: Vec::new(),
        suspension: Suspension::Untouched,
        // Or a gang, having no pods, would be taken to have lost them.
        declared: true,
        blocker: None,
        ending: None,
        labels: Arc::default(),
        exit_code: None,
        attempt_token: None,
    })
}
