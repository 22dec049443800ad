//! The queue's orders to create objects: one task for each, apart from all other writes.

use std::{collections::HashMap, sync::Arc};

use kube::Client;
use sluice_model::{Attempt, AttemptToken, JobId, ReasonCode, Trace};
use sluice_proto::internal::{Creation, CreationFailure};
use tokio::task::{AbortHandle, JoinError};

use super::{
    create::{Commission, Creator, Failure},
    render::{Stamp, Work},
};
use crate::{
    Config,
    fair::{Tasks, Turns},
    index::Index,
    telemetry,
};

pub(crate) struct Creations {
    config: Arc<Config>,
    creator: Arc<Creator>,
    waiting: Turns<(AttemptToken, Creation)>,
    /// By token, each job's newest order that is not done, with its task once it has one.
    newest: HashMap<Arc<str>, (Attempt, Option<AbortHandle>)>,
    running: Tasks<(AttemptToken, Result<(), Failure>)>,
}

impl Creations {
    pub(crate) fn new(config: Arc<Config>, client: Client) -> Self {
        Self {
            creator: Creator::new(client, config.concurrent_writes.get().into()).into(),
            running: Tasks::new(config.concurrent_writes.get().into()),
            config,
            waiting: Turns::default(),
            newest: HashMap::new(),
        }
    }

    /// An order for a later attempt replaces one for an earlier.
    pub(crate) fn receive(&mut self, mut creation: Creation) {
        let Some(attempt_token) = creation.attempt_token.take().map(AttemptToken::from) else {
            return tracing::warn!(job = creation.job_id, "an order to create has no ticket");
        };
        match self.newest.get(&attempt_token.token) {
            Some((attempt, _)) if *attempt >= attempt_token.attempt => return,
            Some((_, Some(task))) => task.abort(),
            _ => {}
        }
        let token = attempt_token.token.clone();
        self.newest.insert(token, (attempt_token.attempt, None));
        let namespace = creation.namespace.as_str().into();
        self.waiting.push_back(namespace, (attempt_token, creation));
    }

    /// Orders die with their stream.
    pub(crate) fn abort_all(&mut self) {
        self.waiting = Turns::default();
        self.newest.clear();
        self.running = Tasks::new(self.config.concurrent_writes.get().into());
    }

    /// Call only while leading.
    pub(crate) fn start(&mut self, index: &Index) {
        while let Some((attempt_token, creation)) =
            self.waiting.pop(|it| self.running.slots().admit(it))
        {
            let newest = self.newest.get_mut(&attempt_token.token);
            let Some((_, task)) = newest.filter(|(attempt, _)| *attempt == attempt_token.attempt)
            else {
                continue;
            };
            let namespace = creation.namespace.as_str().into();
            let is_managed = index.is_managed(&namespace);
            let (creator, config) = (self.creator.clone(), self.config.clone());
            *task = Some(self.running.spawn(namespace, async move {
                let (job, trace) = (creation.job_id, Trace::parse(&creation.trace));
                let outcome = telemetry::creating(trace, async {
                    let read = commission(creation, attempt_token.clone(), is_managed, &config);
                    let read = read.map_err(|why| Failure::lasting(ReasonCode::PodsRefused, why));
                    creator.create(&read?).await
                });
                let outcome = outcome.await.inspect_err(|Failure { reason, lasting }| {
                    tracing::info!(job, code = %reason.code, lasting, "cannot create a job");
                });
                (attempt_token, outcome)
            }));
        }
    }

    /// Waits for a task to end, and returns its failure if it has one to tell. Safe to cancel.
    pub(crate) async fn next_end(&mut self) -> Result<Option<CreationFailure>, JoinError> {
        let (attempt_token, outcome) = match self.running.join_next().await {
            None => std::future::pending().await,
            Some(Err(error)) if error.is_cancelled() => return Ok(None),
            Some(ended) => ended?,
        };
        let newest = self.newest.get(&attempt_token.token);
        if newest.is_some_and(|(attempt, _)| *attempt == attempt_token.attempt) {
            self.newest.remove(&attempt_token.token);
        }
        Ok(outcome.err().map(|failure| CreationFailure {
            attempt_token: Some((&attempt_token).into()),
            reason: Some((&failure.reason).into()),
            lasting: failure.lasting,
        }))
    }
}

fn commission(
    creation: Creation,
    attempt_token: AttemptToken,
    is_managed: bool,
    config: &Config,
) -> Result<Commission, &'static str> {
    let submitter = creation.submitter.ok_or("its submitter is not known")?;
    let stamp = Stamp {
        attempt_token,
        job_id: JobId(creation.job_id),
        submitter: Some(submitter.name.clone()),
        array_index: creation.array_index,
        trace: Trace::parse(&creation.trace),
        keep_finished: config.keep_finished,
    };
    Ok(Commission {
        work: Work::read(creation.namespace, creation.name, creation.manifest, stamp)?,
        submitter,
        repeated: creation.repeated,
        is_managed,
    })
}
