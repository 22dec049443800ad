//! A rescheduler's Movement: the pods that it deletes, and where their replacements should go.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_model::{NodeName, PodUid};

use super::Marks;
use crate::keys::SCHEDULER_NAME;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Task {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub node: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
struct Owner {
    r#type: String,
    name: String,
    namespace: String,
    uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Recommendation {
    node: String,
    desired_pod_count: i64,
    actual_pods: Vec<Task>,
}

impl Recommendation {
    fn room(&self) -> usize {
        let desired = usize::try_from(self.desired_pod_count).unwrap_or(0);
        desired.saturating_sub(self.actual_pods.len())
    }
}

/// One owner's recommended nodes, and where its pods have gone so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MovingOwner {
    owner: Owner,
    recommended_nodes: Vec<Recommendation>,
    mismatched_tasks: Vec<Task>,
}

impl MovingOwner {
    pub fn namespace(&self) -> &str {
        &self.owner.namespace
    }

    /// Absent if its pods are those of one `request-template`.
    pub fn uid(&self) -> Option<&str> {
        (self.owner.r#type != "RequestTemplate").then_some(&self.owner.uid)
    }

    /// For a pod of its namespace.
    pub fn owns(&self, controller_uid: Option<&str>, marks: Option<&Marks>) -> bool {
        match self.uid() {
            Some(uid) => controller_uid == Some(uid),
            None => marks.is_some_and(|it| it.template.as_ref() == Some(&self.owner.name)),
        }
    }

    /// How many more pods each node should get.
    pub fn rooms(&self) -> Vec<(NodeName, usize)> {
        let nodes = self.recommended_nodes.iter();
        nodes
            .map(|it| (it.node.as_str().into(), it.room()))
            .collect()
    }

    pub fn recorded(&self) -> HashSet<PodUid> {
        let actual = self.recommended_nodes.iter().flat_map(|it| &it.actual_pods);
        let tasks = actual.chain(&self.mismatched_tasks);
        tasks.map(|task| task.uid.as_str().into()).collect()
    }

    pub fn record(&mut self, bound: Task) {
        let mut nodes = self.recommended_nodes.iter_mut();
        match nodes.find(|it| it.node == bound.node && it.room() > 0) {
            Some(node) => node.actual_pods.push(bound),
            None => self.mismatched_tasks.push(bound),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Movement {
    pub departing: HashSet<PodUid>,
    pub owners: Vec<MovingOwner>,
    notified: Vec<String>,
}

impl Movement {
    pub fn read(object: &Value) -> Self {
        let (spec, status) = (&object["spec"], &object["status"]);
        let deleted = Vec::<Task>::deserialize(&spec["deletedTasks"]).unwrap_or_default();
        Self {
            departing: deleted.into_iter().map(|task| task.uid.into()).collect(),
            owners: Vec::deserialize(&status["owners"]).unwrap_or_default(),
            notified: Vec::deserialize(&status["notifiedSchedulers"]).unwrap_or_default(),
        }
    }

    /// What to merge into its status for that to have these `owners`, unless it is right already.
    pub fn status(&self, owners: &[MovingOwner]) -> Option<Value> {
        let mut status = Value::Null;
        if !self.notified.iter().any(|name| name == SCHEDULER_NAME) {
            let others = self.notified.iter().map(String::as_str);
            status["notifiedSchedulers"] = others.chain([SCHEDULER_NAME]).collect();
        }
        if owners != self.owners {
            status["owners"] = json!(owners);
        }
        (!status.is_null()).then_some(status)
    }
}
