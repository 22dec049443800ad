mod fuzz;
mod marks;
mod new_kind;
mod ways_round;

use serde_json::{Value, from_value, json};
use sluice_workloads::keys::{
    DURATION, GATE, GROUP, GROUP_SIZE, MIN_AVAILABLE, PIN, SUBMITTER, SUSPENSION,
};

use super::*;

const CONTROLLER: &str = "system:serviceaccount:sluice-system:sluice-controller";
const JOB: Kind = Kind::Suspendable(&sluice_workloads::BatchJob);
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

struct Case {
    kind: Kind,
    user: Value,
    object: Value,
    old: Option<Value>,
    facts: Facts,
}

impl Case {
    fn new(kind: Kind, object: Value) -> Self {
        Self {
            kind,
            user: json!({"username": "user", "groups": ["system:masters"]}),
            object,
            old: None,
            facts: Facts {
                claims_are_bound: true,
                largest_node: None,
                trace: None,
            },
        }
    }

    fn by(mut self, user: &str, group: &str) -> Self {
        self.user = json!({"username": user, "groups": [group]});
        self
    }

    /// Makes the case an update, by this merge patch.
    fn updated(mut self, patch: Value) -> Self {
        self.old = Some(self.object.clone());
        json_patch::merge(&mut self.object, &patch);
        self
    }

    fn decide(&self) -> Result<Admitted, Refusal> {
        let config = Config {
            exempt_users: vec!["trusted".into()],
            exempt_groups: vec!["operators".into()],
            ..Config::default()
        };
        let old: Option<DynamicObject> = self.old.clone().map(|old| from_value(old).unwrap());
        let request = Request {
            kind: self.kind,
            user: &from_value(self.user.clone()).unwrap(),
            object: &from_value(self.object.clone()).unwrap(),
            old: old.as_ref(),
        };
        decide(&request, &self.facts, &config)
    }

    /// The patched object, after checking that asking again changes nothing.
    fn admitted(mut self) -> Value {
        let patch = self.decide().unwrap().patch;
        json_patch::patch(&mut self.object, &patch).unwrap();
        assert_eq!(self.decide().unwrap().patch, Patch::default());
        self.object
    }

    fn refused(self) -> String {
        self.decide().unwrap_err().to_string()
    }
}

fn pod(metadata: Value, spec: Value) -> Case {
    Case::new(Kind::Pod, json!({"metadata": metadata, "spec": spec}))
}

fn job(annotations: Value, spec: Value) -> Case {
    let metadata = json!({"annotations": annotations});
    Case::new(JOB, json!({"metadata": metadata, "spec": spec}))
}

fn owned_by(api_version: &str, kind: &str) -> Value {
    json!([{"apiVersion": api_version, "kind": kind, "name": "o", "uid": "u", "controller": true}])
}

fn gated_pod() -> Case {
    let gates = json!([{"name": "theirs"}, {"name": GATE}]);
    pod(
        json!({"annotations": {PIN: ""}}),
        json!({"schedulingGates": gates}),
    )
}

fn switch(job: &Value) -> (bool, Option<&str>) {
    let mark = job["metadata"]["annotations"][SUSPENSION].as_str();
    (job["spec"]["suspend"] == true, mark)
}

#[test]
fn a_pod_is_claimed_by_edits_that_spare_unknown_fields() {
    let spec = json!({"schedulerName": "other", "novel": {"a": 1}});
    let patch = pod(json!({}), spec).decide().unwrap().patch;
    let only = json!([
        {"op": "add", "path": "/spec/schedulerName", "value": "sluice"},
        {"op": "add", "path": "/metadata/annotations", "value": {SUBMITTER: "user"}},
    ]);
    assert_eq!(json!(patch), only);
}

