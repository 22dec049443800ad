//! A kind that is made up here goes through the webhook and the controller, which know nothing of it.

use serde_json::{Value, from_value, json};
use sluice_controller_core::{
    Suspends,
    request::Write,
    testing::{Cluster, Manifest, object, order, pod},
};
use sluice_model::{Ending, Order, Report, Suspension, WorkloadKind};
use sluice_workloads::{ObjectKind, PodSet, Suspendable, Wanted};

use crate::{Config, admit};

/// One shepherd and some sheep. It has no deadline.
#[derive(Debug)]
struct Flock;

impl Suspendable for Flock {
    fn kind(&self) -> ObjectKind {
        ObjectKind::new("example.com/v1", "Flock", "flocks")
    }

    fn suspend_field(&self) -> &str {
        "spec.policy.paused"
    }

    fn pod_sets(&self, flock: &Value) -> Vec<PodSet> {
        let set = |role: &str| PodSet {
            template: format!("spec.{role}.template").into(),
            count_field: Some(format!("spec.{role}.count").into()),
            wanted: Wanted::Slots(from_value(flock["spec"][role]["count"].clone()).unwrap_or(1)),
            is_indexed: false,
            selector: [("role".into(), role.into())].into(),
        };
        vec![set("shepherd"), set("sheep")]
    }

    fn ending(&self, flock: &Value) -> Option<Ending> {
        (flock["status"]["state"] == "Home").then_some(Ending::Succeeded)
    }
}

fn member(name: &str, role: &str) -> Manifest {
    let overhead = if role == "sheep" { "0" } else { "3" };
    pod(name)
        .with("/metadata/labels/role", role)
        .with("/spec/overhead/cpu", overhead)
}

fn flock() -> Manifest {
    let flock = object("f")
        .with("/apiVersion", "example.com/v1")
        .with("/kind", "Flock");
    (flock.with("/spec/shepherd/template", member("", "shepherd").0)).with(
        "/spec/sheep",
        json!({"count": 2, "template": member("", "sheep").0}),
    )
}

fn admitted(mut flock: Manifest) -> Result<Manifest, String> {
    let config = Config {
        suspendable: vec![&Flock],
        ..Config::default()
    };
    let patch = admit(&config, "user", &flock.0, None)?;
    json_patch::patch(&mut flock.0, &patch).unwrap();
    Ok(flock)
}

/// Carries out an order by patching the flock, and returns the next report.
fn obey(cluster: &mut Cluster, flock: &mut Manifest, order: Order) -> Report {
    let Some(Write::Job(job, write)) = cluster.obey(order) else {
        panic!("it is not patched")
    };
    let patch: json_patch::Patch = from_value(write.patch(job.kind, "f").into()).unwrap();
    json_patch::patch(&mut flock.0, &patch).unwrap();
    cluster.put("Flock", flock.clone());
    cluster.report()
}

#[test]
fn it_waits_suspended_and_is_resumed_stopped_and_ended_as_a_job_is() {
    let mut flock = admitted(flock()).unwrap();
    assert_eq!(flock.0["spec"]["policy"]["paused"], true);
    let mut cluster = Cluster::with(vec![Box::new(Suspends(&Flock))]);
    cluster.put("Flock", flock.clone());
    let waiting = cluster.report();
    assert_eq!(
        (waiting.key.kind, &*waiting.object_kind),
        (WorkloadKind::Suspendable, "Flock")
    );
    assert_eq!(
        (waiting.suspension, waiting.spec.minimum),
        (Suspension::Suspended, 3)
    );
    let mut roles = Vec::from_iter(
        waiting
            .spec
            .roles
            .iter()
            .map(|it| (it.shape.request.get("cpu"), it.count)),
    );
    roles.sort_unstable();
    assert_eq!(roles, [(1000, 2), (4000, 1)]);

    let nothing = || order(WorkloadKind::Suspendable, "f");
    let resumed = obey(
        &mut cluster,
        &mut flock,
        Order {
            suspension: Suspension::Resumed,
            ..nothing()
        },
    );
    assert_eq!(
        (resumed.suspension, &flock.0["spec"]["policy"]["paused"]),
        (Suspension::Resumed, &json!(false))
    );
    let owner = json!([{"apiVersion": "example.com/v1", "kind": "Flock", "name": "f", "uid": "f", "controller": true}]);
    for (name, role) in [("a", "sheep"), ("b", "shepherd")] {
        cluster.put_pod(member(name, role).with("/metadata/ownerReferences", owner.clone()));
        let report = cluster.report();
        assert_eq!(
            (&report.key, &report.spec, report.suspension),
            (&waiting.key, &waiting.spec, Suspension::Resumed)
        );
    }

    let expired = obey(
        &mut cluster,
        &mut flock,
        Order {
            expire: true,
            ..nothing()
        },
    );
    assert_eq!(expired.suspension, Suspension::Suspended);
    cluster.put("Flock", flock.with("/status/state", "Home"));
    assert_eq!(cluster.report().ending, Some(Ending::Succeeded));
}

#[test]
fn its_keys_are_checked_in_every_template_and_against_all_its_counts() {
    let labels = json!({"sluice.dev/duration": "soon"});
    let refusal = |flock| admitted(flock).err().unwrap();
    let told = refusal(flock().with("/spec/shepherd/template/metadata/labels", labels));
    assert!(
        told.starts_with("spec.shepherd.template.metadata.labels: sluice.dev/duration"),
        "{told}"
    );
    assert!(admitted(flock().key("min-available", "3")).is_ok());
    let told = refusal(flock().key("min-available", "4"));
    assert!(
        told.contains("spec.shepherd.count + spec.sheep.count is only 3"),
        "{told}"
    );
}
