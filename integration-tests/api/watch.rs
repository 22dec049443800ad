//! A watch misses nothing, repeats nothing, shows only what it may, and holds up nobody.

use nix::sys::signal::Signal;
use sluice_proto::v1::{JobEvent, JobState, WatchJobsRequest, WatchJobsResponse};
use sqlx::PgExecutor;
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};
use tonic_types::StatusExt;

use super::{Caller, held, jobs_of, token_that_may};
use crate::harness::{Launch, PATIENCE, Scope, State, signal};

/// A transition's job, step, new state and reason.
type Step = (i64, i32, String, Option<String>);

struct Watch {
    stream: Streaming<WatchJobsResponse>,
    token: String,
}

impl Watch {
    async fn open(caller: &Caller, request: WatchJobsRequest) -> Result<Self, Status> {
        let stream = caller.client().watch_jobs(request).await?.into_inner();
        let token = String::new();
        let mut watch = Self { stream, token };
        assert_eq!(watch.next().await?, []);
        Ok(watch)
    }

    async fn next(&mut self) -> Result<Vec<JobEvent>, Status> {
        let response = timeout(PATIENCE, self.stream.message()).await.unwrap()?;
        let response = response.expect("a watch ends only with an error");
        self.token = response.resume_token;
        Ok(response.events)
    }

    /// Reads until there have been at least `count` events.
    async fn take(&mut self, count: usize) -> Vec<JobEvent> {
        let mut events = Vec::new();
        let reading = async {
            while events.len() < count {
                events.extend(self.next().await.unwrap());
            }
        };
        timeout(PATIENCE, reading).await.expect("more events");
        events
    }

    async fn end(mut self) -> Status {
        let ending = async {
            loop {
                if let Err(status) = self.next().await {
                    return status;
                }
            }
        };
        timeout(PATIENCE, ending).await.expect("the watch to end")
    }
}

fn of(t: &Scope, resume_token: &str) -> WatchJobsRequest {
    WatchJobsRequest {
        namespace: t.namespace.clone(),
        resume_token: resume_token.into(),
        ..Default::default()
    }
}

/// By job, and within a job as they were sent.
fn steps(events: &[JobEvent]) -> Vec<Step> {
    let mut steps = Vec::from_iter(events.iter().map(|event| {
        let it = event.transition.clone().unwrap();
        assert_eq!(event.job.as_ref().unwrap().id, it.job_id);
        let state = JobState::read("to_state", it.to_state).unwrap().to_string();
        let reason = it.reason.map(|it| format!("{}: {}", it.code, it.message));
        (it.job_id, it.step, state, reason)
    }));
    steps.sort_by_key(|step| step.0);
    steps
}

async fn stored(t: &Scope) -> Vec<Step> {
    let query = sqlx::query_as(
        "SELECT job_id, step, to_state, transitions.reason
         FROM dashboard.transitions JOIN dashboard.jobs ON id = job_id
         WHERE namespace = $1 ORDER BY job_id, step",
    );
    query
        .bind(&t.namespace)
        .fetch_all(&t.database)
        .await
        .unwrap()
}

/// Writes finished jobs of one step each, which no leader reads, with `padding` bytes of labels.
async fn record(db: impl PgExecutor<'_>, t: &Scope, count: i32, padding: i32) {
    let query = sqlx::query(
        "WITH jobs AS (
             INSERT INTO sluice.jobs (
                 cluster, pools_tried, kind, namespace, workload, name, queue, priority, pods, spec,
                 state, attempt, submitted_at, finished_at, failed_pods, closed, submitter, labels)
             SELECT 'home', '{}', 'Pod', $1, n, 'recorded', 'default', 0, 1, '', 'cancelled', 1,
                    now(), now(), 0, true, '', jsonb_build_object('padding', repeat('x', $3))
             FROM generate_series(1, $2) AS n RETURNING id)
         INSERT INTO sluice.transitions (job_id, at, step, attempt, to_state)
         SELECT id, now(), 0, 1, 'new' FROM jobs",
    );
    let query = query.bind(&t.namespace).bind(count).bind(padding);
    query.execute(db).await.unwrap();
}

