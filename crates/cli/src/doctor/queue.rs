//! What the public API shows of the queue, Postgres, the pools and their work.

use std::{env, error::Error, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use sluice_model::ReasonCode;
use sluice_proto::v1::{self, JobState, PoolInfo, submission::Work};
use sluice_workloads::keys::POOL;
use tokio::time::timeout;
use tonic::{Code, Response};

use super::{
    admission::trial_pod,
    finding::{Check, Finding, MOST_NAMED},
    nodes,
};
use crate::{
    client::{Client, Failure},
    cluster::Cluster,
    show::{
        record::moment,
        words::{count, few, span},
    },
};

/// A minute more than `queue.pin_timeout`'s default, the longest that a start may take.
const LONGEST_START_SECONDS: i64 = 360;
const MANY_ATTEMPTS: i32 = 5;
/// How many of the oldest starting jobs are looked at.
const STARTS_EXAMINED: i32 = 20;

/// Each of the first three checks needs those before it.
pub(super) async fn examine(cluster: Option<&Cluster>, limit: Duration) -> Vec<Finding> {
    let mut findings = Vec::new();
    let unmet = 'checks: {
        if env::var_os("SLUICE_ADDR").is_none_or(|it| it.is_empty()) {
            break 'checks "set SLUICE_ADDR, SLUICE_TOKEN and SLUICE_CA to check this";
        }
        let client = match reach(limit).await {
            Ok(client) => client,
            Err(why) => {
                let fix = "See that the queue runs, and that SLUICE_ADDR and SLUICE_CA are its own. \
                           From outside the cluster, use `kubectl port-forward service/sluice-queue 7400`.";
                findings.push(Check::Queue.failed(why, fix));
                break 'checks "needs the queue";
            }
        };
        findings.push(Check::Queue.ok("it answers, with a certificate that SLUICE_CA signed"));
        let pools = match within(limit, client.list_pools()).await {
            Ok(pools) => pools,
            Err(failure) => {
                findings.push(blame(&failure));
                break 'checks "needs both the token and the database";
            }
        };
        findings.push(Check::Token.ok("SLUICE_TOKEN is accepted"));
        findings.push(Check::Database.ok("Postgres answers the queue"));
        findings.extend(pool_faults(&pools));
        let (nodes, matchers, starts) = tokio::join!(
            within(limit, nodes::check(&client, &pools)),
            matchers(&client, cluster, &pools, limit),
            within(limit, starts(&client)),
        );
        findings.extend(nodes.unwrap_or_else(|failure| {
            let fix = "Use a token that may list nodes, and run this again.";
            let message = format!("jobs keep failing on some, which cannot be listed: {failure}");
            vec![Check::Nodes.warning(message, fix)]
        }));
        findings.extend(matchers);
        findings.extend(starts.unwrap_or_else(|failure| {
            let fix = "Use a token that may list pods in all namespaces, and run this again.";
            vec![Check::Starts.warning(format!("not checked: {failure}"), fix)]
        }));
        return findings;
    };
    let verdict = |check: Check| {
        let made = findings.iter().position(|it| it.check == check);
        made.map_or_else(|| check.skipped(unmet), |at| findings.swap_remove(at))
    };
    Check::IN_QUEUE.map(verdict).into()
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = || Failure::plain(Code::DeadlineExceeded, format!("no answer in {limit:?}"));
    timeout(limit, work).await.unwrap_or_else(|_| Err(late()))
}

/// A call with no token is refused by the queue alone, whatever else is down.
async fn reach(limit: Duration) -> Result<Client, String> {
    let client = Client::from_env().map_err(|error| format!("{error:#}"))?;
    let call = client.call(v1::ListPoolsRequest::default(), async |mut to, mut it| {
        it.metadata_mut().clear();
        match to.list_pools(it).await {
            Err(status) if status.code() != Code::Unauthenticated || status.source().is_some() => {
                Err(status)
            }
            _ => Ok(Response::new(())),
        }
    });
    within(limit, call).await.map_err(|it| cause(&it))?;
    Ok(client)
}

/// Without the advice that other commands add.
fn cause(failure: &Failure) -> String {
    let text = failure.to_string();
    text.split(". ").next().unwrap_or_default().into()
}

/// The queue asks a controller about the token, and only then reads Postgres.
fn blame(failure: &Failure) -> Finding {
    let said = cause(failure);
    match failure.code {
        Code::Unauthenticated => Check::Token.failed(
            said,
            "Put a current token of the home cluster in SLUICE_TOKEN: `kubectl create token NAME`.",
        ),
        Code::PermissionDenied => {
            Check::Token.warning(said, "Bind the ClusterRole sluice-operator to its user.")
        }
        _ if said.contains("token") => Check::Token.failed(
            said,
            "See that the home cluster's controller runs, has its rights, and is at \
             queue.controller.",
        ),
        _ => Check::Database.failed(
            said,
            "See that Postgres runs and takes connections at queue.database_url. The queue's log \
             says whether it is that or the controller that does not answer.",
        ),
    }
}

