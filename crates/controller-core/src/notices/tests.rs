use sluice_model::{ReasonCode, WorkloadKind};

use super::*;
use crate::testing::{Cluster, key, pod};

struct Rig(Cluster, Notices);

impl Rig {
    fn new() -> Self {
        let mut cluster = Cluster::default();
        cluster.put_pod(pod("p"));
        Self(cluster, Notices::default())
    }

    fn hear(&mut self, code: ReasonCode, message: &str) {
        let notice = Notice {
            key: key(WorkloadKind::Pod, "p"),
            reason: Reason::new(code, message),
        };
        self.1.receive(
            notice,
            self.0.cache.view(),
            self.0.cache.adapters(),
            self.0.now,
        );
    }

    fn told_after(&mut self, span: Duration) -> Vec<String> {
        self.0.wait(span);
        let events = std::iter::from_fn(|| {
            self.1.next_write(
                &Slots::new(1),
                self.0.cache.view(),
                self.0.cache.adapters(),
                self.0.now,
            )
        });
        events
            .map(|event| match &event.calls[..] {
                [Call::Event { reason, .. }] => reason.message().into(),
                other => panic!("{other:?}"),
            })
            .collect()
    }
}

#[test]
fn new_figures_wait_their_turn_but_a_new_code_does_not() {
    let mut rig = Rig::new();
    rig.hear(ReasonCode::Behind, "superseded");
    rig.hear(ReasonCode::Resources, "3 free");
    assert!(rig.told_after(DELAY / 2).is_empty());
    assert_eq!(rig.told_after(DELAY / 2), ["3 free"]);
    rig.hear(ReasonCode::Resources, "2 free");
    assert!(rig.told_after(REPEAT - DELAY).is_empty());
    assert_eq!(rig.told_after(DELAY), ["2 free"]);
    rig.hear(ReasonCode::Resources, "1 free");
    rig.hear(ReasonCode::Reserved, "promised");
    assert_eq!(rig.told_after(DELAY), ["promised"]);
    assert!(rig.told_after(REPEAT).is_empty());
}

#[test]
fn work_that_has_started_hears_only_of_rollbacks_and_failures() {
    let mut rig = Rig::new();
    rig.hear(ReasonCode::StartTimeout, "rolled back");
    rig.hear(ReasonCode::Resources, "3 free");
    rig.0.put_pod(pod("p").on("n"));
    assert_eq!(rig.told_after(DELAY), ["rolled back"]);
}
