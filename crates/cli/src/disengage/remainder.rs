//! What a release cannot do for its user, and what they should know before it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_proto::v1::{JobState, ListJobsRequest};

use crate::{
    client::Client,
    show::words::{count, few},
};

const MOST_NAMED: usize = 20;
const COUNTING_TIME: Duration = Duration::from_secs(10);

/// Objects are named `NAMESPACE/NAME`.
#[derive(Default)]
pub(super) struct Remainder {
    /// Sluice's own namespace.
    pub(super) home: Option<String>,
    pub(super) held_jobs: Vec<String>,
    pub(super) held_pods: Vec<String>,
    /// The kinds of other projects' owners whose pods are replaced.
    pub(super) foreign_owners: BTreeSet<String>,
    /// Owners whose template names Sluice's scheduler, each after its kind.
    pub(super) templates: Vec<String>,
    /// Jobs that do so, and cannot be replaced.
    pub(super) bound_to_sluice: Vec<String>,
    /// Unbound pods that another's finalizer would keep from being replaced.
    pub(super) finalized: Vec<String>,
    /// The unfinished pods of each of Slurm's virtual nodes that has any.
    pub(super) on_slurm: BTreeMap<String, Vec<String>>,
    pub(super) training: BTreeSet<String>,
}

/// A sentence and the things that it is about, if there are any.
fn about<'a>(sentence: &str, names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let names = Vec::from_iter(names);
    let list = few(&names, MOST_NAMED).replace(',', ", ");
    (!names.is_empty()).then(|| format!("{sentence}: {list}"))
}

impl Remainder {
    pub(super) fn cautions(&self) -> Vec<String> {
        let cautions = [
            about(
                "These Jobs start in spite of `hold` or `after`, unless you add --keep-held",
                &self.held_jobs,
            ),
            about(
                "These pods start in spite of `hold` or `after`",
                &self.held_pods,
            ),
            about(
                "Owners of these kinds may count a replaced pod as a failure",
                &self.foreign_owners,
            ),
            about(
                "These pods run on in Slurm, but Kubernetes will not learn how they end",
                self.on_slurm.values().flatten(),
            ),
        ];
        cautions.into_iter().flatten().collect()
    }

    pub(super) fn manual_steps(&self, backlog: &Backlog) -> Vec<String> {
        let on_slurm = self.on_slurm.iter().map(|(node, pods)| {
            let sentence = format!(
                "Run `kubectl delete node {node}` once these have ended in Slurm, or `scancel` has \
                 ended them. Each has its id in the annotation sluice.dev/slurm-job-id"
            );
            about(&sentence, pods)
        });
        let uninstall = self.home.as_ref().map(|home| {
            format!(
                "Run `helm uninstall RELEASE -n {home}`, or stop `sluice up`. To go back instead, \
                 run `helm upgrade` or restart `sluice up`, and label the namespaces again."
            )
        });
        let manual_steps = [
            about(
                "Remove schedulerName from the pod templates of these, which restarts their pods, \
                 and run this again. Until then their new pods stay Pending",
                &self.templates,
            ),
            about(
                "These Jobs name Sluice's scheduler and cannot be replaced, so no further pod of \
                 theirs will run. Create any that needs one again, without schedulerName",
                &self.bound_to_sluice,
            ),
            about(
                "Remove other controllers' finalizers from these waiting pods, and run this again",
                &self.finalized,
            ),
            about(
                "These training jobs need Sluice's training service or Kubeflow's operator to finish",
                &self.training,
            ),
            backlog.manual_step(),
        ];
        let manual_steps = manual_steps.into_iter().chain(on_slurm).chain([uninstall]);
        manual_steps.flatten().collect()
    }
}

/// The submitted jobs that wait, and so exist only in Postgres.
pub(super) enum Backlog {
    Exactly(usize),
    AtLeast(usize),
}

impl Backlog {
    pub(super) async fn count() -> Self {
        let mut number = 0;
        let counting = async {
            let client = Client::from_env().ok()?;
            let waiting = [JobState::New, JobState::Pending, JobState::Dispatched];
            let mut request = ListJobsRequest {
                states: waiting.map(Into::into).into(),
                page_size: i32::MAX,
                ..ListJobsRequest::default()
            };
            loop {
                let page = client.call(request.clone(), async |mut to, it| to.list_jobs(it).await);
                let page = page.await.ok()?;
                number += page.jobs.iter().filter(|job| job.from_api).count();
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return Some(());
                }
            }
        };
        match tokio::time::timeout(COUNTING_TIME, counting).await {
            Ok(Some(())) => Self::Exactly(number),
            _ => Self::AtLeast(number),
        }
    }

    fn manual_step(&self) -> Option<String> {
        let number = match *self {
            Self::Exactly(0) => return None,
            Self::Exactly(number) => count(number, "job"),
            Self::AtLeast(0) => "unknown, since the queue could not be asked; run `select \
                count(*) from dashboard.jobs where from_api and state in ('new', 'pending', \
                'dispatched')`"
                .into(),
            Self::AtLeast(number) => format!("at least {}", count(number, "job")),
        };
        Some(format!(
            "Submitted work that waits only in Postgres: {number}. To keep it, keep the database \
             or a pg_dump of it: it runs when Sluice is next installed on that database."
        ))
    }
}
