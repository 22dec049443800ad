//! The one task that owns the state machine: it gathers inputs, reads the clocks, and carries out effects.

use std::collections::HashMap;

use anyhow::Context;
use sluice_controller_core::{
    Controller, Effect, Input, Instant, Now, RequestId, Round,
    request::{Outcome, Request},
};
use sluice_kubelet::{Kubelet, Term};
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::{self, sleep_until},
};

use crate::{api_server::ApiServer, link::Link, submitted::Inquiry, telemetry};

pub(crate) const EVENTS_AT_ONCE: usize = 256;

pub(crate) struct Driver {
    controller: Controller,
    /// What the controller's instants count from.
    started: time::Instant,
    api: ApiServer,
    link: Link,
    rounds: watch::Sender<Round>,
    kubelet: Option<Kubelet>,
    term: Option<Term>,
    leads: watch::Sender<bool>,
    requests: JoinSet<(RequestId, Outcome)>,
    /// The requests in flight, other than the steps of orders, which are never abandoned.
    abortable: HashMap<RequestId, AbortHandle>,
}

impl Driver {
    pub(crate) fn new(
        controller: Controller,
        api: ApiServer,
        link: Link,
        rounds: watch::Sender<Round>,
        kubelet: Option<Kubelet>,
    ) -> Self {
        telemetry::leading(false);
        Self {
            controller,
            started: time::Instant::now(),
            api,
            link,
            rounds,
            kubelet,
            term: None,
            leads: watch::Sender::new(false),
            requests: JoinSet::new(),
            abortable: HashMap::new(),
        }
    }

    pub(crate) fn leadership(&self) -> watch::Receiver<bool> {
        self.leads.subscribe()
    }

    fn now(&self) -> Now {
        Now {
            instant: Instant::default() + self.started.elapsed(),
            wall: sluice_runtime::now(),
        }
    }

    fn handle(&mut self, input: Input) {
        self.controller.handle(input, self.now());
    }

    /// Returns only if a task that it depends on has died.
    pub(crate) async fn run(
        &mut self,
        events: &mut mpsc::Receiver<Input>,
        inquiries: &mut mpsc::Receiver<Inquiry>,
    ) -> anyhow::Result<()> {
        let mut seen = Vec::new();
        loop {
            while let Some(effect) = self.controller.next_effect(self.now()) {
                self.carry_out(effect);
            }
            let wake = self
                .controller
                .next_wake()
                .map(|at| at.since(Instant::default()));
            let wake = wake.and_then(|span| self.started.checked_add(span));
            let is_listed = self.link.is_started();
            tokio::select! {
                event = self.link.next() => self.handle(Input::Link(event.context("the link to the queue stopped")?)),
                count = events.recv_many(&mut seen, EVENTS_AT_ONCE) => {
                    anyhow::ensure!(count > 0, "the watches stopped");
                    let now = self.now();
                    seen.drain(..).for_each(|input| self.controller.handle(input, now));
                }
                Some(ended) = self.requests.join_next() => match ended {
                    Err(error) if error.is_cancelled() => {}
                    ended => {
                        let (id, outcome) = ended?;
                        self.abortable.remove(&id);
                        self.handle(Input::Outcome(id, outcome));
                    }
                },
                Some((trial, reply)) = inquiries.recv(), if is_listed => {
                    reply.send(self.controller.judge(trial, self.now())).ok();
                }
                () = sleep_until(wake.unwrap_or(self.started)), if wake.is_some() => {}
            }
            // A replaced order must be known before the next write starts.
            while let Some(event) = self.link.try_next() {
                self.handle(Input::Link(event));
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Connect => {
                tracing::info!("listed the cluster");
                self.link.start();
            }
            Effect::Send(message) => {
                telemetry::reported(message.reports.len());
                self.link.send(message);
            }
            Effect::HangUp(why) => self.link.hang_up(why),
            Effect::Relist(round) => drop(self.rounds.send_replace(round)),
            Effect::Request(id, request) => {
                let (api, is_order) = (self.api.clone(), matches!(request, Request::Order(_)));
                let task = self
                    .requests
                    .spawn(async move { (id, api.perform(request).await) });
                if !is_order {
                    self.abortable.insert(id, task);
                }
            }
            Effect::Abort(id) => self
                .abortable
                .remove(&id)
                .iter()
                .for_each(AbortHandle::abort),
            Effect::Leading(leads) => {
                telemetry::leading(leads);
                self.leads.send_replace(leads);
            }
            Effect::TermBegan => self.term = self.kubelet.as_ref().map(Kubelet::begin_term),
            Effect::TermEnded => self.term = None,
            Effect::Slurm(order) => drop(self.term.as_ref().map(|term| term.send(order))),
        }
    }

    /// Lets the orders in flight end, so that a successor sees their effects.
    pub(crate) async fn drain(mut self) {
        self.abortable.values().for_each(AbortHandle::abort);
        while self.requests.join_next().await.is_some() {}
    }
}
