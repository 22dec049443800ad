//! The PodGroups of Volcano, scheduler-plugins and Gödel.

use super::*;

struct Dialect {
    group: &'static str,
    version: &'static str,
    link: &'static str,
}

const VOLCANO: Dialect = Dialect {
    group: "scheduling.volcano.sh",
    version: "v1beta1",
    link: "scheduling.k8s.io/group-name",
};
const PLUGINS: Dialect = Dialect {
    group: "scheduling.x-k8s.io",
    version: "v1alpha1",
    link: "scheduling.x-k8s.io/pod-group",
};
const OLD_PLUGINS: Dialect = Dialect {
    group: "scheduling.sigs.k8s.io",
    version: "v1alpha1",
    link: "pod-group.scheduling.sigs.k8s.io",
};
const GODEL: Dialect = Dialect {
    group: "scheduling.godel.kubewharf.io",
    version: "v1alpha1",
    link: "godel.bytedance.com/pod-group-name",
};

impl Dialect {
    fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version)
    }

    fn crd(&self) -> String {
        format!("podgroups.{}", self.group)
    }

    async fn install(&self, t: &Scope) -> Option<()> {
        // The older CRD is the newer one under another name.
        let source = self.group.replace(OLD_PLUGINS.group, PLUGINS.group);
        let crd = upstream(&format!("crds/{source}_podgroups.yaml"))?;
        install(t, &crd.replace(&source, self.group), &self.crd()).await;
        Some(())
    }

    async fn with_room(&self, cpus: &str) -> Option<Scope> {
        let t = with_room(cpus).await;
        self.install(&t).await.map(|()| t)
    }

    fn declare(&self, t: &Scope, name: &str, spec: Value) {
        let group = json!({
            "apiVersion": self.api_version(), "kind": "PodGroup",
            "metadata": {"name": name}, "spec": spec,
        });
        t.apply(&group.to_string()).ok();
    }

    fn pod<'a>(&self, t: &'a Scope, group: &str, suffix: &str) -> Draft<'a, Pod> {
        let pod = t.pod(&format!("{group}-{suffix}"));
        match self.group == VOLCANO.group {
            true => pod.annotation(self.link, group),
            false => pod.label(self.link, group),
        }
    }

    async fn status(&self, t: &Scope, name: &str) -> Value {
        let group = get(t, &self.api_version(), "podgroups", name).await;
        group.unwrap()["status"].take()
    }

    /// Waits until the status has all of these fields.
    async fn until(&self, t: &Scope, name: &str, fields: Value) -> Value {
        t.eventually(&format!("{name} to have {fields}"), async || {
            let status = self.status(t, name).await;
            let mut fields = fields.as_object()?.iter();
            fields.all(|(k, v)| status[k] == *v).then_some(status)
        })
        .await
    }

    /// One pod comes before the group, and one after.
    async fn runs_a_gang(&self, t: &Scope, [short, running, done]: [&str; 3]) {
        self.declare(t, "g", json!({"minMember": 2}));
        t.until_reason("g", ReasonCode::MembersMissing).await;
        self.until(t, "g", json!({"phase": short})).await;
        assert!(is_unbound(t, "g-").await);
        self.pod(t, "g", "1").create().await;
        self.until(t, "g", json!({"phase": running, "running": 2}))
            .await;
        finish_all(t, "g-", 2).await;
        self.until(t, "g", json!({"phase": done, "succeeded": 2}))
            .await;
        t.until_state("g", State::Succeeded).await;
        assert_eq!(t.rows().await.len(), 1);
    }

    async fn waits_for_its_group(&self, t: &Scope) {
        self.pod(t, "g", "0").create().await;
        let row = t.until_reason("g", ReasonCode::ObjectMissing).await;
        assert!(row.reason.unwrap().contains("its PodGroup g"));
    }
}

#[tokio::test]
async fn each_dialect_gangs_pods_that_come_before_or_after_and_tells_its_phases() {
    for (dialect, phases) in [
        (VOLCANO, ["Inqueue", "Running", "Completed"]),
        (PLUGINS, ["Pending", "Running", "Finished"]),
        (GODEL, ["Pending", "Scheduled", "Scheduled"]),
    ] {
        let Some(t) = dialect.with_room("2").await else {
            return;
        };
        dialect.waits_for_its_group(&t).await;
        dialect.runs_a_gang(&t, phases).await;
    }
}

