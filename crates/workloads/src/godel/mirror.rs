//! The annotations in which Gödel shows how far a pod has got.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use serde_json::json;
use sluice_model::{Labels, NodeName, PoolName, Time};

const STATE: &str = "godel.bytedance.com/pod-state";
const SELECTED: &str = "godel.bytedance.com/selected-scheduler";
const FAILED: &str = "godel.bytedance.com/failed-schedulers";
const ASSUMED: &str = "godel.bytedance.com/assumed-node";
const NOMINATED: &str = "godel.bytedance.com/nominated-node";
const HANDLED: &str = "godel.bytedance.com/initial-handled-timestamp";
const ORDER: &str = "godel.bytedance.com/scheduled-index-in-scheduling-unit";
const ALL: [&str; 7] = [STATE, SELECTED, FAILED, ASSUMED, NOMINATED, HANDLED, ORDER];

pub(super) fn shown(meta: &ObjectMeta) -> Labels {
    let entry = |key| meta.annotations.as_ref()?.get_key_value(key);
    let entries = ALL.into_iter().filter_map(entry);
    entries.map(|(k, v)| (k.clone(), v.clone())).collect()
}

#[derive(Clone, Copy, Debug)]
pub enum PodState<'a> {
    Pending,
    Dispatched(&'a PoolName),
    Nominated(&'a PoolName, &'a NodeName),
    /// With its slot, if that is known. A pod that is bound stays so, as in Gödel.
    Assumed(&'a PoolName, &'a NodeName, Option<u32>),
}

/// What is true of one pod.
#[derive(Debug)]
pub struct View<'a> {
    pub state: PodState<'a>,
    /// Absent if it is not known.
    pub passed_over: Option<&'a [PoolName]>,
    pub created_at: Time,
}

impl View<'_> {
    /// The annotations to set, and with no value those to remove.
    pub fn corrections(&self, shown: &Labels) -> BTreeMap<&'static str, Option<String>> {
        let keep =
            |key, is_good: fn(&str) -> bool| shown.get(key).filter(|it| is_good(it)).cloned();
        let mut wanted = BTreeMap::from(ALL.map(|key| (key, None)));
        let (state, pool) = match self.state {
            PodState::Pending => ("pending", None),
            PodState::Dispatched(pool) => ("dispatched", Some(pool)),
            PodState::Nominated(pool, node) => {
                let nominated = json!({"node": node.as_str(), "victims": []});
                wanted.insert(NOMINATED, Some(nominated.to_string()));
                ("assumed", Some(pool))
            }
            PodState::Assumed(pool, node, slot) => {
                let written = || keep(ORDER, |text| text.parse::<u32>().is_ok());
                wanted.insert(ORDER, slot.map(|slot| slot.to_string()).or_else(written));
                wanted.insert(ASSUMED, Some(node.to_string()));
                ("assumed", Some(pool))
            }
        };
        let failed = match self.passed_over {
            Some(pools) => {
                let mut names: Vec<_> = pools.iter().map(PoolName::as_str).collect();
                names.sort_unstable();
                (!names.is_empty()).then(|| names.join(","))
            }
            None => keep(FAILED, |_| true),
        };
        let created = Timestamp::from_millisecond(self.created_at.0).unwrap_or_default();
        let handled = keep(HANDLED, |text| text.parse::<Timestamp>().is_ok());
        wanted.extend([
            (STATE, Some(state.into())),
            (SELECTED, pool.map(ToString::to_string)),
            (FAILED, failed),
            (HANDLED, handled.or_else(|| Some(format!("{created:.9}")))),
        ]);
        wanted.retain(|key, value| shown.get(*key) != value.as_ref());
        wanted
    }
}