#[test]
fn forged_marks_and_owners_exempt_nothing() {
    let metadata = json!({
        "annotations": {PIN: "n1", "kubernetes.io/config.mirror": "x"},
        "ownerReferences": owned_by("apps/v1", "DaemonSet"),
    });
    let gates = json!([{"name": "theirs"}, {"name": GATE}]);
    let claimed = pod(metadata, json!({"schedulingGates": gates})).admitted();
    let spec = json!({"schedulerName": "sluice", "schedulingGates": [{"name": "theirs"}]});
    assert_eq!(claimed["spec"], spec);
    assert_eq!(claimed["metadata"]["annotations"].get(PIN), None);
}

#[test]
fn exemptions_depend_on_who_asks() {
    let daemon = || json!({"ownerReferences": owned_by("apps/v1", "DaemonSet")});
    let replica = json!({"ownerReferences": owned_by("apps/v1", "ReplicaSet")});
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "x"}});
    let daemons = "system:serviceaccount:kube-system:daemon-set-controller";
    for (user, group, metadata, is_exempt) in [
        (daemons, "", daemon(), true),
        ("system:kube-controller-manager", "", daemon(), true),
        ("system:kube-controller-manager", "", replica, false),
        ("system:node:n1", "system:nodes", mirror, true),
        ("system:node:n1", "system:nodes", json!({}), false),
        ("trusted", "", json!({}), true),
        ("user", "operators", json!({}), true),
        ("operators", "trusted", json!({}), false),
    ] {
        let case = pod(metadata, json!({"nodeName": "n1"})).by(user, group);
        assert_eq!(
            case.admitted()["spec"]["nodeName"] == "n1",
            is_exempt,
            "{user}"
        );
    }
}

#[test]
fn a_node_name_becomes_affinity_in_every_term() {
    let only = json!({"key": "metadata.name", "operator": "In", "values": ["n1"]});
    let terms = |affinity: Value| {
        let pod = pod(json!({}), json!({"nodeName": "n1", "affinity": affinity})).admitted();
        assert_eq!(pod["spec"].get("nodeName"), None);
        pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].clone()
    };
    assert_eq!(terms(Value::Null), json!([{"matchFields": [only]}]));
    assert_eq!(
        terms(json!({"podAffinity": {}})),
        json!([{"matchFields": [only]}])
    );

    let own = json!([{"matchExpressions": ["a"], "novel": 1}, {"matchFields": ["b"]}, {}]);
    assert_eq!(
        terms(json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": own}}})),
        json!([
            {"matchExpressions": ["a"], "novel": 1, "matchFields": [only]},
            {"matchFields": ["b", only]},
            {},
        ])
    );
}

#[test]
fn pods_that_need_the_default_scheduler_are_gated() {
    let mut unbound = pod(
        json!({"annotations": {PIN: "n1"}}),
        json!({"schedulerName": "sluice"}),
    );
    unbound.facts.claims_are_bound = false;
    let ephemeral = pod(json!({}), json!({"volumes": [{"ephemeral": {}}]}));
    let device = pod(json!({}), json!({"resourceClaims": [{"name": "gpu"}]}));
    for case in [unbound, ephemeral, device] {
        let gated = case.admitted();
        assert_eq!(gated["spec"]["schedulerName"], "default-scheduler");
        assert_eq!(gated["spec"]["schedulingGates"], json!([{"name": GATE}]));
        assert_eq!(
            gated["metadata"]["annotations"],
            json!({PIN: "", SUBMITTER: "user"})
        );
    }
}

#[test]
fn only_the_controller_lifts_the_gate_or_pins() {
    let lifted = || gated_pod().updated(json!({"spec": {"schedulingGates": [{"name": "theirs"}]}}));
    let pinned = |pin: Value| gated_pod().updated(json!({"metadata": {"annotations": {PIN: pin}}}));
    assert!(lifted().refused().contains("only Sluice may lift the gate"));
    assert!(
        lifted()
            .by("trusted", "")
            .refused()
            .contains("may lift the gate")
    );
    assert!(
        pinned(json!("n1"))
            .refused()
            .contains("or remove sluice.dev/pin")
    );
    assert!(
        pinned(Value::Null)
            .refused()
            .contains("or remove sluice.dev/pin")
    );
    assert!(lifted().by(CONTROLLER, "").decide().is_ok());
    let theirs_lifted = json!({"spec": {"schedulingGates": [{"name": GATE}]}});
    assert!(gated_pod().updated(theirs_lifted).decide().is_ok());
}

