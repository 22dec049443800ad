//! Kuscia's `TaskResourceGroup`: several parties' gangs, none of which binds until a quorum holds room.
//!
//! The controller makes each `TaskResource` a gang, and says when it is Reserved. Here, `decide` maps
//! a `group` and its `objects` to the next writes. All state is in those objects. Watches say only
//! which groups need a look: `api` reads afresh whatever a write rests on.

mod api;
mod decide;
mod group;
mod objects;
mod provide;
mod status;
#[cfg(test)]
mod tests;
mod write;

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use kube::Client;
use sluice_model::fair::Turns;
use sluice_runtime::explain;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    api::{Kuscia, Watched},
    decide::{Seen, decide, lapses, next_to_retry},
    group::{Group, Groups},
    objects::{Partners, Tasks},
    status::Phase,
    write::Write,
};

/// Deadlines are whole seconds.
const TICK: Duration = Duration::from_secs(1);
/// Lets changes that come together share a pass.
const BREATH: Duration = Duration::from_millis(50);
/// Lets a new leader take back any `Reserved` that stopped being true while nobody led.
const SETTLING: Duration = Duration::from_secs(2);
/// Between looks for replaced pods and TaskResources, once a group has had them all.
const RECHECK: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(20);
const GROUPS_AT_ONCE: usize = 8;
/// Any user can make TaskResources lapse, which must not keep groups, or other namespaces, waiting.
const LAPSES_PER_PASS: usize = 16;

/// It may write only while `leads` is true.
pub async fn run(client: Client, leads: watch::Receiver<bool>) -> Infallible {
    // A task of its own keeps it out of the way of binds.
    let mut task = JoinSet::new();
    task.spawn(serve(Kuscia { client, leads }));
    match task.join_next().await {
        Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        _ => std::future::pending().await,
    }
}

async fn serve(kuscia: Kuscia) {
    let (_watches, mut watched) = kuscia.watch();
    let mut leads = kuscia.leads.clone();
    while leads.wait_for(|leads| *leads).await.is_ok() {
        sleep(SETTLING).await;
        let mut pauses = HashMap::new();
        while *leads.borrow() {
            let cluster = watched.borrow_and_update().clone();
            if let Watched {
                groups: Some(groups),
                tasks: Some(tasks),
                partners: Some(partners),
            } = cluster
            {
                pass(&kuscia, &groups, &tasks, &partners, &mut pauses).await;
            }
            sleep(BREATH).await;
            timeout(TICK, watched.changed()).await.ok();
        }
    }
}

/// Spares the API server. Forgetting one costs only a look.
struct Pause {
    /// It ends at once if the group changes.
    version: String,
    until: Instant,
    /// Otherwise it holds back only the search for pods to link.
    after_failure: bool,
}

async fn pass(
    kuscia: &Kuscia,
    groups: &Groups,
    tasks: &Tasks,
    partners: &Partners,
    pauses: &mut HashMap<String, Pause>,
) {
    let (now, instant) = (sluice_runtime::now(), Instant::now());
    pauses.retain(|name, pause| {
        instant < pause.until
            && groups
                .get(name)
                .is_some_and(|it| it.version == pause.version)
    });
    let turn = next_to_retry(groups, partners, now);
    let mut looks = Vec::new();
    for group in groups.values().filter(|group| !group.is_settled()) {
        let has_turn = turn == Some(&group.name);
        let seen = Seen {
            tasks,
            pods: None,
            partners,
            has_turn,
            now,
        };
        let is_idle = decide(group, &seen).is_empty();
        let is_due = match pauses.get(&group.name) {
            Some(pause) => !is_idle && !pause.after_failure,
            None => {
                !is_idle
                    || matches!(
                        group.status.phase,
                        Phase::Creating | Phase::Reserving | Phase::Reserved
                    )
            }
        };
        if is_due {
            looks.push(look(kuscia, group, seen, is_idle));
        }
    }
    let mut looks = stream::iter(looks).buffer_unordered(GROUPS_AT_ONCE);
    while let Some(pause) = looks.next().await {
        pauses.extend(pause);
    }
    let mut lapsed = Turns::default();
    for (task, status) in lapses(groups, tasks, partners, now) {
        lapsed.push_back(task.id.0.as_str().into(), (task, status));
    }
    for (task, status) in (0..LAPSES_PER_PASS).map_while(|_| lapsed.pop(|_| true)) {
        if let Ok(Err(error)) = timeout(PATIENCE, kuscia.set_task_status(task, &status)).await
            && !api::is_overtaken(&error)
        {
            tracing::warn!(task = ?task.id, problem = explain(&error), "cannot fail a TaskResource");
        }
    }
}

async fn look(
    kuscia: &Kuscia,
    group: &Group,
    seen: Seen<'_>,
    with_pods: bool,
) -> Option<(String, Pause)> {
    let outcome = match timeout(PATIENCE, reconcile(kuscia, group, seen, with_pods)).await {
        Ok(Err(error)) if api::is_overtaken(&error) => return None,
        Ok(outcome) => outcome.map_err(|error| explain(&error)),
        Err(elapsed) => Err(elapsed.to_string()),
    };
    let span = match &outcome {
        Ok(Progress::Made) => return None,
        Ok(Progress::None) if group.status.phase == Phase::Reserving => RECHECK,
        Ok(Progress::None) => TICK,
        Err(problem) => {
            tracing::warn!(
                group = group.name,
                problem,
                "cannot reconcile a TaskResourceGroup"
            );
            TICK
        }
    };
    let pause = Pause {
        version: group.version.clone(),
        until: Instant::now() + span,
        after_failure: outcome.is_err(),
    };
    Some((group.name.clone(), pause))
}

enum Progress {
    Made,
    None,
}

async fn reconcile(
    kuscia: &Kuscia,
    group: &Group,
    seen: Seen<'_>,
    with_pods: bool,
) -> kube::Result<Progress> {
    let members = group.members(seen.partners);
    let pods = match with_pods {
        true => Some(kuscia.pods(&members).await?),
        false => None,
    };
    let tasks = kuscia.tasks(&members).await?;
    // So the group stood still while they were read, and they are of its present attempt.
    if !kuscia.is_current(group).await? {
        return Ok(Progress::Made);
    }
    let seen = Seen {
        tasks: &tasks,
        pods: pods.as_ref(),
        ..seen
    };
    let writes = decide(group, &seen);
    let mut failure = None;
    for write in &writes {
        // One party's trouble holds up no other's writes, but the group's status presumes them all.
        if failure.is_none() || !matches!(write, Write::Status(_)) {
            failure = failure.or(kuscia.write(group, write).await.err());
        }
    }
    let Some(error) = failure else {
        return Ok(if writes.is_empty() {
            Progress::None
        } else {
            Progress::Made
        });
    };
    if !api::is_overtaken(&error)
        && let Some(write) = decide::obstructed(group, &explain(&error), seen.now)
    {
        kuscia.write(group, &write).await?;
    }
    Err(error)
}
