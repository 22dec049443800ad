//! A controller's shell: it hands the state machine its inputs, and carries out its effects.

use std::{collections::BTreeMap, time::Duration};

use sluice_controller::{
    ApiServer, Controller, Effect, Input, Inquiry, Instant, LinkEvent, Now, Preparer, RequestId,
};
use sluice_proto::internal::{Hello, SyncRequest};
use tokio::{
    sync::mpsc,
    task::AbortHandle,
    time::{sleep, sleep_until, timeout},
};
use tonic::Code;

use super::{Service, Services, queue, watches::Watches};
use crate::{kubernetes, process::Process};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const STANDBY_PAUSE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_hours(1);

pub(super) fn start(services: &Services, process: &Process, replica: u32) {
    let config = &services.configs.controller;
    let controller = sluice_controller::controller(config, false).expect("the settings are valid");
    let instance = format!("{replica}-{:08x}", services.dice.number(0..u32::MAX));
    let client = kubernetes::client(services.kubernetes.clone());
    let (preparer, inquiries) = Preparer::new(config, client.clone(), &controller);
    services
        .replicas
        .lock()
        .preparers
        .insert(replica, preparer.into());
    let (inputs, inbox) = mpsc::unbounded_channel();
    let shell = Shell {
        watches: Watches::start(services, process, controller.json_watches(), &inputs),
        link: Link {
            services: services.clone(),
            process: process.clone(),
            hello: sluice_controller::hello(config, instance).expect("the settings are valid"),
            task: None,
            events: mpsc::unbounded_channel().1,
            requests: mpsc::unbounded_channel().0,
        },
        api: ApiServer::new(client, config),
        requests: BTreeMap::new(),
        services: services.clone(),
        process: process.clone(),
        controller,
        replica,
        inputs,
    };
    process.spawn(shell.run(inbox, inquiries));
}

struct Shell {
    services: Services,
    process: Process,
    replica: u32,
    controller: Controller,
    api: ApiServer,
    watches: Watches,
    link: Link,
    requests: BTreeMap<RequestId, AbortHandle>,
    inputs: mpsc::UnboundedSender<Input>,
}

impl Shell {
    fn now(&self) -> Now {
        let clock = self.services.clock;
        Now {
            instant: Instant(0) + clock.elapsed(),
            wall: clock.wall(),
        }
    }

    async fn run(
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Input>,
        mut inquiries: mpsc::Receiver<Inquiry>,
    ) {
        loop {
            while let Some(effect) = self.controller.next_effect(self.now()) {
                self.carry_out(effect);
            }
            let clock = self.services.clock;
            let wake = (self.controller.next_wake())
                .map_or(clock.elapsed() + IDLE, |at| at.since(Instant(0)));
            tokio::select! {
                biased;
                Some(event) = self.link.events.recv() => self.handle(Input::Link(event)),
                Some(input) = inbox.recv() => {
                    self.handle(input);
                    while !self.services.dice.one_in(8) && let Ok(input) = inbox.try_recv() {
                        self.handle(input);
                    }
                }
                Some((trial, reply)) = inquiries.recv() => drop(reply.send(self.controller.judge(trial, self.now()))),
                () = sleep_until(clock.at(wake)) => {}
            }
        }
    }

    fn handle(&mut self, input: Input) {
        if let Input::Outcome(id, _) = &input {
            self.requests.remove(id);
        }
        if let Input::Link(event) = &input {
            tracing::trace!(?event, "from the queue");
        }
        self.controller.handle(input, self.now());
    }

    fn carry_out(&mut self, effect: Effect) {
        tracing::trace!(?effect, "to do");
        match effect {
            Effect::Connect | Effect::HangUp(_) => self.link.redial(),
            Effect::Send(request) => drop(self.link.requests.send(request)),
            Effect::Relist(round) => self.watches.relist(&self.process, round),
            Effect::Request(id, request) => {
                let (api, inputs) = (self.api.clone(), self.inputs.clone());
                let task = async move {
                    drop(inputs.send(Input::Outcome(id, api.perform(request).await)))
                };
                self.requests.insert(id, self.process.spawn(task));
            }
            Effect::Abort(id) => drop(self.requests.remove(&id).inspect(AbortHandle::abort)),
            Effect::Leading(true) => self.services.note_leader(Service::Controller, self.replica),
            // The rest is for Slurm and Kuscia, which are not simulated.
            _ => {}
        }
    }
}

/// The way to the queue: one stream after another.
struct Link {
    services: Services,
    process: Process,
    hello: Hello,
    task: Option<AbortHandle>,
    events: mpsc::UnboundedReceiver<LinkEvent>,
    requests: mpsc::UnboundedSender<SyncRequest>,
}

impl Link {
    fn redial(&mut self) {
        self.task.take().inspect(AbortHandle::abort);
        let (events, mut requests);
        (events, self.events) = mpsc::unbounded_channel();
        (self.requests, requests) = mpsc::unbounded_channel();
        let (services, process, hello) = (
            self.services.clone(),
            self.process.clone(),
            self.hello.clone(),
        );
        self.task = Some(self.process.spawn(async move {
            loop {
                let is_standby = match queue::connect(&services, &process, hello.clone()).await {
                    Ok(stream) => {
                        converse(stream, &mut requests, &events).await
                            == Some(Code::FailedPrecondition)
                    }
                    Err(_) => false,
                };
                events
                    .send(if is_standby {
                        LinkEvent::StandingBy
                    } else {
                        LinkEvent::Closed
                    })
                    .ok();
                sleep(if is_standby {
                    STANDBY_PAUSE
                } else {
                    services.dice.millis(50..1000)
                })
                .await;
            }
        }));
    }
}

/// Returns the code with which the queue ended the stream, if it gave one.
async fn converse(
    stream: queue::Stream,
    requests: &mut mpsc::UnboundedReceiver<SyncRequest>,
    events: &mpsc::UnboundedSender<LinkEvent>,
) -> Option<Code> {
    let queue::Stream {
        requests: sender,
        mut responses,
    } = stream;
    let mut response = timeout(HANDSHAKE_TIMEOUT, responses.recv()).await.ok()??;
    if response.is_ok() {
        // Whatever is here was meant for the last stream.
        while requests.try_recv().is_ok() {}
        events.send(LinkEvent::Opened).ok()?;
    }
    let send = async {
        while let Some(request) = requests.recv().await
            && sender.send(request).await.is_ok()
        {
            events.send(LinkEvent::Sent).ok();
        }
        std::future::pending().await
    };
    let receive = async {
        loop {
            match response {
                Ok(heard) => events.send(LinkEvent::Heard(heard)).ok()?,
                Err(status) => return Some(status.code()),
            }
            response = responses.recv().await?;
        }
    };
    tokio::select! {
        biased;
        code = receive => code,
        never = send => never,
    }
}