#[test]
fn a_new_job_waits_unless_its_user_suspended_it() {
    for forged in [Value::Null, json!({SUSPENSION: "released"})] {
        let plain = job(forged.clone(), json!({"suspend": false})).admitted();
        assert_eq!(switch(&plain), (true, Some("queue")));
        let suspended = job(forged, json!({"suspend": true})).admitted();
        assert_eq!(switch(&suspended), (true, Some("user")));
    }
}

#[test]
fn an_updated_jobs_mark_comes_from_the_old_one() {
    let (waiting, held) = ((true, Some("queue")), (true, Some("user")));
    let (released, unmarked) = ((false, Some("released")), (false, None));
    for (old, suspend, expected) in [
        (waiting, false, waiting),
        (waiting, true, waiting),
        (held, false, waiting),
        (held, true, held),
        ((true, None), false, waiting),
        (released, true, held),
        (released, false, released),
        (unmarked, true, held),
        (unmarked, false, unmarked),
    ] {
        for forged in [None, Some("released"), Some("user"), Some("free")] {
            let marks = old.1.map(|mark| json!({SUSPENSION: mark}));
            let case = job(json!(marks), json!({"suspend": old.0})).updated(json!({
                "metadata": {"annotations": {SUSPENSION: forged}},
                "spec": {"suspend": suspend},
            }));
            assert_eq!(switch(&case.admitted()), expected, "{old:?} {forged:?}");
        }
    }
}

#[test]
fn the_controller_releases_a_job() {
    let case = job(json!({SUSPENSION: "queue"}), json!({"suspend": true})).updated(json!({
        "metadata": {"annotations": {SUSPENSION: "released"}},
        "spec": {"suspend": false},
    }));
    assert_eq!(
        switch(&case.by(CONTROLLER, "").admitted()),
        (false, Some("released"))
    );
}

#[test]
fn a_job_in_a_group_is_neither_suspended_nor_marked() {
    let spec = json!({"template": {"metadata": {"labels": {GROUP: "g"}}}});
    let grouped = job(json!({GROUP_SIZE: "2", SUSPENSION: "queue"}), spec);
    assert_eq!(switch(&grouped.admitted()), (false, None));
}

#[test]
fn existing_work_cannot_change_group() {
    let grouped = || json!({GROUP: "g", GROUP_SIZE: "2"});
    let annotate = |keys| json!({"metadata": {"annotations": keys}});
    for case in [
        job(json!({}), json!({})).updated(annotate(grouped())),
        job(grouped(), json!({})).updated(annotate(Value::Null)),
        pod(json!({"labels": grouped()}), json!({})).updated(annotate(json!({GROUP: "h"}))),
    ] {
        let told = case.refused();
        assert!(
            told.starts_with("metadata.annotations: sluice.dev/group cannot be"),
            "{told}"
        );
    }
}

#[test]
fn bad_keys_are_all_told_with_their_paths() {
    let bad = || json!({"labels": {DURATION: "soon"}});
    let template = json!({"metadata": bad(), "spec": {"template": {"metadata": bad()}}});
    let object = json!({"metadata": bad(), "spec": {"jobTemplate": template}});
    let told = Case::new(Kind::CronJob, object).refused();
    let paths: Vec<_> = told
        .lines()
        .filter_map(|l| l.split_once(": sluice.dev/duration is"))
        .map(|(path, _)| path)
        .collect();
    let template = "spec.jobTemplate.spec.template.metadata.labels";
    assert_eq!(
        paths,
        [
            "metadata.labels",
            "spec.jobTemplate.metadata.labels",
            template
        ]
    );
}

