//! Writes down a namespace's history.

use std::{collections::BTreeMap, fmt::Debug, fs};

use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use sluice_checker::{Event, History, JobRecord, Object, SlotRecord, WORK_LABEL};
use tokio::{sync::watch, task::JoinSet};

use super::rig::Rig;
use crate::harness::{Output, Scope};

type Events = watch::Sender<BTreeMap<u64, Event>>;

pub(super) struct Recorder {
    pub(super) events: Events,
    watches: JoinSet<()>,
}

impl Recorder {
    /// Call it before the namespace has any pod, Job or node.
    pub(super) async fn start(t: &Scope) -> Self {
        let mut recorder = Self {
            events: Events::default(),
            watches: JoinSet::new(),
        };
        let now = t.pods().list(&ListParams::default()).await.unwrap();
        let now = now.metadata.resource_version.unwrap();
        recorder.follow(t.pods(), WORK_LABEL, &now, Object::pod);
        recorder.follow(t.jobs(), WORK_LABEL, &now, Object::job);
        recorder.follow(
            t.nodes(),
            &format!("test={}", t.namespace),
            &now,
            Object::node,
        );
        recorder
    }

    /// Never lists again, as an informer would: a gap is the end of it.
    fn follow<K>(&mut self, api: Api<K>, labels: &str, from: &str, read: fn(&K) -> Option<Object>)
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (events, mut version) = (self.events.clone(), from.to_owned());
        let params = WatchParams::default().labels(labels);
        self.watches.spawn(async move {
            loop {
                let mut changes = api.watch(&params, &version).await.unwrap().boxed();
                while let Some(change) = changes.try_next().await.unwrap() {
                    let (object, is_gone) = match change {
                        WatchEvent::Added(it) | WatchEvent::Modified(it) => (it, false),
                        WatchEvent::Deleted(it) => (it, true),
                        WatchEvent::Bookmark(_) => continue,
                        WatchEvent::Error(error) => panic!("the history has a gap: {error:?}"),
                    };
                    version = object.resource_version().unwrap();
                    let event = Event {
                        seen_at: jiff::Timestamp::now(),
                        object: read(&object).unwrap(),
                        is_gone,
                    };
                    events.send_modify(|all| drop(all.insert(version.parse().unwrap(), event)));
                }
            }
        });
    }

    /// Returns once every pod's and Job's present state has been recorded.
    async fn catch_up(&self, t: &Scope) {
        let all = ListParams::default();
        let pods = t.pods().list_metadata(&all).await.unwrap();
        let jobs = t.jobs().list_metadata(&all).await.unwrap();
        let latest = [
            (pods.iter().map(revision).max()),
            (jobs.iter().map(revision).max()),
        ];
        let is_recorded = |it| self.events.borrow().contains_key(it);
        let has_caught_up = async || latest.iter().flatten().all(is_recorded);
        t.eventually("the watches to catch up", has_caught_up).await;
    }

    /// Whether the database has `count` jobs or more, all closed. It is far cheaper than [`Self::read`].
    pub(super) async fn is_quiet(t: &Scope, count: usize) -> bool {
        let query =
            "select count(*) >= $2 and bool_and(closed) from sluice.jobs where namespace = $1";
        let query = sqlx::query_scalar(query).bind(&t.namespace);
        let answer = query.bind(count as i64).fetch_one(&t.database).await;
        answer.unwrap_or(false)
    }

    /// What the API server, Postgres and Slurm have to say of the namespace.
    pub(super) async fn read(&self, rig: &Rig, t: &Scope) -> sqlx::Result<History> {
        let jobs = sqlx::query_as(
            "select name, state::text, closed, reason_code || ': ' || reason_message as reason,
                    array(select concat_ws(' ', to_char(at at time zone 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.MSZ'),
                                           to_state, attempt, reason)
                          from sluice.transitions where job_id = id order by step) as steps
             from sluice.jobs where namespace = $1 order by name, id",
        );
        let slots = sqlx::query_as(
            "select name as work, node, pod_uid, slurm_id, released_at is not null as is_released
             from sluice.assignments join sluice.jobs on id = job_id
             where namespace = $1 order by name, serial",
        );
        let charged =
            "select distinct queue from sluice.holdings where amount > 0 and namespace = $1";
        let jobs = jobs.bind(&t.namespace).fetch_all(&t.database).await?;
        let jobs = jobs
            .into_iter()
            .map(|(name, state, closed, reason, steps)| JobRecord {
                name,
                state,
                closed,
                reason,
                steps,
            });
        let slots = slots.bind(&t.namespace).fetch_all(&t.database).await?;
        let slots = slots
            .into_iter()
            .map(|(work, node, pod_uid, slurm_id, is_released)| SlotRecord {
                work,
                node,
                pod_uid,
                slurm_id,
                is_released,
            });
        let charged_queues = sqlx::query_scalar(charged)
            .bind(&t.namespace)
            .fetch_all(&t.database)
            .await?;

        let lines = |text: String| Vec::from_iter(text.lines().map(String::from));
        let runs = fs::read_to_string(rig.disk.path().join(&t.namespace));
        let mut left_in_slurm = lines(Output::of(t.stack.command("squeue").arg("-h")).ok());
        let launches = fs::read_dir(t.stack.dir().join("slurm/bridge/launches")).unwrap();
        left_in_slurm.extend(launches.map(|it| it.unwrap().path().display().to_string()));

        self.catch_up(t).await;
        Ok(History {
            events: self.events.borrow().clone(),
            jobs: jobs.collect(),
            slots: slots.collect(),
            charged_queues,
            slurm_runs: lines(runs.unwrap_or_default()),
            left_in_slurm,
            ..History::default()
        })
    }

    pub(super) fn assert_gapless(&mut self) {
        assert!(self.watches.try_join_next().is_none(), "a watch has ended");
    }
}

fn revision(object: &impl ResourceExt) -> u64 {
    object.resource_version().unwrap().parse().unwrap()
}
