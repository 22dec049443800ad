//! Jobs that come by gRPC, from submission to their end.

mod cancelling;
mod depth;
mod refusals;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use sluice_proto::v1;

use crate::harness::{ReasonCode, Scope, State, node_of};

fn env(pod: &Pod, name: &str) -> Option<String> {
    let mut env = pod.spec.as_ref()?.containers[0].env.iter().flatten();
    env.find(|it| it.name == name)?.value.clone()
}

async fn exit_code(t: &Scope, id: i64) -> Option<i32> {
    let request = v1::GetJobRequest {
        job: Some(v1::get_job_request::Job::Id(id)),
        ..Default::default()
    };
    t.queue_api()
        .get_job(request)
        .await
        .unwrap()
        .into_inner()
        .exit_code
}

async fn states(t: &Scope, name: &str) -> String {
    let steps = t.transitions(&t.row(name).await.unwrap()).await;
    steps
        .into_iter()
        .map(|step| step.to_state)
        .collect::<Vec<_>>()
        .join(" ")
}

pub(crate) async fn until_no_pods(t: &Scope, prefix: &str) {
    let are_gone = async || t.pods_named(prefix).await.is_empty();
    t.eventually(&format!("the pods {prefix}* to go"), are_gone)
        .await;
}

pub(crate) async fn until_no_finalizers(t: &Scope) {
    t.eventually("our finalizers to go", async || {
        let jobs = t.jobs().list(&Default::default()).await.unwrap();
        t.pods_named("")
            .await
            .iter()
            .all(|pod| pod.finalizers().is_empty())
            && jobs.iter().all(|job| job.finalizers().is_empty())
    })
    .await;
}

#[tokio::test]
async fn pods_jobs_gangs_and_arrays_wait_in_postgres_alone_and_then_run() {
    let t = Scope::shared().await;
    let worker = || t.pod("any").seconds(0.2).manifest();
    let submissions = vec![
        t.submission(t.pod("solo").seconds(0.2).manifest()),
        t.submission(
            t.job("waves", 2)
                .spec(json!({"completions": 4}))
                .seconds(0.2)
                .manifest(),
        ),
        t.gang(
            "mpi",
            &[
                ("lead", 1, t.pod("any").cpu("2").seconds(0.2).manifest()),
                ("crew", 2, worker()),
            ],
        ),
        v1::Submission {
            name: "sweep".into(),
            array_size: 3,
            ..t.submission(worker())
        },
    ];
    let request = v1::BatchSubmitJobsRequest {
        submissions,
        ..Default::default()
    };
    let results = t
        .queue_api()
        .batch_submit_jobs(request)
        .await
        .unwrap()
        .into_inner()
        .results;
    let names = ["solo", "waves", "mpi", "sweep-0", "sweep-1", "sweep-2"];
    let ids = results.iter().flat_map(|result| &result.job_ids);
    for (name, id) in names.into_iter().zip(ids) {
        assert_eq!(
            t.until_reason(name, ReasonCode::Unsatisfiable).await.id,
            *id
        );
    }
    assert_eq!(t.kubectl(&["get", "pods,jobs", "-o", "name"]).ok(), "");

    t.node("a").create().await;
    for name in names {
        let row = t.until_state(name, State::Succeeded).await;
        assert_eq!(
            states(&t, name).await.replace(" running", ""),
            "new pending dispatched assumed succeeded"
        );
        assert_eq!(exit_code(&t, row.id).await, Some(0));
        let slots = t.assignments(&row).await;
        assert!(
            slots
                .iter()
                .all(|slot| slot.pod.as_ref().unwrap().starts_with(name)),
            "{slots:?}"
        );
    }
    assert_eq!(
        (t.rows().await.len(), t.pods_named("").await.len()),
        (6, 11)
    );
    let crew = t.pods().get("mpi-crew-1").await.unwrap();
    assert_eq!(
        [
            env(&crew, "SLUICE_ROLE").unwrap(),
            env(&crew, "SLUICE_ROLE_INDEX").unwrap()
        ],
        ["crew", "1"]
    );
    assert_eq!(
        env(
            &t.pods().get("sweep-2").await.unwrap(),
            "SLUICE_ARRAY_INDEX"
        )
        .unwrap(),
        "2"
    );
    t.until_all_closed().await;
    until_no_finalizers(&t).await;

    // The first one's pod is still there, for its logs.
    t.submit(t.pod("solo").seconds(0.1).manifest()).await;
    t.until_pods("solo", 2, "Succeeded").await;
}

