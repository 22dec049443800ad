//! What the cluster or a queue would refuse is refused at the door, and checked again at the start.

use prost::Message;
use serde_json::{Value, json};
use sluice_proto::{internal, v1};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::harness::{Launch, ReasonCode, Scope, State, assert_says};

fn fields(status: &Status) -> Vec<String> {
    let violations = status
        .get_details_bad_request()
        .unwrap_or_else(|| panic!("{status:?}"))
        .field_violations;
    violations.into_iter().map(|it| it.field).collect()
}

fn enforce_baseline(t: &Scope) {
    t.kubectl(&[
        "label",
        "namespace",
        &t.namespace,
        "pod-security.kubernetes.io/enforce=baseline",
    ])
    .ok();
}

#[tokio::test]
async fn a_bad_submission_names_its_field_and_its_batch_stores_nothing() {
    use Code::{FailedPrecondition, InvalidArgument};
    let t = Scope::shared().await;
    enforce_baseline(&t);
    let privileged = json!({"securityContext": {"privileged": true}});
    let of = |manifest| t.submission(manifest);
    let cases = [
        (
            of(t.pod("p").key("pool", "nowhere").manifest()),
            FailedPrecondition,
            "",
            "the pools are default",
        ),
        (
            of(t.pod("p").container(privileged.clone()).manifest()),
            FailedPrecondition,
            ".manifest",
            "PodSecurity",
        ),
        (
            of(t.job("j", 1).container(privileged).manifest()),
            FailedPrecondition,
            ".manifest",
            "PodSecurity",
        ),
        (
            of(t.pod("p").container(json!({"image": null})).manifest()),
            InvalidArgument,
            ".manifest.spec.containers[0].image",
            "",
        ),
        (
            of(t.job("j", 1).spec(json!({"backoffLimit": -1})).manifest()),
            InvalidArgument,
            ".manifest.spec.backoffLimit",
            "",
        ),
        (
            of(t.pod("p").container(json!({"comand": ["x"]})).manifest()),
            InvalidArgument,
            ".manifest",
            "comand",
        ),
        (
            of(t.pod("p").key("duration", "soon").manifest()),
            InvalidArgument,
            ".manifest.metadata",
            "sluice.dev/duration",
        ),
        (
            of(t.pod("p").group("g", 2).manifest()),
            InvalidArgument,
            ".manifest.metadata",
            "role",
        ),
        (
            of(t.pod("p").key("queue", "nowhere").manifest()),
            FailedPrecondition,
            "",
            "no queue named nowhere",
        ),
        (
            t.gang(
                "g",
                &[
                    ("a", 1, t.pod("p").manifest()),
                    ("b", 1, t.pod("p").cpu("lots").manifest()),
                ],
            ),
            InvalidArgument,
            ".gang.roles[1].template.spec.containers[0].resources.requests.cpu",
            "",
        ),
    ];
    for (bad, code, field, words) in cases {
        let submissions = vec![of(t.pod("good").manifest()), bad];
        let request = v1::BatchSubmitJobsRequest {
            submissions,
            ..Default::default()
        };
        let status = t.queue_api().batch_submit_jobs(request).await.unwrap_err();
        assert_eq!(status.code(), code, "{status:?}");
        assert!(
            fields(&status)[0].starts_with(&format!("submissions[1]{field}")),
            "{field}: {status:?}"
        );
        assert!(status.message().contains(words), "{words}: {status:?}");
    }

    let many = v1::BatchSubmitJobsRequest {
        submissions: vec![of(t.pod("p").manifest()); 1001],
        ..Default::default()
    };
    assert_eq!(
        fields(&t.queue_api().batch_submit_jobs(many).await.unwrap_err()),
        ["submissions"]
    );
    let huge = t.try_submit(of("#".repeat(17 << 20))).await.unwrap_err();
    assert_eq!(huge.code(), Code::OutOfRange, "{huge:?}");
    assert_eq!(t.rows().await, []);
}

