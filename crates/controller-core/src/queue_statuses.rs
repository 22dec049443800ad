//! The status of each Queue object, which repeats what the queue service says of it.

use std::{collections::VecDeque, time::Duration};

use serde_json::Value;
use sluice_model::fair::Slots;
use sluice_model::{Namespace, QueueName, QueueStatus};
use sluice_workloads::{ObjectKind, queue};

use crate::{
    dirty::Update,
    inventory::Inventory,
    request::{Call, StatusWrite},
    tables::{Map, Set},
    time::{Instant, Timers},
};

/// The least time between two writes of one Queue's status.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct QueueStatuses {
    /// What the queue service has said on this stream.
    heard: Map<QueueName, QueueStatus>,
    /// Queues whose status may be out of date. Each is in `unchecked` or `rechecks`.
    dirty: Set<QueueName>,
    unchecked: VecDeque<QueueName>,
    rechecks: Timers<QueueName>,
}

impl QueueStatuses {
    pub(crate) fn update(&mut self, update: &Update) {
        match update {
            Update::StreamOpened => self.heard.clear(),
            Update::Queue(name) => self.mark_dirty(name),
            _ => {}
        }
    }

    pub(crate) fn hear(&mut self, status: QueueStatus) {
        self.mark_dirty(&status.queue);
        self.heard.insert(status.queue.clone(), status);
    }

    fn mark_dirty(&mut self, name: &QueueName) {
        if self.dirty.insert(name.clone()) {
            self.unchecked.push_back(name.clone());
        }
    }

    fn new_status(&self, name: &QueueName, inventory: &Inventory) -> Option<Value> {
        let (queue, heard) = (inventory.queue(name)?, self.heard.get(name)?);
        let status = queue::status(&queue.spec, heard, queue.generation);
        (status != queue.status).then_some(status)
    }

    pub(crate) fn next_write_due(&self, now: Instant) -> Option<Instant> {
        self.unchecked.front().map(|_| now).or(self.rechecks.due())
    }

    /// A status to write. It comes up again until the watch shows it.
    pub(crate) fn next_write(
        &mut self,
        slots: &Slots,
        inventory: &Inventory,
        now: Instant,
    ) -> Option<StatusWrite> {
        let cluster = Some(Namespace::default()).filter(|it| slots.admit(it))?;
        self.unchecked
            .extend(std::iter::from_fn(|| self.rechecks.pop(now)));
        while let Some(name) = self.unchecked.pop_front() {
            if let Some(status) = self.new_status(&name, inventory) {
                let call = Call::ReplaceStatus(ObjectKind::QUEUE, name.as_str().into(), status);
                self.rechecks.set(now + INTERVAL, name);
                return Some(StatusWrite::new(&cluster, call));
            }
            self.dirty.remove(&name);
        }
        None
    }
}