#[tokio::test]
async fn an_unmanaged_namespace_needs_no_webhook() {
    let t = Scope::unmanaged(crate::harness::Stack::shared()).await;
    t.node("a").create().await;
    t.submit(t.pod("solo").seconds(0.1).manifest()).await;
    t.submit(t.job("pair", 2).seconds(0.1).manifest()).await;
    t.until_state("solo", State::Succeeded).await;
    t.until_state("pair", State::Succeeded).await;
    assert_eq!(t.rows().await.len(), 2);
}

#[tokio::test]
async fn a_failure_has_its_exit_code_and_stops_the_rest_of_a_gang() {
    let t = Scope::shared().await;
    t.node("a").cpu("8").create().await;
    let failing = |code| t.pod("pod").seconds(0.2).exit_code(code).manifest();
    t.submit(failing(3)).await;
    t.submit(
        t.job("job", 1)
            .spec(json!({"backoffLimit": 0}))
            .seconds(0.2)
            .exit_code(4)
            .manifest(),
    )
    .await;
    let gang = t.gang(
        "gang",
        &[("bad", 1, failing(5)), ("good", 2, t.pod("any").manifest())],
    );
    t.try_submit(gang).await.unwrap();
    t.submit(t.pod("slow").key("duration", "1s").manifest())
        .await;
    for (name, code) in [("pod", 3), ("job", 4), ("gang", 5)] {
        let row = t.until_state(name, State::Failed).await;
        assert_eq!(exit_code(&t, row.id).await, Some(code), "{name}");
    }
    t.until_reason("slow", ReasonCode::TimeLimit).await;
    t.until_all_closed().await;
    t.until_pods("gang-good", 0, "Running").await;
    assert_eq!(t.pods_named("gang-bad").await.len(), 1);
}

#[tokio::test]
async fn a_preempted_or_drained_gang_keeps_its_place_and_gets_new_pods() {
    let t = Scope::shared().await;
    let first = t.node("a").cpu("2").create().await;
    let gang = t.gang("low", &[("w", 2, t.pod("any").manifest())]);
    t.try_submit(gang).await.unwrap();
    let before = t.until_pods("low", 2, "Running").await;
    t.submit(t.job("younger", 2).manifest()).await;
    let urgent = t.priority_class("urgent", 1000, json!({}));
    t.submit(t.pod("urgent").pod_spec(urgent).cpu("2").manifest())
        .await;
    t.until_pods("urgent", 1, "Running").await;
    until_no_pods(&t, "low").await;
    t.until_state("low", State::Dispatched).await;
    t.finish("urgent", 0).await;
    let after = t.until_pods("low", 2, "Running").await;
    assert_ne!(before[0].uid(), after[0].uid());
    assert_eq!(t.until_state("low", State::Running).await.attempt, 2);
    t.cancel("younger").await.unwrap();

    let second = t.node("b").cpu("2").create().await;
    t.patch_node(&first, json!({"spec": {"unschedulable": true}}))
        .await;
    t.eventually("the cordon to be seen", async || {
        let sql = "select cordoned from dashboard.nodes where name = $1";
        sqlx::query_scalar::<_, bool>(sql)
            .bind(&first)
            .fetch_one(&t.database)
            .await
            .unwrap_or(false)
    })
    .await;
    t.delete_pod(&after[0].name_any()).await;
    t.eventually("the gang to move", async || {
        let pods = t.pods_named("low").await;
        pods.len() == 2 && pods.iter().all(|pod| node_of(pod) == Some(&second))
    })
    .await;
    t.until_state("low", State::Running).await;
    assert_eq!(t.rows().await.len(), 3);
}

