//! Dry runs, on their way between a caller and a leader.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{ClusterName, Report, Time};
use sluice_proto::v1;
use sluice_queue::term::DryRun;

/// How long a caller waits for an answer.
const PATIENCE: Duration = Duration::from_secs(15);

struct Row {
    cluster: ClusterName,
    reports: Vec<Report>,
    asked_at: Time,
    answer: Option<Vec<v1::Forecast>>,
}

#[derive(Default)]
pub(crate) struct DryRuns(BTreeMap<i64, Row>);

impl DryRuns {
    pub(crate) fn ask(&mut self, cluster: ClusterName, reports: Vec<Report>, now: Time) -> i64 {
        let id = self.0.len() as i64 + 1;
        self.0.insert(
            id,
            Row {
                cluster,
                reports,
                asked_at: now,
                answer: None,
            },
        );
        id
    }

    pub(crate) fn next(&self, cluster: &ClusterName, now: Time) -> Option<DryRun> {
        let waits = |row: &Row| row.answer.is_none() && now < row.asked_at + PATIENCE;
        let (&id, row) = self
            .0
            .iter()
            .find(|(_, row)| row.cluster == *cluster && waits(row))?;
        Some(DryRun {
            id,
            reports: row.reports.clone(),
        })
    }

    pub(crate) fn answer(&mut self, id: i64, forecasts: &[v1::Forecast]) {
        if let Some(row) = self.0.get_mut(&id) {
            row.answer = Some(forecasts.to_vec());
        }
    }

    pub(crate) fn answer_to(&self, id: i64) -> Option<Vec<v1::Forecast>> {
        self.0.get(&id)?.answer.clone()
    }
}