#[tokio::test]
async fn a_watch_that_is_cut_again_and_again_sees_exactly_what_is_stored() {
    let t = Scope::shared().await;
    let caller = Caller::administrator(&t);
    t.node("a").create().await;
    let mut token = caller
        .list(jobs_of(&t.namespace))
        .await
        .unwrap()
        .watch_token;
    let run = async {
        for number in 0..12 {
            t.pod(&format!("p{number}")).seconds(0.2).create().await;
        }
    };
    let follow = async {
        let mut seen = Vec::new();
        while steps(&seen).iter().filter(|it| it.2 == "succeeded").count() < 12 {
            let mut watch = Watch::open(&caller, of(&t, &token)).await.unwrap();
            seen.extend(watch.take(1).await);
            token = watch.token;
        }
        seen
    };
    let ((), seen) = tokio::join!(run, follow);
    let stored = stored(&t).await;
    assert_eq!(steps(&seen), stored);

    let job_id = stored[0].0;
    let history = Vec::from_iter(stored.into_iter().filter(|step| step.0 == job_id));
    let request = WatchJobsRequest {
        job_id,
        ..Default::default()
    };
    let mut watch = Watch::open(&caller, request).await.unwrap();
    assert_eq!(steps(&watch.take(history.len()).await), history);
}

#[tokio::test]
async fn a_transition_that_commits_late_is_not_passed_over() {
    let t = Scope::shared().await;
    let caller = Caller::administrator(&t);
    let mut before = Watch::open(&caller, of(&t, "")).await.unwrap();
    let mut late = t.database.begin().await.unwrap();
    record(&mut *late, &t, 1, 0).await;
    held(&t, "prompt").await;
    let mut during = Watch::open(&caller, of(&t, "")).await.unwrap();
    let listed = caller.list(jobs_of(&t.namespace)).await.unwrap();
    assert_eq!(listed.jobs.len(), 1);
    late.commit().await.unwrap();

    let mut after = Watch::open(&caller, of(&t, &listed.watch_token))
        .await
        .unwrap();
    let stored = stored(&t).await;
    for watch in [&mut before, &mut during, &mut after] {
        assert_eq!(steps(&watch.take(2).await), stored);
    }
}

#[tokio::test]
async fn a_watch_shows_only_its_scope_and_ends_with_its_right() {
    let (ours, theirs) = (Scope::shared().await, Scope::shared().await);
    let caller = Caller::new(&ours, Some(&token_that_may(&ours, "watch")));
    let granted = async || Watch::open(&caller, of(&ours, "")).await.ok();
    let mut all = ours.eventually("the role to take effect", granted).await;
    let narrow = WatchJobsRequest {
        label_selector: "chosen".into(),
        queue: "default".into(),
        ..of(&ours, "")
    };
    let mut narrow = Watch::open(&caller, narrow).await.unwrap();

    let foreign = held(&theirs, "foreign").await;
    held(&ours, "plain").await;
    let chosen = |name| ours.pod(name).key("hold", "true").label("chosen", "yes");
    chosen("elsewhere").key("queue", "other").create().await;
    ours.until_state("elsewhere", State::New).await;
    chosen("chosen").create().await;
    let names =
        |events: Vec<JobEvent>| Vec::from_iter(events.into_iter().map(|it| it.job.unwrap().name));
    assert_eq!(names(all.take(3).await), ["plain", "elsewhere", "chosen"]);
    assert_eq!(names(narrow.take(1).await), ["chosen"]);

    for (namespace, job_id, code) in [
        ("", 0, Code::PermissionDenied),
        (&*theirs.namespace, foreign.id, Code::PermissionDenied),
        ("", foreign.id, Code::NotFound),
        (&*ours.namespace, foreign.id, Code::NotFound),
    ] {
        let namespace = namespace.into();
        let request = WatchJobsRequest {
            namespace,
            job_id,
            ..of(&ours, &all.token)
        };
        assert_eq!(
            Watch::open(&caller, request).await.err().unwrap().code(),
            code
        );
    }

    let mut more = Vec::new();
    let refusal = loop {
        match Watch::open(&caller, of(&ours, "")).await {
            Ok(watch) if more.len() < 100 => more.push(watch),
            other => break other.err().unwrap(),
        }
    };
    assert_eq!((refusal.code(), more.len()), (Code::ResourceExhausted, 98));
    assert!(refusal.get_details_retry_info().is_some());
    drop(more);

    ours.kubectl(&["delete", "rolebinding", "watch"]).ok();
    assert_eq!(all.end().await.code(), Code::PermissionDenied);
}

