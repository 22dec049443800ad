//! A rescheduler's Movements.

use super::*;

#[tokio::test]
async fn a_movement_steers_replacements_and_says_where_they_went() {
    let t = Scope::shared().await;
    let Some(()) = install_crd(&t, SCHEDULING, "movements").await else {
        return;
    };
    t.node("a").create().await;
    let labels = json!({"app": "web"});
    let mut spec = t.pod("").build().spec.unwrap();
    spec.restart_policy = None;
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let set = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web"},
        "spec": {"replicas": 3, "selector": {"matchLabels": labels}, "template": template},
    });
    t.apply(&set.to_string()).ok();
    let old = t.until_pods("web", 3, "Running").await;
    // No policy would choose the one, and the other has no room.
    let taint = json!({"taints": [{"key": "spare", "effect": "PreferNoSchedule"}]});
    let shunned = t.node("b").spec(taint).create().await;
    let tiny = t.node("c").cpu("100m").create().await;

    let task = |pod: &Pod| json!({"name": pod.name_any(), "namespace": t.namespace, "uid": pod.uid(), "node": node_of(pod)});
    let spec = json!({"deletedTasks": Vec::from_iter(old.iter().map(task))});
    create(
        &t,
        SCHEDULING,
        "Movement",
        &t.namespace,
        json!({"spec": spec}),
    );
    let uid = &old[0].owner_references()[0].uid;
    let owner = json!({"type": "ReplicaSet", "name": "web", "namespace": t.namespace, "uid": uid});
    let nodes = [&shunned, &tiny].map(|node| json!({"node": node, "desiredPodCount": 1}));
    let owners = json!({"owners": [{"owner": owner, "recommendedNodes": nodes}]});
    set_status(&t, "movements", &t.namespace, owners);
    let status = || get(&t, "movements", &t.namespace).unwrap()["status"].take();
    let is_notified = async || status()["notifiedSchedulers"] == json!(["sluice"]);
    t.eventually("Sluice to take notice", is_notified).await;

    let replace = async |pod: &Pod, list: &str| {
        t.delete_pod(&pod.name_any()).await;
        let listed = async || status()["owners"][0].pointer(list).cloned();
        let listed = t.eventually(list, listed).await;
        let new = t
            .pods()
            .get(listed["name"].as_str().unwrap())
            .await
            .unwrap();
        assert_eq!(listed, task(&new));
        assert_eq!(new.annotations()[&key("movement-name")], t.namespace);
        node_of(&new).unwrap().to_owned()
    };
    assert_eq!(
        replace(&old[0], "/recommendedNodes/0/actualPods/0").await,
        shunned
    );
    assert_eq!(
        replace(&old[1], "/mismatchedTasks/0").await,
        t.node_name("a")
    );
}
