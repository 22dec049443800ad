//! A submitted job runs in whichever permitted cluster can start it first, and in only one.

use kube::ResourceExt;
use sluice_proto::v1;
use tonic::Code;

use super::{NAMESPACE, Pair};
use crate::harness::{ReasonCode, Scope, State, phase_of};

pub(super) async fn run(pair: &Pair) {
    the_first_with_room_takes_it(pair).await;
    racing_clusters_run_each_job_once(pair).await;
    each_cluster_says_what_a_caller_may_do(pair).await;
    an_outage_stalls_no_other(pair).await;
    a_cluster_that_cannot_create_pods_loses_the_job(pair).await;
}

async fn the_first_with_room_takes_it(pair @ Pair { home, away }: &Pair) {
    pair.submit(pair.whole("first", "default,away")).await;
    assert_eq!(
        home.until_state("first", State::Running).await.pool,
        "default"
    );
    let request = v1::SubmitJobRequest {
        submission: Some(pair.whole("second", "default,away")),
        validate_only: true,
        ..Default::default()
    };
    // Until the other cluster has a matcher again, only home answers.
    home.eventually("a forecast of a start at once, away", async || {
        let answer = home.queue_api().submit_job(request.clone()).await.ok()?;
        let forecast = answer.into_inner().forecast;
        forecast.filter(|it| it.pool == "away" && it.reason.is_none())
    })
    .await;
    pair.submit(pair.whole("second", "default,away")).await;
    assert_eq!(
        home.until_state("second", State::Running).await.pool,
        "away"
    );

    pair.submit(pair.whole("third", "away,default")).await;
    assert_eq!(
        home.until_reason("third", ReasonCode::Resources).await.pool,
        "away"
    );
    home.finish("first", 0).await;
    let third = home.until_state("third", State::Running).await;
    let steps = home.transitions(&third).await;
    let mut reasons = steps.iter().filter_map(|step| step.reason.as_deref());
    assert!(
        reasons.any(|it| it.starts_with("Moved: to the pool default")),
        "{steps:#?}"
    );
    assert!(away.pods_named("third").await.is_empty());
    home.cancel("second").await.unwrap();
    away.cancel("third").await.unwrap();
    pair.until_empty().await;
}

async fn racing_clusters_run_each_job_once(pair @ Pair { home, away }: &Pair) {
    const JOBS: usize = 60;
    let manifest = home
        .pod("racer")
        .key("pool", "default,away")
        .seconds(0.4)
        .manifest();
    pair.submit(v1::Submission {
        array_size: JOBS as i32,
        ..home.submission(manifest)
    })
    .await;
    pair.until_empty().await;
    let (here, there) = (
        home.pods_named("racer").await,
        away.pods_named("racer").await,
    );
    assert!(!here.is_empty() && !there.is_empty());
    let mut names: Vec<_> = here
        .iter()
        .chain(&there)
        .map(ResourceExt::name_any)
        .collect();
    names.sort();
    names.dedup();
    assert_eq!((names.len(), here.len() + there.len()), (JOBS, JOBS));
    assert!(
        here.iter()
            .chain(&there)
            .all(|pod| phase_of(pod) == "Succeeded")
    );
}

async fn each_cluster_says_what_a_caller_may_do(pair @ Pair { home, away }: &Pair) {
    let grant = |t: &Scope| {
        t.kubectl(&[
            "create",
            "role",
            "work",
            "--verb=create,get,list,delete",
            "--resource=pods",
        ])
        .ok();
        t.kubectl(&[
            "create",
            "rolebinding",
            "work",
            "--role=work",
            "--serviceaccount=lab:guest",
        ])
        .ok();
    };
    home.kubectl(&["create", "serviceaccount", "guest"]).ok();
    grant(home);
    let guest = home.queue_api_as(home.kubectl(&["create", "token", "guest"]).ok().trim());
    away.pod("private").key("hold", "true").create().await;
    away.until_reason("private", ReasonCode::Held).await;
    let sees_it = async || {
        let request = v1::ListJobsRequest {
            namespace: NAMESPACE.into(),
            page_size: 1000,
            ..Default::default()
        };
        let jobs = guest
            .clone()
            .list_jobs(request)
            .await
            .unwrap()
            .into_inner()
            .jobs;
        jobs.iter().any(|job| job.name == "private")
    };
    let submit = async |name, pools| {
        let request = v1::SubmitJobRequest {
            submission: Some(pair.whole(name, pools)),
            ..Default::default()
        };
        guest
            .clone()
            .submit_job(request)
            .await
            .map(|it| it.into_inner().job.unwrap().cluster)
    };
    assert!(!sees_it().await);
    let refusal = submit("abroad", "away").await.unwrap_err();
    assert!(
        refusal.code() == Code::PermissionDenied && refusal.message().contains("cluster away"),
        "{refusal:?}"
    );
    assert_eq!(submit("either", "away,default").await.unwrap(), "home");

    grant(away);
    home.eventually("the right to apply", sees_it).await;
    home.eventually("the right to apply", async || {
        submit("abroad", "away").await.is_ok()
    })
    .await;
    away.until_pods("abroad", 1, "Running").await;
    for name in ["private", "either", "abroad"] {
        home.cancel(name).await.unwrap();
    }
    pair.until_empty().await;
}

async fn an_outage_stalls_no_other(pair @ Pair { home, away }: &Pair) {
    for (name, pools) in [("here", "default"), ("there", "away,default")] {
        pair.submit(pair.whole(name, pools)).await;
        home.until_state(name, State::Running).await;
    }
    pair.submit(pair.whole("stranded", "away,default")).await;
    home.until_reason("stranded", ReasonCode::Resources).await;
    away.stack.freeze("controller");
    home.eventually("the waiting job to be rescued", async || {
        home.row("stranded").await.unwrap().pool == "default"
    })
    .await;
    pair.submit(pair.whole("later", "away,default")).await;
    for (ending, next) in [("here", "stranded"), ("stranded", "later")] {
        home.finish(ending, 0).await;
        home.until_pods(next, 1, "Running").await;
    }
    home.finish("later", 0).await;
    home.until_state("later", State::Succeeded).await;
    assert_eq!(home.row("there").await.unwrap().state, "running");

    assert!(
        home.sluice(&["why", "-n", NAMESPACE, "there"])
            .ok()
            .contains("The cluster away cannot be reached")
    );

    away.finish("there", 0).await;
    away.stack.thaw("controller");
    assert_eq!(home.until_state("there", State::Succeeded).await.attempt, 1);
    pair.until_empty().await;
    assert!(
        home.pods_named("there").await.is_empty() && away.pods_named("stranded").await.is_empty()
    );
}

async fn a_cluster_that_cannot_create_pods_loses_the_job(pair @ Pair { home, away }: &Pair) {
    // Sluice cannot foresee that a quota with a scope refuses a pod.
    away.kubectl(&[
        "create",
        "quota",
        "one",
        "--hard=pods=1",
        "--scopes=NotTerminating",
    ])
    .ok();
    let filler = async || {
        away.pod("filler")
            .key("hold", "true")
            .try_create()
            .await
            .is_ok()
    };
    away.eventually("the quota to be counted", filler).await;
    pair.submit(pair.whole("refused", "away,default")).await;
    home.until_pods("refused", 1, "Running").await;
    assert!(home.row("refused").await.unwrap().attempt > 1);
    away.kubectl(&["delete", "quota", "one"]).ok();
    for name in ["filler", "refused"] {
        home.cancel(name).await.unwrap();
    }
    pair.until_empty().await;
}
