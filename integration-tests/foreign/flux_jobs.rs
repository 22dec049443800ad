//! fluxqueue's examples, and the FluxJobs that mirror them.

use super::*;

pub(super) const API_VERSION: &str = "jobs.converged-computing.org/v1alpha1";
const CRD: &str = "fluxjobs.jobs.converged-computing.org";

async fn until(t: &Scope, name: &str, status: &str, assigned: usize) -> Value {
    t.eventually(&format!("{name} to be {status}"), async || {
        let job = get(t, API_VERSION, "fluxjobs", name).await?;
        let nodes = job["spec"]["resources"]["nodes"].as_array().map(Vec::len);
        (job["status"]["submitStatus"] == status && nodes.unwrap_or(0) == assigned).then_some(job)
    })
    .await
}

#[tokio::test]
async fn fluxqueues_examples_run_unchanged_and_are_mirrored() {
    let Some(job) = upstream("examples/fluxqueue-job.yaml") else {
        return;
    };
    let t = with_room("2").await;
    t.apply(&job).ok();
    t.apply(&upstream("examples/fluxqueue-pod.yaml").unwrap())
        .ok();
    t.until_pods("pod", 1, "Running").await;
    t.until_state("job", State::Running).await;
    for (name, number, pods) in [("pod", 0, 1), ("job", 1, 2)] {
        let mirror = until(&t, &format!("{name}-{name}"), "statusSubmit", pods).await;
        let spec = &mirror["spec"];
        assert_eq!(
            json!([spec["name"], spec["type"], spec["nodes"]]),
            json!([name, number, pods])
        );
        assert_eq!(spec["resources"]["nodes"][0], t.node_name("a"));
    }
    t.delete_job("job").await;
    let is_gone = async || get(&t, API_VERSION, "fluxjobs", "job-job").await.is_none();
    t.eventually("the mirror to go with its Job", is_gone).await;
}

#[tokio::test]
async fn a_mirror_follows_its_job_and_has_a_jobspec_that_matches() {
    let t = with_room("2").await;
    let job = t.job("j", 1).cpu("1500m").key("duration", "90m");
    let job = job.key("reservation", "false").key("hold", "true");
    job.spec(json!({"backoffLimit": 0}))
        .seconds(0.5)
        .exit_code(1)
        .create()
        .await;
    until(&t, "j-job", "statusNew", 0).await;
    let release = json!({"metadata": {"annotations": {"sluice.dev/hold": null}}});
    t.patch_job("j", release).await;
    let spec = until(&t, "j-job", "statusError", 1).await["spec"].take();
    assert_eq!(
        json!([spec["duration"], spec["reservation"]]),
        json!([5400, false])
    );

    let kinds = ["cluster", "node", "core", "core"].into_iter().enumerate();
    let vertex = |(id, kind): (usize, _)| json!({"id": id.to_string(), "metadata": {"type": kind, "id": id}});
    let edges =
        [["0", "1"], ["1", "2"], ["1", "3"]].map(|[a, b]| json!({"source": a, "target": b}));
    let graph = json!({"graph": {"nodes": kinds.map(vertex).collect::<Vec<_>>(), "edges": edges}});
    let folder = tempfile::tempdir().unwrap();
    let paths = ["graph.json", "job.yaml"].map(|name| folder.path().join(name));
    fs::write(&paths[0], graph.to_string()).unwrap();
    fs::write(&paths[1], spec["jobspec"].as_str().unwrap()).unwrap();
    let [graph, job] = paths.each_ref().map(|path| path.to_str().unwrap());
    let told = t
        .sluice(&["match", "--graph", graph, "--jobspec", job, job])
        .ok();
    assert!(told.contains(r#""status":"reserved","at":5400"#), "{told}");
}

#[tokio::test]
async fn one_written_by_hand_is_told_why_it_does_nothing() {
    let t = Scope::shared().await;
    let job = json!({
        "apiVersion": API_VERSION, "kind": "FluxJob", "metadata": {"name": "mine"},
        "spec": {"name": "mine", "nodes": 1},
    });
    t.apply(&job.to_string()).ok();
    until(&t, "mine", "statusError", 0).await;
    t.until_event("mine", "written by hand").await;
}

#[tokio::test]
async fn upstreams_crd_serves_and_a_new_controller_rewrites_only_what_is_wrong() {
    let Some(crd) = upstream("crds/jobs.converged-computing.org_fluxjobs.yaml") else {
        return;
    };
    let t = Scope::private().await;
    t.node("a").create().await;
    t.kubectl(&["delete", "crd", CRD]).ok();
    t.job("right", 2).create().await;
    t.pod("wrong").create().await;
    let pods = t.until_pods("right-", 2, "Running").await;
    install(&t, &crd, CRD).await;
    let right = until(&t, "right-job", "statusSubmit", 2).await;
    until(&t, "wrong-pod", "statusSubmit", 1).await;
    t.finish(pods[0].metadata.name.as_ref().unwrap(), 0).await;
    t.until_slots(2).await;
    t.stack.freeze("controller");
    t.finish("wrong", 1).await;
    t.stack.kill("controller").await;
    until(&t, "wrong-pod", "statusError", 1).await;
    let now = async || get(&t, API_VERSION, "fluxjobs", "right-job").await;
    let is_unchanged = async || now().await.as_ref() == Some(&right);
    t.throughout(1.5, "it is not rewritten", is_unchanged).await;
}
