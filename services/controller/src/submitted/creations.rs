//! The queue's orders to create objects: one task for each, apart from all other writes.

use std::{collections::HashMap, sync::Arc};

use kube::Client;
use sluice_model::{Attempt, JobId, ReasonCode, Ticket, Trace};
use sluice_proto::v1::{Creation, CreationFailure};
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
    waiting: Turns<(Ticket, Creation)>,
    /// By token, each job's newest order that is not done, with its task once it has one.
    newest: HashMap<Arc<str>, (Attempt, Option<AbortHandle>)>,
    running: Tasks<(Ticket, Result<(), Failure>)>,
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
        let Some(ticket) = creation.ticket.take().map(Ticket::from) else {
            return tracing::warn!(job = creation.job_id, "an order to create has no ticket");
        };
        match self.newest.get(&ticket.token) {
            Some((attempt, _)) if *attempt >= ticket.attempt => return,
            Some((_, Some(task))) => task.abort(),
            _ => {}
        }
        let token = ticket.token.clone();
        self.newest.insert(token, (ticket.attempt, None));
        let namespace = creation.namespace.as_str().into();
        self.waiting.push_back(namespace, (ticket, creation));
    }

    /// Orders die with their stream.
    pub(crate) fn abort_all(&mut self) {
        self.waiting = Turns::default();
        self.newest.clear();
        self.running = Tasks::new(self.config.concurrent_writes.get().into());
    }

    /// Call only while leading.
    pub(crate) fn start(&mut self, index: &Index) {
        while let Some((ticket, creation)) = self.waiting.pop(|it| self.running.slots().admit(it)) {
            let newest = self.newest.get_mut(&ticket.token);
            let Some((_, task)) = newest.filter(|(attempt, _)| *attempt == ticket.attempt) else {
                continue;
            };
            let namespace = creation.namespace.as_str().into();
            let is_managed = index.is_managed(&namespace);
            let (creator, config) = (self.creator.clone(), self.config.clone());
            *task = Some(self.running.spawn(namespace, async move {
                let (job, trace) = (creation.job_id, Trace::parse(&creation.trace));
                let outcome = telemetry::creating(trace, async {
                    let read = commission(creation, ticket.clone(), is_managed, &config);
                    let read = read.map_err(|why| Failure::lasting(ReasonCode::PodsRefused, why));
                    creator.create(&read?).await
                });
                let outcome = outcome.await.inspect_err(|Failure { reason, lasting }| {
                    tracing::info!(job, code = %reason.code, lasting, "cannot create a job");
                });
                (ticket, outcome)
            }));
        }
    }

    /// Waits for a task to end, and returns its failure if it has one to tell. Safe to cancel.
    pub(crate) async fn next_end(&mut self) -> Result<Option<CreationFailure>, JoinError> {
        let (ticket, outcome) = match self.running.join_next().await {
            None => std::future::pending().await,
            Some(Err(error)) if error.is_cancelled() => return Ok(None),
            Some(ended) => ended?,
        };
        let newest = self.newest.get(&ticket.token);
        if newest.is_some_and(|(attempt, _)| *attempt == ticket.attempt) {
            self.newest.remove(&ticket.token);
        }
        Ok(outcome.err().map(|failure| CreationFailure {
            ticket: Some((&ticket).into()),
            reason: Some((&failure.reason).into()),
            lasting: failure.lasting,
        }))
    }
}

fn commission(
    creation: Creation,
    ticket: Ticket,
    is_managed: bool,
    config: &Config,
) -> Result<Commission, &'static str> {
    let submitter = creation.submitter.ok_or("its submitter is not known")?;
    let stamp = Stamp {
        ticket,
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