#[tokio::test]
async fn holds_requeues_and_dependencies_apply() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.submit(
        t.pod("second")
            .key("after", "first")
            .seconds(0.1)
            .manifest(),
    )
    .await;
    t.submit(t.job("first", 1).spec(json!({"suspend": true})).manifest())
        .await;
    t.until_reason("first", ReasonCode::Held).await;
    t.sluice(&["release", "-n", &t.namespace, "first"]).ok();
    let pod = t.until_pods("first", 1, "Running").await.remove(0);
    assert_eq!(t.row("second").await.unwrap().state, "new");
    t.finish(&pod.name_any(), 0).await;
    t.until_state("second", State::Succeeded).await;

    t.submit(t.pod("again").manifest()).await;
    t.until_state("again", State::Running).await;
    t.sluice(&["hold", "-n", &t.namespace, "again"]).ok();
    until_no_pods(&t, "again").await;
    assert_eq!(t.until_reason("again", ReasonCode::Held).await.state, "new");
    t.sluice(&["release", "-n", &t.namespace, "again"]).ok();
    t.until_state("again", State::Running).await;
    t.sluice(&["requeue", "-n", &t.namespace, "again"]).ok();
    // A control does not wait for a slow leader, so the second attempt may still be running.
    let is_third = async || t.until_state("again", State::Running).await.attempt == 3;
    t.eventually("a third attempt to run", is_third).await;
}

#[tokio::test]
async fn a_dry_run_says_when_and_leaves_nothing() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let dry_run = async |submission| {
        let request = v1::SubmitJobRequest {
            submission: Some(submission),
            validate_only: true,
            ..Default::default()
        };
        let response = t
            .queue_api()
            .submit_job(request)
            .await
            .unwrap()
            .into_inner();
        assert!(response.job_ids.is_empty());
        response.forecast.unwrap()
    };
    let forecast = async |manifest| dry_run(t.submission(manifest)).await;
    t.submit(t.pod("busy").cpu("3").key("duration", "1h").manifest())
        .await;
    let started = t
        .until_state("busy", State::Running)
        .await
        .started_at
        .unwrap();

    let now = forecast(t.pod("small").key("duration", "1m").manifest()).await;
    assert_eq!((now.reason, now.nodes), (None, vec![node]));
    let later = forecast(t.job("large", 4).manifest()).await;
    let wait = later.start_time.unwrap().seconds as f64 - started;
    assert!((3590.0..3640.0).contains(&wait), "{wait}: {later:?}");
    let never = forecast(t.pod("huge").cpu("64").manifest()).await;
    assert_eq!(
        (never.start_time, &*never.reason.unwrap().code),
        (None, "Unsatisfiable")
    );
    let gang = dry_run(t.gang("gang", &[("w", 4, t.pod("any").manifest())])).await;
    assert_eq!(
        gang.start_time.unwrap().seconds,
        later.start_time.unwrap().seconds,
        "{gang:?}"
    );
    let held = forecast(t.pod("held").key("hold", "true").manifest()).await;
    assert_eq!(held.reason.unwrap().code, "Held");
    assert_eq!((t.rows().await.len(), t.pods_named("").await.len()), (1, 1));
}

#[tokio::test]
async fn an_idempotency_key_makes_one_job_however_often_it_is_sent() {
    let t = Scope::shared().await;
    let send = async |name: &str| {
        let request = v1::SubmitJobRequest {
            submission: Some(t.submission(t.pod(name).manifest())),
            idempotency_key: format!("{}'; --", t.namespace),
            validate_only: false,
        };
        t.queue_api()
            .submit_job(request)
            .await
            .map(tonic::Response::into_inner)
    };
    let answers = futures::future::try_join_all((0..8).map(|_| send("once")))
        .await
        .unwrap();
    assert!(
        answers
            .iter()
            .all(|answer| answer.job_ids == answers[0].job_ids)
    );
    assert_eq!(answers.iter().filter(|answer| !answer.replayed).count(), 1);
    assert_eq!(
        send("other").await.unwrap_err().code(),
        tonic::Code::AlreadyExists
    );
    assert_eq!(t.rows().await.len(), 1);
}
