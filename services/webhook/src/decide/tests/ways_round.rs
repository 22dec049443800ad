use super::*;

fn tolerations(count: usize) -> Value {
    let each = (0..count).map(|n| json!({"key": format!("k{n}")}));
    json!({"tolerations": each.collect::<Value>()})
}

#[test]
fn too_much_is_refused_at_its_path_in_every_kind() {
    let template = || json!({"template": {"spec": tolerations(129)}});
    for (kind, spec) in [
        (Kind::Pod, tolerations(129)),
        (JOB, template()),
        (Kind::Replicated, template()),
        (Kind::DaemonSet, template()),
        (Kind::CronJob, json!({"jobTemplate": {"spec": template()}})),
    ] {
        let told = Case::new(kind, json!({"metadata": {}, "spec": spec})).refused();
        let path = match kind {
            Kind::Pod => "spec",
            Kind::CronJob => "spec.jobTemplate.spec.template.spec",
            _ => "spec.template.spec",
        };
        let expected = format!("{path}.tolerations: has 129 tolerations, but the limit is 128;");
        assert!(told.starts_with(&expected), "{told}");
    }
    let labels: Value = (0..257).map(|n| (format!("k{n}"), "v")).collect();
    let labelled = Case::new(JOB, json!({"metadata": {"labels": labels}}));
    assert!(labelled.refused().starts_with("metadata.labels: has 257"));
}

#[test]
fn an_update_may_keep_an_excess_but_not_add_to_it() {
    let is_admitted = |from, to| {
        let case = pod(json!({}), tolerations(from)).updated(json!({"spec": tolerations(to)}));
        case.decide().is_ok()
    };
    assert!(is_admitted(1, 128) && is_admitted(200, 200));
    assert!(!is_admitted(1, 129) && !is_admitted(200, 201));
}

#[test]
fn a_daemon_set_is_queued_once_a_tenant_writes_its_template() {
    let spec = json!({"template": {"spec": {"schedulerName": "other"}}});
    let new = || Case::new(Kind::DaemonSet, json!({"metadata": {}, "spec": spec}));
    let scheduler =
        |case: Case| case.admitted()["spec"]["template"]["spec"]["schedulerName"].take();
    assert_eq!(scheduler(new()), "sluice");
    assert_eq!(scheduler(new().by("trusted", "")), "other");
    let edited = json!({"spec": {"template": {"spec": {"nodeName": "n1"}}}});
    assert_eq!(scheduler(new().updated(edited)), "sluice");
    let labelled = json!({"metadata": {"labels": {"team": "a"}}});
    assert_eq!(scheduler(new().updated(labelled)), "other");
}

#[test]
fn a_queued_daemon_cannot_name_its_node() {
    let metadata = json!({"ownerReferences": owned_by("apps/v1", "DaemonSet")});
    let daemon = pod(
        metadata,
        json!({"schedulerName": "sluice", "nodeName": "n1"}),
    );
    let daemon = daemon.by(
        "system:serviceaccount:kube-system:daemon-set-controller",
        "",
    );
    assert_eq!(daemon.admitted()["spec"].get("nodeName"), None);
}

#[test]
fn a_pod_that_may_have_been_placed_keeps_what_it_is_charged_as() {
    let keys = |value| json!({"annotations": {"godel.bytedance.com/pod-resource-type": value}});
    let changed =
        |from| pod(keys(from), json!({})).updated(json!({"metadata": keys("best-effort")}));
    assert!(
        changed("guaranteed")
            .refused()
            .contains("a queued pod keeps")
    );
    assert!(changed("mistyped").decide().is_ok());
}
