//! The whole state machine, driven by its inputs alone.

use std::time::Duration;

use serde_json::Value;
use sluice_model::{Binding, Order, PodRef, WorkloadKind};
use sluice_proto::internal::{SyncRequest, SyncResponse};
use sluice_workloads::{BatchJob, Defaults};

use crate::{
    Controller, Effect, Input, LinkEvent, Now, Suspends, Watch, WatchEvent,
    request::{Outcome, Request},
    testing::{job, object, order, pod, settings},
};

const LEASE: Duration = Duration::from_secs(6);

/// A shell whose API server has the pod `p`, and whose stream takes every message.
struct Shell {
    controller: Controller,
    watches: Vec<Watch<Value>>,
    now: Now,
}

impl Shell {
    fn new() -> Self {
        let controller = Controller::new(settings(), vec![Box::new(Suspends(&BatchJob))]);
        Self {
            watches: controller.json_watches(),
            controller,
            now: Now::default(),
        }
    }

    /// With its snapshot sent.
    fn leading() -> Self {
        let mut shell = Self::new();
        assert_eq!(shell.list(&[("Pod", pod("p").0)]), [Effect::Connect]);
        shell.link(LinkEvent::Opened);
        assert!(sent(&shell.hear(Vec::new()))[0].synced);
        shell
    }

    fn list(&mut self, objects: &[(&str, Value)]) -> Vec<Effect> {
        for watch in &mut self.watches {
            let kind = watch.kind().kind;
            let own = objects
                .iter()
                .filter(|it| it.0 == kind)
                .map(|it| WatchEvent::Put(&it.1));
            for event in [WatchEvent::ListBegan]
                .into_iter()
                .chain(own)
                .chain([WatchEvent::ListEnded])
            {
                for input in watch.take_in(event) {
                    self.controller.handle(input, self.now);
                }
            }
        }
        self.wait(Duration::from_millis(10))
    }

    fn link(&mut self, event: LinkEvent) -> Vec<Effect> {
        self.controller.handle(Input::Link(event), self.now);
        self.wait(Duration::ZERO)
    }

    fn hear(&mut self, orders: Vec<Order>) -> Vec<Effect> {
        self.link(LinkEvent::Heard(SyncResponse {
            orders: orders.iter().map(Into::into).collect(),
            lease_millis: LEASE.as_millis().try_into().unwrap(),
            ..SyncResponse::default()
        }))
    }

    fn wait(&mut self, span: Duration) -> Vec<Effect> {
        self.now += span;
        let mut effects = Vec::new();
        while let Some(effect) = self.controller.next_effect(self.now) {
            match &effect {
                Effect::Send(_) => self
                    .controller
                    .handle(Input::Link(LinkEvent::Sent), self.now),
                Effect::Relist(round) => self.watches.iter_mut().for_each(|it| it.relist(*round)),
                Effect::Request(id, Request::Size(template)) => {
                    let sized =
                        Outcome::Sized(template.pod_with(&Defaults::default()).into(), None);
                    self.controller.handle(Input::Outcome(*id, sized), self.now);
                }
                _ => {}
            }
            effects.push(effect);
        }
        assert!(
            self.controller
                .next_wake()
                .is_none_or(|at| at > self.now.instant)
        );
        effects
    }
}

fn sent(effects: &[Effect]) -> Vec<&SyncRequest> {
    let sent = effects.iter().filter_map(|it| {
        if let Effect::Send(message) = it {
            Some(message)
        } else {
            None
        }
    });
    sent.collect()
}

fn bind(name: &str) -> Order {
    let pod = PodRef {
        uid: name.into(),
        name: name.into(),
    };
    Order {
        bind: vec![Binding {
            pod,
            node: "n".into(),
            numa_nodes: Default::default(),
            slot: 0,
        }],
        ..order(WorkloadKind::Pod, name)
    }
}

#[test]
fn one_log_of_inputs_gives_one_log_of_effects() {
    let run = || {
        let mut objects = Vec::new();
        for number in 0..60 {
            let (name, owner) = (format!("p{number}"), format!("j{}", number % 7));
            let theirs = pod(&format!("u{number}")).with("/spec/schedulerName", "other");
            objects.extend([
                ("Node", object(&format!("n{number}")).0),
                ("Pod", pod(&name).0),
                ("Pod", pod(&format!("w{number}")).owned_by("Job", &owner).0),
                ("Pod", theirs.on("n0").0),
                ("Job", job(&owner, 9).0),
            ]);
        }
        let mut shell = Shell::new();
        let mut log = shell.list(&objects);
        log.extend(shell.link(LinkEvent::Opened));
        log.extend(shell.hear((0..60).map(|number| bind(&format!("p{number}"))).collect()));
        log.extend(shell.list(&[]));
        log
    };
    let first = run();
    assert!(
        sent(&first)
            .iter()
            .map(|it| it.reports.len())
            .sum::<usize>()
            >= 2 * 67
    );
    assert_eq!(first, run());
}

#[test]
fn an_order_that_comes_after_the_lease_has_run_out_is_not_carried_out() {
    for (frozen_for, is_obeyed) in [(LEASE / 2, true), (LEASE, false)] {
        let mut shell = Shell::leading();
        assert_eq!(
            shell.controller.next_wake(),
            Some(shell.now.instant + LEASE)
        );
        shell.now += frozen_for;
        match &shell.hear(vec![bind("p")])[..] {
            [Effect::Request(_, Request::Order(_))] => assert!(is_obeyed),
            [Effect::HangUp(_), Effect::Leading(false)] => assert!(!is_obeyed),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_snapshot_waits_for_a_new_listing_only_if_another_controller_may_have_led() {
    for (silence, end, relists) in [
        (LEASE / 2, LinkEvent::Closed, false),
        (LEASE, LinkEvent::Closed, true),
        (LEASE / 2, LinkEvent::StandingBy, true),
    ] {
        let mut shell = Shell::leading();
        shell.wait(silence);
        shell.link(end);
        shell.link(LinkEvent::Opened);
        let mut effects = shell.hear(Vec::new());
        assert_eq!(matches!(effects[0], Effect::Relist(_)), relists);
        if relists {
            assert!(sent(&effects).is_empty());
            effects = shell.list(&[("Pod", pod("p").0), ("Pod", pod("new").0)]);
        }
        let [snapshot] = sent(&effects)[..] else {
            panic!("{effects:?}")
        };
        assert_eq!((snapshot.sequence, snapshot.synced), (1, true));
        assert_eq!(snapshot.reports.len(), 1 + usize::from(relists));
    }
}
