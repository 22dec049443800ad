//! One controller's watches. Each kind's events keep their order, and may lag behind other kinds'.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Namespace, Node, Pod},
};
use kube::api::DynamicObject;
use serde_json::Value;
use sluice_controller::{Input, Round, Watch, WatchEvent};
use tokio::{sync::mpsc, task::AbortHandle, time::sleep};

use super::Services;
use crate::{
    kubernetes::{ApiServer, Kind, Table, to_json},
    network::{Link, Lost, Network, Trouble},
    process::Process,
    shared::Shared,
};

const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Watches {
    feeds: Vec<Feed>,
    tasks: Vec<AbortHandle>,
}

/// The watch of one kind.
#[derive(Clone)]
struct Feed {
    watch: Shared<Watch<Value>>,
    api: ApiServer,
    network: Network,
    inputs: mpsc::UnboundedSender<Input>,
}

impl Watches {
    pub(super) fn start(
        services: &Services,
        process: &Process,
        watches: Vec<Watch<Value>>,
        inputs: &mpsc::UnboundedSender<Input>,
    ) -> Self {
        let feed = |watch| Feed {
            watch: Shared::new(watch),
            api: services.kubernetes.api.clone(),
            network: services.network.clone(),
            inputs: inputs.clone(),
        };
        let mut this = Self {
            feeds: watches.into_iter().map(feed).collect(),
            tasks: Vec::new(),
        };
        this.list(process);
        this
    }

    pub(super) fn relist(&mut self, process: &Process, round: Round) {
        self.tasks.drain(..).for_each(|task| task.abort());
        self.feeds
            .iter()
            .for_each(|feed| feed.watch.lock().relist(round));
        self.list(process);
    }

    fn list(&mut self, process: &Process) {
        for feed in self.feeds.clone() {
            let kind = feed.watch.lock().kind().kind;
            self.tasks.push(match kind {
                "Pod" => process.spawn(feed.follow::<Pod>(Link::PodWatch)),
                "Job" => process.spawn(feed.follow::<Job>(Link::JobWatch)),
                "Node" => process.spawn(feed.follow::<Node>(Link::NodeWatch)),
                "Namespace" => process.spawn(feed.follow::<Namespace>(Link::ApiServer)),
                "Queue" => process.spawn(feed.follow::<DynamicObject>(Link::ApiServer)),
                _ => {
                    feed.tell(WatchEvent::NotServed);
                    continue;
                }
            });
        }
    }
}

impl Feed {
    fn tell(&self, event: WatchEvent<&Value>) {
        for input in self.watch.lock().take_in(event) {
            self.inputs.send(input).ok();
        }
    }

    async fn follow<K: Kind>(self, link: Link) {
        let mut position = None;
        loop {
            let outcome = match position {
                None => self.list::<K>().await.map(Some),
                Some(position) => self.next_changes::<K>(link, position).await,
            };
            match outcome {
                Ok(next) => position = next,
                Err(Lost) => sleep(RETRY).await,
            }
        }
    }

    /// Returns the position from which to watch.
    async fn list<K: Kind>(&self) -> Result<usize, Lost> {
        self.network.cross(Link::ApiServer).await?;
        let (objects, position) = (
            self.api.list(|_: &K| true),
            self.api.read(Table::<K>::position),
        );
        self.network.answer(Link::ApiServer).await?;
        self.tell(WatchEvent::ListBegan);
        objects
            .iter()
            .for_each(|it| self.tell(WatchEvent::Put(&to_json(it))));
        self.tell(WatchEvent::ListEnded);
        Ok(position)
    }

    /// Returns the next position, or nothing if the watch has expired.
    async fn next_changes<K: Kind>(
        &self,
        link: Link,
        position: usize,
    ) -> Result<Option<usize>, Lost> {
        while self.api.read(Table::<K>::position) == position {
            self.api.changed().await;
        }
        self.network.clear(link).await?;
        let changes: Option<Vec<(Arc<Value>, bool)>> = self.api.read(|table: &Table<K>| {
            let changes = table.changes_from(position)?.iter();
            Some(
                changes
                    .map(|it| (it.json.clone(), it.is_deletion))
                    .collect(),
            )
        });
        self.network.cross(Link::ApiServer).await?;
        for (object, is_deletion) in changes.iter().flatten() {
            for _ in 0..=u8::from(self.network.hits(link, Trouble::Repeat)) {
                self.tell(if *is_deletion {
                    WatchEvent::Deleted(object)
                } else {
                    WatchEvent::Put(object)
                });
            }
        }
        Ok(changes.map(|it| position + it.len()))
    }
}