fn pool_faults(pools: &[PoolInfo]) -> Vec<Finding> {
    let check = Check::Pools;
    let connect =
        "See that its controller runs and reaches controller.queue. Its log says why not.";
    if pools.is_empty() {
        return vec![check.failed("no cluster has reported a pool", connect)];
    }
    // A pool that scales from zero is no fault while another can run work.
    let any_is_usable = pools.iter().any(|pool| pool.usable_nodes > 0);
    let fault = |pool: &PoolInfo| {
        let (name, cluster) = (&pool.name, &pool.cluster);
        if !pool.connected {
            let message = format!("{name} has no leader: the cluster {cluster} is out of touch");
            return Some(check.failed(message, connect));
        }
        let message = format!("{name} has no usable node, of {}", pool.nodes);
        let fix = match pool.backend.as_str() {
            "slurm" => {
                "See with `sinfo` that the partition and its nodes are up, and that the bridge runs. Then run `sluice doctor --slurm` on its login node."
                    .into()
            }
            _ => format!(
                "Add or uncordon nodes, or mend controller.pools. See `sluice get nodes --pool {name}`."
            ),
        };
        (pool.usable_nodes == 0).then(|| match any_is_usable {
            true => check.warning(message, fix),
            false => check.failed(message, fix),
        })
    };
    let well = format!(
        "{}, with a leader and usable nodes",
        count(pools.len(), "pool")
    );
    check.unless(pools.iter().filter_map(fault).collect(), well)
}

/// Asks each pool when a pod would start, which only its matcher can say.
async fn matchers(
    client: &Client,
    cluster: Option<&Cluster>,
    pools: &[PoolInfo],
    limit: Duration,
) -> Vec<Finding> {
    let check = Check::Matchers;
    let managed = async {
        cluster?
            .managed()
            .await
            .ok()?
            .first()
            .map(ResourceExt::name_any)
    };
    let namespace = timeout(limit, managed).await.ok().flatten();
    let namespace = namespace.unwrap_or_else(|| "default".into());
    let ask = async |pool: &PoolInfo| {
        let request = v1::SubmitJobRequest {
            submission: Some(v1::Submission {
                namespace: namespace.clone(),
                name: "sluice-doctor".into(),
                work: Some(Work::Manifest(trial_pod().to_string())),
                annotations: [(POOL.into(), pool.name.clone())].into(),
                ..v1::Submission::default()
            }),
            validate_only: true,
            ..v1::SubmitJobRequest::default()
        };
        let call = client.call(request, async |mut to, it| to.submit_job(it).await);
        let name = &pool.name;
        let why = match within(limit, call).await {
            Ok(answer) => {
                let reason = answer.forecast?.reason?;
                (reason.code == ReasonCode::NoMatcher.as_str()).then_some(reason.message)?
            }
            Err(failure) if failure.is_unanswered() => cause(&failure),
            Err(failure) => {
                let why = format!("a trial job for {name} was refused: {}", cause(&failure));
                return Some(check.skipped(why));
            }
        };
        let fix = "If admission passed, see that a matcher runs, and that the queue reaches it at \
                   matcher.address or queue.matcher.";
        Some(check.failed(format!("{name} did not plan a trial job: {why}"), fix))
    };
    let led = Vec::from_iter(pools.iter().filter(|pool| pool.connected));
    if led.is_empty() {
        return vec![check.skipped("needs a pool with a leader")];
    }
    let faults = join_all(led.into_iter().map(ask)).await;
    let faults = faults.into_iter().flatten().collect();
    check.unless(faults, "a trial job was planned in each pool")
}

async fn starts(client: &Client) -> Result<Vec<Finding>, Failure> {
    let request = v1::ListJobsRequest {
        states: vec![JobState::Assumed.into()],
        page_size: STARTS_EXAMINED,
        ..v1::ListJobsRequest::default()
    };
    let page = client.call(request, async |mut to, it| to.list_jobs(it).await);
    let page = page.await?;
    let now = (page.read_time.and_then(moment)).map_or_else(Timestamp::now, |it| it.0);
    let stories = join_all(page.jobs.iter().map(|job| client.explain_job(job))).await;
    let (mut stuck, mut looping) = (Vec::new(), Vec::new());
    for (job, story) in page.jobs.iter().zip(stories) {
        let last = story?.transitions.pop();
        let last = last.filter(|step| step.to_state() == JobState::Assumed);
        let since = last.and_then(|step| moment(step.time?));
        if since.is_some_and(|it| now.duration_since(it.0).as_secs() > LONGEST_START_SECONDS) {
            stuck.push(job.id.to_string());
        } else if job.attempt >= MANY_ATTEMPTS {
            looping.push(job.id.to_string());
        }
    }
    let overdue = format!("been assumed for over {}", span(LONGEST_START_SECONDS));
    let kinds = [
        (stuck, &*overdue),
        (looping, "been sent back again and again"),
    ];
    let faults = kinds.into_iter().filter_map(|(ids, what)| {
        let fix = format!(
            "`sluice describe {}` has its history. The controller's log names any write that \
             Kubernetes refuses.",
            ids.first()?
        );
        let message = format!("these jobs have {what}: {}", few(&ids, MOST_NAMED));
        Some(Check::Starts.warning(message, fix))
    });
    Ok(Check::Starts.unless(faults.collect(), "no job is stuck in assumed"))
}
