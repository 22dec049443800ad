//! A job's trace, the services' metrics and `deploy/monitoring`, on one stack with a real Slurm.

mod collector;
mod monitoring;

use std::collections::{BTreeSet, HashSet};

use kube::{ResourceExt, api::PostParams};
use nix::sys::signal::Signal;
use serde_json::json;
use sluice_model::Trace;
use sluice_workloads::keys::{ATTEMPT_TOKEN, TRACE};

use self::collector::{Collector, Span};
use crate::harness::{Launch, ReasonCode, Scope, State, images};

const SECRET: &str = "an-env-value";
const THEIRS: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn jobs_are_traced_and_services_are_measured() {
    let collector = Collector::start();
    // Spans must not depend on what is logged.
    let config = format!(
        "[log]\nlevel = \"warn\"\n[telemetry]\notlp_endpoint = \"http://{}\"\n",
        collector.address
    );
    let launch = Launch::private().await.nodes(1).config(&config);
    let t = &Scope::named(launch.arg("--slurm").start(), "default").await;

    let on_slurm = run_a_job_on_slurm(t).await;
    let pod = t.pod("continued").annotation(TRACE, THEIRS).seconds(0.1);
    pod.exit_code(1).create().await;
    t.pod("oversized").cpu("9999").create().await;
    submit_a_pod(t);
    t.until_state("continued", State::Failed).await;
    t.until_reason("oversized", ReasonCode::Unsatisfiable).await;
    t.until_state("submitted", State::Succeeded).await;
    monitoring::every_named_metric_is_exported(t);
    monitoring::every_panels_sql_runs(t).await;

    // Stopping flushes, so this is every span that there will be.
    assert!(t.stack.stop(Signal::SIGTERM).success());
    let spans = collector.spans();
    let of = |trace_id| Vec::from_iter(spans.iter().filter(|span| span.trace_id == trace_id));
    let traces: HashSet<_> = spans.iter().map(|span| span.trace_id).collect();
    assert_eq!(traces.len(), 4, "one for each job: {spans:#?}");
    assert!(!format!("{spans:?}").contains(SECRET));

    let job = of(on_slurm.trace_id);
    assert_descend(&job, None);
    assert_has(&job, "webhook", &["admit"]);
    assert_has(&job, "controller", &["resume", "bind", "submit to Slurm"]);
    let states = ["new", "pending", "dispatched", "assumed", "succeeded"];
    assert_has(&job, "queue", &states);
    assert_has(&job, "matcher", &["place"]);
    assert_has(&job, "slurm-bridge", &["wait in Slurm", "run in Slurm"]);
    let end = named(&job, "succeeded");
    assert_eq!(end.attributes["sluice.job.name"], "traced");
    assert_eq!(end.attributes["k8s.namespace.name"], "default");

    let theirs = Trace::parse(THEIRS).unwrap();
    let pod = of(theirs.trace_id);
    assert_descend(&pod, Some(theirs.span_id));
    assert_has(&pod, "webhook", &["admit"]);
    assert!(named(&pod, "failed").attributes["sluice.reason"].starts_with("WorkloadFailed"));

    let submitted = of(named(&Vec::from_iter(&spans), "submit").trace_id);
    assert_descend(&submitted, None);
    assert_has(&submitted, "controller", &["create"]);
    assert_has(&submitted, "queue", &["submit", "assumed", "succeeded"]);
}

#[tokio::test]
async fn without_a_collector_nothing_is_stamped_and_a_users_attempt_token_is_still_removed() {
    let t = Scope::shared().await;
    let pod = t
        .pod("plain")
        .annotation(ATTEMPT_TOKEN, "made-up")
        .create()
        .await;
    let job = t.job("plain-job", 1).create().await;
    for annotations in [pod.annotations(), job.annotations()] {
        assert!(!annotations.contains_key(TRACE) && !annotations.contains_key(ATTEMPT_TOKEN));
    }
}

async fn run_a_job_on_slurm(t: &Scope) -> Trace {
    let disk = tempfile::tempdir().unwrap();
    let container = json!({
        "name": "main", "image": images::busybox_sif(disk.path()), "command": ["true"],
        "env": [{"name": "PASSWORD", "value": SECRET}],
        "resources": {"requests": {"cpu": "100m"}},
    });
    let draft = t.job("traced", 1).key("pool", "slurm");
    let draft = draft.pod_spec(json!({ "containers": [container] }));
    let trial = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    t.jobs().create(&trial, &draft.build()).await.unwrap();
    let stamp = async || t.jobs().get("traced").await.unwrap().annotations()[TRACE].clone();
    t.apply(&draft.manifest()).ok();
    let trace = stamp().await;
    t.apply(&draft.manifest()).ok();
    t.kubectl(&["annotate", "job", "traced", &format!("{TRACE}-")])
        .ok();
    assert_eq!(stamp().await, trace);
    t.until_state("traced", State::Succeeded).await;
    let launches = t.stack.dir().join("slurm/bridge/launches");
    let is_over = async || launches.read_dir().unwrap().count() == 0;
    t.eventually("its launch to end", is_over).await;
    Trace::parse(&trace).unwrap()
}

fn submit_a_pod(t: &Scope) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, t.pod("submitted").seconds(0.1).manifest()).unwrap();
    t.sluice(&["submit", "-f", file.path().to_str().unwrap()])
        .ok();
}

/// Every span's parent was received, but for one span under `caller`, or several if there is one.
#[track_caller]
fn assert_descend(trace: &[&Span], caller: Option<u64>) {
    let ids: HashSet<_> = trace.iter().map(|span| Some(span.id)).collect();
    let tops = trace.iter().filter(|span| !ids.contains(&span.parent));
    let parents: Vec<_> = tops.map(|span| span.parent).collect();
    assert!(parents.iter().all(|&it| it == caller), "{trace:#?}");
    assert!(caller.is_some() || parents.len() == 1, "{trace:#?}");
}

#[track_caller]
fn assert_has(trace: &[&Span], service: &str, names: &[&str]) {
    let service = format!("sluice-{service}");
    let its = trace.iter().filter(|span| span.service == service);
    let its: BTreeSet<_> = its.map(|span| span.name.as_str()).collect();
    let has_all = names.iter().all(|name| its.contains(name));
    assert!(has_all, "{service} has {its:?}, not all of {names:?}");
}

#[track_caller]
fn named<'a>(spans: &[&'a Span], name: &str) -> &'a Span {
    let found = spans.iter().find(|span| span.name == name);
    found.unwrap_or_else(|| panic!("no span is named {name}: {spans:#?}"))
}
