//! Asks each cluster that could take a submission when it would start it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use sluice_model::{Attempt, Report, Suspension, WorkloadKey};
use sluice_proto::v1::{self, BatchSubmitJobsResponse};
use sluice_runtime::now;
use tonic::Status;

use crate::{
    api::{Api, jobs::status},
    forecast::lateness,
    store::{self, Entry},
};

impl Api {
    pub(super) async fn forecast(
        &self,
        entries: Vec<Entry>,
    ) -> Result<BatchSubmitJobsResponse, Status> {
        let mut questions = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (index, entry) in entries.iter().enumerate() {
            for cluster in &entry.clusters {
                questions
                    .entry(cluster)
                    .or_default()
                    .extend(as_report(entry).map(|it| (index, it)));
            }
        }
        let mut asking = Vec::new();
        for (cluster, (_, reports)) in &questions {
            asking.push(store::ask(&self.db, cluster, reports));
        }
        let mut offers = BTreeMap::<usize, Vec<_>>::new();
        for ((indexes, _), answer) in questions.values().zip(join_all(asking).await) {
            for (&index, forecast) in indexes
                .iter()
                .zip(answer.map_err(status)?.unwrap_or_default())
            {
                offers.entry(index).or_default().push(forecast);
            }
        }
        let result = |(index, entry): (usize, Entry)| {
            Some(v1::SubmitJobResponse {
                job: Some(entry.job),
                forecast: Some(offers.remove(&index)?.into_iter().min_by_key(lateness)?),
                ..Default::default()
            })
        };
        let results = entries
            .into_iter()
            .enumerate()
            .map(result)
            .collect::<Option<_>>();
        let silence = "it would be accepted, but no controller or matcher can say when it would start; try again";
        Ok(BatchSubmitJobsResponse {
            results: results.ok_or_else(|| Status::unavailable(silence))?,
        })
    }
}

fn as_report(entry: &Entry) -> Option<Report> {
    Some(Report {
        awaits_quorum: false,
        object_kind: entry.job.kind.as_str().into(),
        key: WorkloadKey {
            kind: sluice_model::WorkloadKind::parse(&entry.job.kind)?,
            namespace: entry.job.namespace.as_str().into(),
            id: entry.name.as_str().into(),
        },
        name: entry.name.as_str().into(),
        created_at: now(),
        attempt: Attempt::FIRST,
        spec: entry.spec.clone(),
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
