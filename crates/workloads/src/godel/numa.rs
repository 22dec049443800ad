//! Katalyst's NUMA keys, and the `micro-topology` that records a pod's NUMA nodes.

use serde_json::{Map, Value};
use sluice_model::{NumaAsk, NumaNodes, NumaSet, PodShape, ResourceName};

use super::Reader;
use crate::keys::values::is_label_key;

const MEMORY_ENHANCEMENT: &str = "katalyst.kubewharf.io/memory_enhancement";
const ALIGNED_RESOURCES: &str = "godel.bytedance.com/aligned-resources";
const ALWAYS_ALIGNED: [&str; 2] = [ResourceName::CPU, ResourceName::MEMORY];
const MOST_ALIGNED: usize = 16;

pub(super) fn ask(reader: &mut Reader) -> Option<NumaAsk> {
    let good = r#"a JSON object such as {"numa_binding": "true", "numa_exclusive": "false"}"#;
    let (is_bound, exclusive) = reader.read(MEMORY_ENHANCEMENT, good, |text| {
        let object: Map<String, Value> = serde_json::from_str(text).ok()?;
        let switch = |key, default| match object.get(key) {
            Some(value) => value.as_str()?.parse().ok(),
            None => Some(default),
        };
        switch("numa_binding", false).zip(switch("numa_exclusive", true))
    })?;
    let good = r#"up to 16 resource names separated by commas, such as "nvidia.com/gpu""#;
    let aligned = reader.read(ALIGNED_RESOURCES, good, aligned);
    is_bound.then(|| NumaAsk {
        exclusive,
        aligned: aligned.unwrap_or_else(|| vec!["nvidia.com/gpu".into()]),
    })
}

fn aligned(text: &str) -> Option<Vec<ResourceName>> {
    let mut names: Vec<_> = text.split(',').map(str::trim).collect();
    let is_good = names.len() <= MOST_ALIGNED && names.iter().all(|name| is_label_key(name));
    names.retain(|name| !ALWAYS_ALIGNED.contains(name));
    names.sort_unstable();
    names.dedup();
    is_good.then(|| names.into_iter().map(Into::into).collect())
}

pub(super) fn numa_nodes_in(micro_topology: &str) -> NumaSet {
    let number = |part: &str| part.split_once(':')?.0.trim().parse().ok();
    micro_topology.split(';').filter_map(number).collect()
}

/// Such as `0:cpu=4,memory=8Gi;1:cpu=4`: the request fills each of its NUMA nodes in turn.
pub fn micro_topology(
    shape: &PodShape,
    numa_nodes: NumaSet,
    offered: &NumaNodes,
) -> Option<String> {
    let last = numa_nodes.iter().last()?;
    let aligned = shape.numa.as_ref()?.aligned.iter().cloned();
    let names = ALWAYS_ALIGNED.map(ResourceName::from).into_iter();
    let mut left: Vec<_> = (names.chain(aligned))
        .map(|name| (shape.request.get(name.as_str()), name))
        .collect();
    let fill = |numa_node| {
        let take = |(left, name): &mut (u64, ResourceName)| {
            let room = offered
                .get(&numa_node)
                .map_or(0, |it| it.get(name.as_str()));
            let taken = if numa_node == last {
                *left
            } else {
                room.min(*left)
            };
            *left -= taken;
            (taken > 0).then(|| format!("{name}={}", name.show(taken)))
        };
        let amounts: Vec<_> = left.iter_mut().filter_map(take).collect();
        format!("{numa_node}:{}", amounts.join(","))
    };
    Some(numa_nodes.iter().map(fill).collect::<Vec<_>>().join(";"))
}
