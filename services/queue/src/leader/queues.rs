//! Mirrors the home cluster's Queue resources: their specs into the database, where every leader
//! reads them, and their statuses back to the controller.

use std::{collections::BTreeMap, mem};

use sluice_model::{InventoryChange, QueueName, QueueStatus};

use crate::{
    cluster::Cluster,
    term::{Error, Lease, Specs},
};

pub(super) struct QueueMirror {
    /// The Queue resources. Absent unless this is the home cluster.
    definitions: Option<Specs>,
    are_written: bool,
    /// As last worked out.
    statuses: BTreeMap<QueueName, QueueStatus>,
    /// Those that the controller has yet to be sent.
    changed_statuses: Vec<QueueStatus>,
}

impl QueueMirror {
    pub(super) fn new(is_home: bool) -> Self {
        Self {
            definitions: is_home.then(Specs::new),
            are_written: false,
            statuses: BTreeMap::new(),
            changed_statuses: Vec::new(),
        }
    }

    /// Keeps a change to the queues, which reaches the working copy through the database, and
    /// hands back any other.
    pub(super) fn intercept(&mut self, change: InventoryChange) -> Option<InventoryChange> {
        let (name, spec) = match change {
            InventoryChange::PutQueue(spec) => (spec.name.clone(), Some(spec)),
            InventoryChange::RemoveQueue(name) => (name, None),
            other => return Some(other),
        };
        let definitions = self.definitions.as_mut()?;
        self.statuses.remove(&name);
        match spec {
            Some(spec) => definitions.insert(name, spec),
            None => definitions.remove(&name),
        };
        self.are_written = false;
        None
    }

    pub(super) fn has_unwritten_definitions(&self) -> bool {
        self.definitions.is_some() && !self.are_written
    }

    pub(super) async fn write_definitions(&mut self, lease: &dyn Lease) -> Result<(), Error> {
        if let Some(definitions) = &self.definitions
            && !mem::replace(&mut self.are_written, true)
        {
            lease.put_queues(definitions).await?;
        }
        Ok(())
    }

    pub(super) async fn update_statuses(
        &mut self,
        cluster: &Cluster,
        lease: &dyn Lease,
    ) -> Result<(), Error> {
        if self.definitions.is_some() {
            let statuses = cluster.statuses(&lease.backlog().await?);
            let changed =
                (statuses.iter()).filter(|&(name, it)| self.statuses.get(name) != Some(it));
            (self.changed_statuses).extend(changed.map(|(_, status)| status.clone()));
            self.statuses = statuses;
        }
        Ok(())
    }

    pub(super) fn take_changed_statuses(&mut self) -> Vec<QueueStatus> {
        mem::take(&mut self.changed_statuses)
    }
}
