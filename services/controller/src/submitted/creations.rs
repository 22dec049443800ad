//! The queue's orders to create objects: one task for each, apart from all other writes.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use kube::Client;
use sluice_model::{Attempt, JobId, ReasonCode, Ticket, Trace};
use sluice_proto::v1::{Creation, CreationFailure};
use tokio::task::{AbortHandle, JoinError, JoinSet};

use super::{
    create::{Commission, Creator, Failure},
    render::{Stamp, Work},
};
use crate::{Config, index::Index, telemetry};

pub(crate) struct Creations {
    config: Arc<Config>,
    creator: Arc<Creator>,
    waiting: VecDeque<(Ticket, Creation)>,
    /// By token, each job's newest order that is not done, with its task once it has one.
    newest: HashMap<Arc<str>, (Attempt, Option<AbortHandle>)>,
    running: JoinSet<(Ticket, Result<(), Failure>)>,
}

impl Creations {
    pub(crate) fn new(config: Arc<Config>, client: Client) -> Self {
        Self {
            creator: Creator::new(client, config.concurrent_writes.get().into()).into(),
            config,
            waiting: VecDeque::new(),
            newest: HashMap::new(),
            running: JoinSet::new(),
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
        self.waiting.push_back((ticket, creation));
    }

    /// Orders die with their stream.
    pub(crate) fn abort_all(&mut self) {
        self.waiting.clear();
        self.newest.clear();
        self.running = JoinSet::new();
    }

    /// Call only while leading.
    pub(crate) fn start(&mut self, index: &Index) {
        while self.running.len() < self.config.concurrent_writes.get().into()
            && let Some((ticket, creation)) = self.waiting.pop_front()
        {
            let newest = self.newest.get_mut(&ticket.token);
            let Some((_, task)) = newest.filter(|(attempt, _)| *attempt == ticket.attempt) else {
                continue;
            };
            let is_managed = index.is_managed(&creation.namespace.as_str().into());
            let (creator, config) = (self.creator.clone(), self.config.clone());
            *task = Some(self.running.spawn(async move {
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