#[tokio::test]
async fn rights_and_admission_are_checked_again_when_the_pods_are_created() {
    let t = Scope::shared().await;
    t.kubectl(&["create", "serviceaccount", "intern"]).ok();
    t.kubectl(&[
        "create",
        "role",
        "submit",
        "--verb=create",
        "--resource=pods",
    ])
    .ok();
    let account = format!("--serviceaccount={}:intern", t.namespace);
    t.kubectl(&["create", "rolebinding", "submit", "--role=submit", &account])
        .ok();
    let intern = t.queue_api_as(t.kubectl(&["create", "token", "intern"]).ok().trim());
    let request = v1::SubmitJobRequest {
        submission: Some(t.submission(t.job("revoked", 1).manifest())),
        ..Default::default()
    };
    let submit = async || intern.clone().submit_job(request.clone()).await.ok();
    let job = t
        .eventually("the right to apply", submit)
        .await
        .into_inner()
        .job
        .unwrap();
    assert_eq!(
        job.submitter,
        format!("system:serviceaccount:{}:intern", t.namespace)
    );
    let secret = json!({"securityContext": {"privileged": true}, "env": [{"name": "KEY", "value": "hunter2"}]});
    t.submit(t.pod("outlawed").container(secret).manifest())
        .await;

    t.kubectl(&["delete", "rolebinding", "submit"]).ok();
    enforce_baseline(&t);
    t.node("a").create().await;
    assert_eq!(
        t.until_reason("revoked", ReasonCode::Unauthorized)
            .await
            .state,
        "failed"
    );
    let outlawed = t.until_reason("outlawed", ReasonCode::PodsRefused).await;
    assert!(outlawed.state == "failed" && outlawed.reason.unwrap().contains("PodSecurity"));
    t.until_all_closed().await;
    assert_eq!(t.kubectl(&["get", "pods,jobs", "-o", "name"]).ok(), "");
    assert!(
        !t.stack.log("queue").contains("hunter2") && !t.stack.log("controller").contains("hunter2")
    );
}

#[tokio::test]
async fn a_full_resource_quota_delays_a_whole_gang_and_a_small_one_refuses_it() {
    let t = Scope::shared().await;
    t.node("a").cpu("8").create().await;
    t.kubectl(&["create", "quota", "cores", "--hard=requests.cpu=3"])
        .ok();
    let used = || {
        t.kubectl(&["get", "quota", "cores", "-o", "jsonpath={.status.used}"])
            .ok()
    };
    t.eventually("the quota to be counted", async || !used().is_empty())
        .await;
    let too_large = t
        .try_submit(t.submission(t.pod("large").cpu("4").manifest()))
        .await
        .unwrap_err();
    assert_eq!(too_large.code(), Code::FailedPrecondition, "{too_large:?}");

    t.pod("first").cpu("2").create().await;
    t.submit(t.pod("pair").cpu("2").seconds(0.1).manifest())
        .await;
    t.try_submit(t.gang("trio", &[("w", 3, t.pod("any").seconds(0.1).manifest())]))
        .await
        .unwrap();
    for name in ["pair", "trio"] {
        t.until_reason(name, ReasonCode::ResourceQuota).await;
    }
    assert!(
        t.pods_named("trio")
            .await
            .iter()
            .all(|pod| crate::harness::node_of(pod).is_none())
    );
    t.finish("first", 0).await;
    t.until_state("pair", State::Succeeded).await;
    t.until_state("trio", State::Succeeded).await;
}

#[tokio::test]
async fn an_array_that_would_repeat_too_much_is_refused_and_stores_nothing() {
    let managed = Scope::shared().await;
    let t = Scope::unmanaged(managed.stack.clone()).await;
    let array = |labels: usize, array_size| {
        let labels: Value = (0..labels)
            .map(|n| (format!("label-{n}"), "value"))
            .collect();
        let pod = t.pod("sweep").with(json!({"metadata": {"labels": labels}}));
        t.try_submit(v1::Submission {
            array_size,
            ..t.submission(pod.key("hold", "true").manifest())
        })
    };
    let status = array(1000, 20_000).await.unwrap_err();
    assert_eq!(fields(&status), ["submission.manifest.metadata.labels"]);
    assert_says(status.message(), "has 1000 labels, but the limit is 256");
    let status = array(256, 20_000).await.unwrap_err();
    assert_eq!(fields(&status), ["submission.array_size"]);
    assert_eq!(t.rows().await, []);
    assert_eq!(array(256, 100).await.unwrap().job_ids.len(), 100);
}