#[tokio::test]
async fn a_crd_is_noticed_when_it_is_installed_late_and_when_it_is_removed() {
    let t = with_room("2").await;
    OLD_PLUGINS.waits_for_its_group(&t).await;
    let Some(()) = OLD_PLUGINS.install(&t).await else {
        return;
    };
    let phases = ["Pending", "Running", "Finished"];
    OLD_PLUGINS.runs_a_gang(&t, phases).await;
    OLD_PLUGINS.declare(&t, "idle", json!({"minMember": 1}));
    t.until_reason("idle", ReasonCode::MembersMissing).await;
    t.kubectl(&["delete", "crd", &OLD_PLUGINS.crd()]).ok();
    t.until_state("idle", State::Cancelled).await;
}

#[tokio::test]
async fn applications_whose_drivers_make_their_executors_run_in_turn() {
    let t = alone_with_room("2").await;
    let Some(()) = VOLCANO.install(&t).await else {
        return;
    };
    let spec = json!({"minMember": 1, "minResources": {"requests.cpu": 2, "count/pods": 2}});
    VOLCANO.declare(&t, "a", spec.clone());
    VOLCANO.until(&t, "a", json!({"phase": "Inqueue"})).await;
    VOLCANO.declare(&t, "b", spec);
    VOLCANO.until(&t, "b", json!({"phase": "Pending"})).await;
    for name in ["b", "a"] {
        VOLCANO.pod(&t, name, "driver").create().await;
    }
    t.until_bound("a-driver").await;
    t.throughout(1.5, "b waits", async || is_unbound(&t, "b-").await)
        .await;
    for name in ["a", "b"] {
        t.until_bound(&format!("{name}-driver")).await;
        VOLCANO.pod(&t, name, "executor").create().await;
        finish_all(&t, &format!("{name}-"), 2).await;
        VOLCANO.until(&t, name, json!({"phase": "Completed"})).await;
    }
}

#[tokio::test]
async fn a_linked_job_queues_as_pods_which_outlive_their_group() {
    let Some(t) = VOLCANO.with_room("2").await else {
        return;
    };
    let queue = t.queue("q", json!({})).await;
    let mut spec = t.priority_class("high", 7, json!({}));
    (spec["minMember"], spec["queue"]) = (2.into(), queue.clone().into());
    VOLCANO.declare(&t, "g", spec);
    let link = json!({"metadata": {"annotations": {VOLCANO.link: "g"}}});
    let job = t.job("j", 2).template(link).create().await;
    assert_eq!(job.spec.unwrap().suspend, Some(false));
    let row = t.until_state("g", State::Running).await;
    assert_eq!((&row.queue, row.priority), (&queue, 7));
    t.kubectl(&["delete", &VOLCANO.crd(), "g"]).ok();
    let runs = async || t.row("g").await.as_ref() == Some(&row);
    t.throughout(1.5, "it runs as before", runs).await;
    finish_all(&t, "j-", 2).await;
    t.until_state("g", State::Succeeded).await;
    assert_eq!(t.rows().await.len(), 1);
}

#[tokio::test]
async fn volcanos_hard_constraints_are_honoured_or_named() {
    let Some(t) = VOLCANO.with_room("2").await else {
        return;
    };
    let near = json!({"minMember": 1, "networkTopology": {"highestTierAllowed": 1}});
    VOLCANO.declare(&t, "near", near);
    t.until_event("near", "networkTopology").await;
    VOLCANO.until(&t, "near", json!({"phase": "Pending"})).await;

    let tasks = json!({"minMember": 2, "minTaskMember": {"ps": 1, "worker": 1}});
    VOLCANO.declare(&t, "g", tasks);
    let of = |task, name| {
        VOLCANO
            .pod(&t, "g", name)
            .label("volcano.sh/task-spec", task)
    };
    of("worker", "w0").create().await;
    of("worker", "w1").create().await;
    t.throughout(1.5, "workers wait", async || is_unbound(&t, "g-").await)
        .await;
    of("ps", "ps").create().await;
    t.until_bound("g-ps").await;
    t.until_pods("g-w", 1, "Running").await;
}

#[tokio::test]
async fn godels_affinity_places_a_gang_and_its_timeout_is_final() {
    let Some(t) = GODEL.with_room("4").await else {
        return;
    };
    for (name, rack, disk) in [
        ("b", "1", "ssd"),
        ("c", "2", "ssd"),
        ("d", "2", "ssd"),
        ("e", "1", "hdd"),
    ] {
        let node = t.node(name).cpu("1").label("rack", rack);
        node.label("disk", disk).create().await;
    }
    let ssd = json!({"matchExpressions": [{"key": "disk", "operator": "In", "values": ["ssd"]}]});
    let together = json!({
        "required": [{"topologyKey": "rack"}], "nodeSelector": {"nodeSelectorTerms": [ssd]},
    });
    let spec = json!({"minMember": 2, "affinity": {"podGroupAffinity": together}});
    GODEL.declare(&t, "g", spec);
    for name in ["0", "1"] {
        GODEL.pod(&t, "g", name).create().await;
    }
    let mut nodes = [t.until_bound("g-0").await, t.until_bound("g-1").await];
    nodes.sort();
    assert_eq!(nodes, ["c", "d"].map(|name| t.node_name(name)));

    let spec = json!({"minMember": 2, "scheduleTimeoutSeconds": 1});
    GODEL.declare(&t, "late", spec);
    GODEL.pod(&t, "late", "0").create().await;
    GODEL.until(&t, "late", json!({"phase": "Timeout"})).await;
    GODEL.pod(&t, "late", "1").create().await;
    t.until_reason("late", ReasonCode::StartTimeout).await;
    t.throughout(1.0, "it is refused", async || is_unbound(&t, "late-").await)
        .await;
}