/// In a private stack, so that its many jobs are in no other test's listing.
#[tokio::test]
async fn watches_outlast_stalled_watchers_and_an_absent_controller_but_not_the_server() {
    let t = Scope::private().await;
    // Each has a connection of its own, and there are more than the server has to Postgres.
    let mut stalled = Vec::new();
    for _ in 0..10 {
        stalled.push(
            Watch::open(&Caller::administrator(&t), of(&t, ""))
                .await
                .unwrap(),
        );
    }
    let caller = Caller::administrator(&t);
    let mut lively = Watch::open(&caller, of(&t, "")).await.unwrap();
    let few = WatchJobsRequest {
        label_selector: "padding=".into(),
        ..of(&t, "")
    };
    let mut selective = Watch::open(&caller, few).await.unwrap();
    // Far more than flow control lets through unread, or than one response may hold.
    record(&t.database, &t, 2500, 4000).await;
    record(&t.database, &t, 1, 0).await;
    let stored = stored(&t).await;
    assert_eq!(steps(&lively.take(2501).await), stored);
    assert_eq!(steps(&selective.take(1).await), stored[2500..]);
    assert_eq!(steps(&stalled[0].take(2501).await), stored);
    drop((stalled, selective));

    t.stack.freeze("controller");
    let unchecked = async || Watch::open(&caller, of(&t, "")).await.err();
    let refusal = t.eventually("the right to be forgotten", unchecked).await;
    assert_eq!(refusal.code(), Code::Unavailable);
    record(&t.database, &t, 1, 0).await;
    assert_eq!(lively.next().await.unwrap(), []);
    t.stack.thaw("controller");
    assert_eq!(lively.take(1).await.len(), 1);

    let token = lively.token.clone();
    signal(t.stack.pid("queue"), Signal::SIGTERM);
    let ending = lively.end().await;
    assert_eq!(ending.code(), Code::Unavailable);
    assert!(ending.message().contains("stopping"), "{ending}");
    record(&t.database, &t, 1, 0).await;
    let resumed = async || Watch::open(&caller, of(&t, &token)).await.ok();
    let mut resumed = t.eventually("the next server", resumed).await;
    assert_eq!(
        steps(&resumed.take(1).await),
        self::stored(&t).await[2502..]
    );
}

#[tokio::test]
async fn a_token_expires_with_the_history_but_a_quiet_watch_keeps_a_fresh_one() {
    let launch = Launch::private()
        .await
        .config("[queue]\nretention = \"8s\"\n");
    let t = Scope::on(launch.start()).await;
    let caller = Caller::administrator(&t);
    let mut watch = Watch::open(&caller, of(&t, "")).await.unwrap();
    let first = watch.token.clone();
    let expired = async || {
        watch.next().await.unwrap();
        Watch::open(&caller, of(&t, &first)).await.err()
    };
    assert_eq!(
        t.eventually("the token to expire", expired).await.code(),
        Code::OutOfRange
    );
    Watch::open(&caller, of(&t, &watch.token)).await.unwrap();
}