#[tokio::test]
async fn no_submitter_keeps_another_out() {
    let stack = Launch::private()
        .await
        .config("[queue]\nmax_backlog = 101\n");
    let t = Scope::on(stack.start()).await;
    let other = Scope::on(t.stack.clone()).await;
    let held = |t: &Scope, name: &str, array_size| v1::Submission {
        array_size,
        ..t.submission(t.pod(name).key("hold", "true").manifest())
    };

    // A row that Postgres refuses, among calls that share transactions.
    let refuse = "alter table sluice.jobs add check (name <> 'refused')";
    sqlx::query(refuse).execute(&t.database).await.unwrap();
    let calls = ["good", "refused"].repeat(10).into_iter();
    let calls = calls.map(|name| t.try_submit(held(&t, name, 0)));
    for pair in futures::future::join_all(calls).await.chunks(2) {
        assert!(pair[0].is_ok(), "{pair:?}");
        assert_eq!(pair[1].as_ref().unwrap_err().code(), Code::InvalidArgument);
    }

    // A call that waits for a lock, as for the key of a large call that is being stored.
    let mut large = t.database.begin().await.unwrap();
    let user = t
        .try_submit(held(&t, "good", 0))
        .await
        .unwrap()
        .job
        .unwrap();
    let take = sqlx::query("insert into sluice.requests values ($1, 'key', '', '')");
    take.bind(user.submitter)
        .execute(&mut *large)
        .await
        .unwrap();
    let request = v1::SubmitJobRequest {
        submission: Some(held(&t, "blocked", 0)),
        idempotency_key: "key".into(),
        ..Default::default()
    };
    let mut api = t.queue_api();
    let blocked = tokio::spawn(async move { api.submit_job(request).await });
    let waits = "select count(*) > 0 from pg_stat_activity
                 where wait_event_type = 'Lock' and query like '%sluice.requests%'";
    let waits = async || {
        sqlx::query_scalar::<_, bool>(waits)
            .fetch_one(&t.database)
            .await
            .unwrap()
    };
    t.eventually("the call to wait for its key", waits).await;
    other.try_submit(held(&other, "first", 0)).await.unwrap();
    large.rollback().await.unwrap();
    blocked.await.unwrap().unwrap();

    // A queue that one namespace has filled.
    let fill = async || t.try_submit(held(&t, "many", 80)).await.is_ok();
    t.eventually("the refused calls to be forgotten", fill)
        .await;
    t.eventually("the queue to be full", async || {
        let outcome = t.try_submit(held(&t, "more", 1)).await;
        outcome.is_err_and(|status| status.code() == Code::ResourceExhausted)
    })
    .await;
    other.try_submit(held(&other, "second", 0)).await.unwrap();
}

#[tokio::test]
async fn an_ordinary_manifest_may_make_the_largest_array() {
    let t = Scope::shared().await;
    let labels: Value = (0..20)
        .map(|n| (format!("app.kubernetes.io/label-{n}"), "a-typical-value"))
        .collect();
    let zones =
        json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["a", "b"]});
    let zones = json!({"nodeSelectorTerms": [{"matchExpressions": [zones]}]});
    let pod = t.pod("sweep").with(json!({"metadata": {"labels": labels}}));
    let pod = pod.resource("nvidia.com/gpu", "1").pod_spec(json!({
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": zones}},
    }));
    let request = v1::SubmitJobRequest {
        submission: Some(v1::Submission {
            array_size: 100_000,
            ..t.submission(pod.key("after", "fetch").manifest())
        }),
        validate_only: true,
        ..Default::default()
    };
    let answer = t.queue_api().submit_job(request).await.unwrap();
    assert!(answer.into_inner().forecast.is_some());
}

#[tokio::test]
async fn a_submitted_gang_is_stored_as_a_gang_with_its_whole_charge() {
    let t = Scope::shared().await;
    let held = t.pod("any").key("hold", "true").manifest();
    let gang = t.gang("trio", &[("lead", 1, held.clone()), ("crew", 2, held)]);
    let id = t.try_submit(gang).await.unwrap().job_ids[0];
    let stored = sqlx::query_scalar("select spec from sluice.submissions where id = $1");
    let stored: Vec<u8> = stored.bind(id).fetch_one(&t.database).await.unwrap();
    let spec =
        sluice_model::JobSpec::try_from(internal::JobSpec::decode(&*stored).unwrap()).unwrap();
    assert!(spec.is_gang);
    assert_eq!(spec.quota_charge.unwrap().under("requests.cpu"), 3000);
}