#[tokio::test]
async fn godels_example_runs_unchanged_by_its_scheduler_name_alone() {
    let t = Scope::unmanaged(Stack::shared()).await;
    let Some(()) = GODEL.install(&t).await else {
        return;
    };
    t.node("a").create().await;
    for file in ["pod-1", "pod-2", "podgroup"] {
        let path = format!("examples/godel-gang-scheduling/{file}.yaml");
        t.apply(&upstream(&path).unwrap()).ok();
    }
    let scheduled = json!({"phase": "Scheduled", "running": 2});
    GODEL.until(&t, "test-podgroup", scheduled).await;
}

#[tokio::test]
async fn without_aliases_others_groups_are_left_alone_and_a_spent_floor_stays_spent() {
    let config = "[controller]\nscheduler_aliases = []\nflux_jobs = false\n";
    let t = Scope::on(Launch::private().await.config(config).start()).await;
    let Some(()) = VOLCANO.install(&t).await else {
        return;
    };
    t.node("a").cpu("2").create().await;
    let theirs = Scope::unmanaged(t.stack.clone()).await;
    let spec = json!({"minMember": 1, "minResources": {"cpu": 2}});
    VOLCANO.declare(&theirs, "g", spec.clone());
    VOLCANO.declare(&t, "g", spec);
    VOLCANO.pod(&t, "g", "0").create().await;
    finish_all(&t, "g-", 1).await;
    let done = VOLCANO.until(&t, "g", json!({"phase": "Completed"})).await;
    t.delete_pod("g-0").await;

    // Nor does a kind that it may not read hold up the next controller.
    let role = t.kubectl(&["get", "clusterrole", "sluice-controller", "-o", "json"]);
    t.apply(&role.ok().replace("jobset.x-k8s.io", "example.com"))
        .ok();
    t.stack.kill("controller").await;
    t.pod("next").cpu("2").create().await;
    t.until_bound("next").await;
    let mirror = async || get(&t, flux_jobs::API_VERSION, "fluxjobs", "next-pod").await;
    t.throughout(2.5, "no FluxJob is made", async || mirror().await.is_none())
        .await;
    assert_eq!(t.rows().await.len(), 2);
    assert_eq!(VOLCANO.status(&t, "g").await, done);
    assert_eq!(VOLCANO.status(&theirs, "g").await, Value::Null);
    assert_eq!(theirs.rows().await, []);
}

#[tokio::test]
async fn two_training_jobs_on_room_for_four_pods_run_in_turn_in_each_flavour() {
    let stack = Launch::private().await.start();
    for (dialect, flavour) in [(VOLCANO, "volcano"), (PLUGINS, "scheduler-plugins")] {
        let t = Scope::on(stack.clone()).await;
        let Some(()) = dialect.install(&t).await else {
            return;
        };
        let config = stack.dir().with_file_name("config.toml");
        fs::write(config, format!("[training]\ngang = {flavour:?}\n")).unwrap();
        stack.kill("training").await;
        t.node("a").cpu("4").create().await;
        let pod = t.pod("any").container(json!({"name": "pytorch"})).build();
        let role = |replicas: u32| json!({"replicas": replicas, "template": {"spec": pod.spec}});
        for (name, state) in [("first", State::Running), ("second", State::Dispatched)] {
            let job = json!({
                "apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": name},
                "spec": {"pytorchReplicaSpecs": {"Master": role(1), "Worker": role(2)}},
            });
            t.apply(&job.to_string()).ok();
            t.until_state(name, state).await;
        }
        t.until_reason("second", ReasonCode::Resources).await;
        assert!(is_unbound(&t, "second-").await);
        for name in ["first", "second"] {
            let running = json!({"phase": "Running", "running": 3});
            dialect.until(&t, name, running).await;
            finish_all(&t, &format!("{name}-worker"), 2).await;
            finish_all(&t, &format!("{name}-master"), 1).await;
            t.until_state(name, State::Succeeded).await;
        }
    }
}