#[test]
fn an_update_answers_only_for_the_keys_that_it_changes() {
    let update = |keys| {
        let object = json!({"metadata": {"labels": {DURATION: "soon"}}, "spec": {}});
        Case::new(Kind::Replicated, object).updated(json!({"metadata": {"labels": keys}}))
    };
    let unrelated = update(json!({"sluice.dev/hold": "true"})).decide();
    assert_eq!(unrelated.unwrap().patch, Patch::default());
    assert!(
        update(json!({DURATION: "later"}))
            .refused()
            .contains("\"later\"")
    );
}

#[test]
fn contradictions_are_refused_unless_an_owner_may_settle_them() {
    let half = |keys, owners| {
        pod(
            json!({"labels": keys, "ownerReferences": owners}),
            json!({}),
        )
    };
    let (size, name) = (|| json!({GROUP_SIZE: "2"}), || json!({GROUP: "g"}));
    let operator = || owned_by("example.com/v1", "Trainer");
    assert!(
        half(size(), json!([]))
            .refused()
            .contains("sluice.dev/group is missing")
    );
    assert!(
        half(size(), operator())
            .refused()
            .contains("sluice.dev/group is missing")
    );
    assert!(
        half(name(), json!([]))
            .refused()
            .contains("group-size is missing")
    );
    assert!(half(name(), operator()).decide().is_ok());
    assert!(half(size(), owned_by("batch/v1", "Job")).decide().is_ok());

    let gang = |parallelism| {
        job(
            json!({MIN_AVAILABLE: "3"}),
            json!({"parallelism": parallelism}),
        )
    };
    assert!(
        gang(2)
            .refused()
            .contains("is \"3\", but spec.parallelism is only 2")
    );
    assert!(gang(3).decide().is_ok());
    assert!(
        gang(3)
            .updated(json!({"spec": {"parallelism": 1}}))
            .decide()
            .is_ok()
    );
}

#[test]
fn a_request_larger_than_any_node_is_admitted_with_a_warning() {
    let warnings = |cpu| {
        let containers = json!([{"name": "main", "resources": {"limits": {"cpu": cpu}}}]);
        let mut case = job(
            json!({}),
            json!({"template": {"spec": {"containers": containers}}}),
        );
        case.facts.largest_node = Some(Resources::from_iter([("cpu", 8000), ("pods", 110)]));
        case.decide().unwrap().warnings
    };
    let told = "each pod requests 64 cpu, but no node has more than 8: it will wait until one does";
    assert_eq!(warnings("64"), [told]);
    assert_eq!(warnings("8"), [""; 0]);
}

#[test]
fn a_cron_jobs_group_belongs_in_its_template() {
    let grouped = json!({"labels": {GROUP: "g", GROUP_SIZE: "2"}});
    let above = Case::new(Kind::CronJob, json!({"metadata": grouped}));
    assert!(above.refused().contains("move it to spec.jobTemplate"));
    let within = json!({"metadata": {}, "spec": {"jobTemplate": {"metadata": grouped}}});
    assert!(Case::new(Kind::CronJob, within).decide().is_ok());
}

#[test]
fn the_submitter_is_whoever_asked_whatever_the_object_says() {
    let marks = |name: Value| json!({"metadata": {"annotations": {SUBMITTER: name}}});
    let submitter = |case: Case| case.admitted()["metadata"]["annotations"][SUBMITTER].clone();
    let written = || job(json!({SUBMITTER: "first"}), json!({}));
    assert_eq!(submitter(written()), "user");
    for change in [json!("second"), Value::Null] {
        assert_eq!(submitter(written().updated(marks(change))), "first");
    }
    let owned = json!({
        "annotations": {SUBMITTER: "from-the-template"},
        "ownerReferences": owned_by("batch/v1", "Job"),
    });
    let jobs = "system:serviceaccount:kube-system:job-controller";
    assert!(submitter(pod(owned.clone(), json!({})).by(jobs, "")).is_null());
    assert_eq!(submitter(pod(owned, json!({}))), "user");
}
