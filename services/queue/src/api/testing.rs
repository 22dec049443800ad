//! The database as leaders and callers use it, with no network and no cluster, for the store's
//! contract tests. Nothing here checks who asks.

use std::{convert::Infallible, sync::Arc};

use prost::Message;
use sluice_model::{ClusterName, JobId, JobSpec, Namespace, NodeReservation, Reason, WorkloadKind};
use sluice_proto::{internal, v1};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{controls, submit};
use crate::{
    Config,
    store::{self, Callers, CheckedSubmission, NewReservation, Stored, Timestamp, Users, Work},
    term::{Shelf, Store, Wakes},
};

/// The user in whose name controls are made.
pub const OPERATOR: &str = "operator";

/// One job, as the API stores it once it has passed every check.
#[derive(Clone, Debug)]
pub struct Submission {
    /// Those that may take it. It begins in the first.
    pub clusters: Vec<ClusterName>,
    pub kind: WorkloadKind,
    pub namespace: Namespace,
    pub name: String,
    pub spec: JobSpec,
    pub manifest: internal::Manifest,
    pub submitter: internal::Identity,
    /// The part of its attempt tokens that cannot be guessed. Only a model uses it: for Postgres, one
    /// is drawn at random.
    pub secret: String,
}

impl Submission {
    pub fn shelf(&self) -> Shelf {
        submit::shelf(&self.clusters, self.namespace.as_str(), &self.spec)
    }

    /// Why it is stored as `new`, and not as `pending`.
    pub fn obstacle(&self) -> Option<Reason> {
        submit::obstacle(&self.spec)
    }
}

/// What an operator can ask of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Cancel,
    Hold,
    Release,
    Requeue,
    SetPriority(i32),
}

pub struct Postgres {
    leaders: store::Postgres,
    callers: Callers,
    wakes: watch::Receiver<Wakes>,
    _listening: AbortOnDropHandle<Infallible>,
}

impl Postgres {
    /// Migrates the database, and connects to it as a queue does.
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        let (options, config) = (store::open(url).await?, Config::default());
        let db = store::pool(options.clone(), config.database_connections, Users::Leaders);
        let (notify, wakes) = watch::channel(Wakes::default());
        let leaders = store::Postgres(db.clone());
        let listening = tokio::spawn(async move { store::listen_for_ever(&db, notify).await });
        Ok(Self {
            leaders,
            callers: Callers::new(store::pool(options, config.api_connections, Users::Callers)),
            wakes,
            _listening: AbortOnDropHandle::new(listening),
        })
    }

    pub fn store(&self) -> &dyn Store {
        &self.leaders
    }

    pub fn wakes(&self) -> watch::Receiver<Wakes> {
        self.wakes.clone()
    }

    pub async fn submit(&self, submission: Submission) -> anyhow::Result<JobId> {
        let spec = &submission.spec;
        let checked = CheckedSubmission {
            job: v1::Job {
                namespace: submission.namespace.to_string(),
                kind: submission.kind.as_str().into(),
                queue: spec.queue.to_string(),
                priority: spec.priority,
                pods: spec.pods().try_into()?,
                submitter: submission.submitter.name.clone(),
                cluster: submission
                    .clusters
                    .first()
                    .map(ToString::to_string)
                    .unwrap_or_default(),
                submit_time: Timestamp::from(sluice_runtime::now()).to_proto(),
                ..Default::default()
            },
            shelf: submission.shelf(),
            obstacle: submission.obstacle(),
            array_size: None,
            manifest: submission.manifest.encode_to_vec().into(),
            submitter: submission.submitter.encode_to_vec().into(),
            encoded_spec: internal::JobSpec::from(spec).encode_to_vec().into(),
            spec: Arc::new(submission.spec),
            name: submission.name,
            clusters: submission.clusters,
        };
        let work = Work {
            submissions: vec![checked],
            receipt: None,
            joint: None,
        };
        let id = match self.callers.intake.store(work, None).await? {
            Stored::Now(response) => response
                .results
                .into_iter()
                .flat_map(|it| it.job_ids)
                .next(),
            Stored::KeyIsTaken => None,
        };
        id.map(JobId)
            .ok_or_else(|| anyhow::anyhow!("no job was stored"))
    }

    pub async fn control(&self, job: JobId, control: Control) -> anyhow::Result<()> {
        let store = &self.callers.controls;
        let control = match control {
            Control::Cancel if store.cancel_shelved(job.0, "", "", OPERATOR).await? => {
                return Ok(());
            }
            Control::Cancel => controls::Control::Cancel,
            Control::Hold => controls::Control::Hold,
            Control::Release => controls::Control::Release,
            Control::Requeue => controls::Control::Requeue { attempt: None },
            Control::SetPriority(priority) => controls::Control::SetPriority(priority),
        };
        let caller = &controls::Caller {
            name: OPERATOR.into(),
            is_operator: true,
        };
        let changing = store.change(job.0, OPERATOR, |job| {
            controls::Decision { job, caller }.decide(control)
        });
        anyhow::ensure!(changing.await?.is_some(), "there is no job {job}");
        Ok(())
    }

    pub async fn pause_queue(&self, queue: &str) -> anyhow::Result<()> {
        Ok(self
            .callers
            .queues
            .set_paused(queue, true, OPERATOR)
            .await?)
    }

    pub async fn reserve_nodes(
        &self,
        cluster: &ClusterName,
        reservation: &NodeReservation,
    ) -> anyhow::Result<()> {
        let new = NewReservation {
            name: &reservation.name,
            cluster: cluster.as_str(),
            selector: &reservation.nodes,
            nodes: "",
            starts_at: reservation.start.into(),
            ends_at: reservation.end.into(),
            queue: reservation.queue.as_ref().map(|it| it.as_str()),
            actor: OPERATOR,
            detail: "",
        };
        let created = self.callers.reservations.create(new).await?;
        anyhow::ensure!(created.is_some(), "its name is taken");
        Ok(())
    }

    pub async fn enlist(&self, address: &str, is_leaving: bool) -> anyhow::Result<()> {
        Ok(self.leaders.enlist(address, is_leaving).await?)
    }
}
