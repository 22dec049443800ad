//! What `sinfo` prints.

use std::collections::BTreeMap;

use sluice_model::Resources;
use sluice_proto::internal::{self, PartitionState};

use super::parse_duration;
use crate::layout::{MIB, Size};

/// One line for each node of each partition. Without the node's name, like lines would be merged.
pub(super) const FORMAT: &str = "PartitionName:|,Available:|,Time:|,DefaultTime:|,Size:|,NodeList:|,StateLong:|,CPUs:|,Memory:|,Gres:";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Partition {
    pub(crate) name: String,
    pub(crate) pool: String,
    state: PartitionState,
    longest_seconds: Option<u64>,
    default_seconds: Option<u64>,
    most_nodes_of_a_job: usize,
    usable: Vec<Size>,
    unusable: Vec<Size>,
}

impl Partition {
    /// The limit of a job that states none.
    pub(crate) fn usual_limit(&self) -> Option<u64> {
        self.default_seconds.or(self.longest_seconds)
    }

    /// The nodes that one job could have: now, and once all are back.
    pub(crate) fn node_sets(&self) -> [Vec<Size>; 2] {
        let all = [self.usable.as_slice(), &self.unusable].concat();
        [self.usable.clone(), all].map(|mut nodes| {
            nodes.sort_by(|a, b| b.cmp(a));
            nodes.truncate(self.most_nodes_of_a_job);
            nodes
        })
    }
}

impl From<&Partition> for internal::Partition {
    fn from(partition: &Partition) -> Self {
        let fold = |nodes: &[Size], combine: fn(u64, u64) -> u64| {
            let merge = |all: Size, node: &Size| all.merge(*node, combine);
            let size = nodes.iter().fold(Size::default(), merge);
            let resources = Resources::from_iter([
                ("cpu", size.cpus.saturating_mul(1000)),
                ("memory", size.mebibytes.saturating_mul(MIB)),
                ("nvidia.com/gpu", size.gpus),
            ]);
            Some((&resources).into())
        };
        let usable = partition.usable.as_slice();
        Self {
            name: partition.name.clone(),
            pool: partition.pool.clone(),
            available: partition.state == PartitionState::Up && !usable.is_empty(),
            state: partition.state.into(),
            total: fold(usable, u64::saturating_add),
            largest_node: fold(&[usable, &partition.unusable].concat(), u64::max),
            nodes: usable.len().try_into().unwrap_or(u32::MAX),
            time_limit_seconds: partition.longest_seconds,
        }
    }
}

/// A partition's name as a DNS label.
pub(crate) fn pool_name(partition: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let label: String = partition.chars().map(plain).take(63).collect();
    label.trim_matches('-').to_ascii_lowercase()
}

pub(super) fn parse(
    printed: &str,
    pools: &BTreeMap<String, String>,
) -> Result<Vec<Partition>, String> {
    let mut partitions = BTreeMap::new();
    for line in printed.lines().filter(|line| !line.trim().is_empty()) {
        add_node(&mut partitions, line).ok_or_else(|| format!("sinfo printed {line:?}"))?;
    }
    let mut offered: Vec<Partition> = Vec::new();
    for mut partition in partitions.into_values() {
        let derived = &partition.pool;
        let is_taken = || {
            pools.values().any(|pool| pool == derived) || offered.iter().any(|p| p.pool == *derived)
        };
        match pools.get(&partition.name) {
            Some(pool) => partition.pool.clone_from(pool),
            None if derived.is_empty() || is_taken() => continue,
            None => {}
        }
        offered.push(partition);
    }
    Ok(offered)
}

fn add_node(partitions: &mut BTreeMap<String, Partition>, line: &str) -> Option<()> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [
        name,
        up,
        longest,
        default,
        size,
        _,
        state,
        cpus,
        memory,
        gres,
    ] = fields[..]
    else {
        return None;
    };
    let most_nodes = size.rsplit('-').next().and_then(|most| most.parse().ok());
    let partition = partitions.entry(name.to_owned()).or_insert(Partition {
        name: name.to_owned(),
        pool: pool_name(name),
        state: match up {
            "up" => PartitionState::Up,
            "drain" => PartitionState::Drained,
            "inact" | "inactive" => PartitionState::Inactive,
            "down" => PartitionState::Down,
            _ => PartitionState::Unspecified,
        },
        longest_seconds: parse_duration(longest),
        default_seconds: parse_duration(default),
        most_nodes_of_a_job: most_nodes.unwrap_or(usize::MAX),
        usable: Vec::new(),
        unusable: Vec::new(),
    });
    let node = Size {
        gpus: count_gpus(gres),
        cpus: cpus.trim_end_matches('+').parse().ok()?,
        mebibytes: memory.trim_end_matches('+').parse().ok()?,
    };
    match is_usable(state) {
        true => partition.usable.push(node),
        false => partition.unusable.push(node),
    }
    Some(())
}

/// A node that is powered down to save energy still counts. A star means that it is not answering.
fn is_usable(state: &str) -> bool {
    let out = ["down", "drain", "fail", "future", "inval", "maint"];
    !state.contains('*') && !out.iter().any(|word| state.starts_with(word))
}

/// From a list such as `gpu:a100:4(S:0,1),gpu:2,mps:100`.
fn count_gpus(gres: &str) -> u64 {
    let count = |entry: &str| -> Option<u64> {
        let entry = entry.strip_prefix("gpu:")?.split('(').next()?;
        entry.rsplit(':').next()?.parse().ok()
    };
    let counts = gres.split(',').filter_map(count);
    counts.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_counts_usable_nodes_and_the_largest_counts_all() {
        let printed = "GPU_a|up|2-00:00:00|n/a|1-infinite|g1|mixed|8|1024|gpu:a100:4(S:0,1),gpu:2\n\
                       GPU_a|up|2-00:00:00|n/a|1-infinite|g2|drained|64|512|(null)\n\
                       GPU_a|up|2-00:00:00|n/a|1-infinite|g3|idle~|8|512|mps:100\n\
                       batch|down|infinite|n/a|1|n1|idle|4|4096|(null)\n";
        let pools = BTreeMap::from([("batch".to_owned(), "slurm".to_owned())]);
        let partitions = parse(printed, &pools).unwrap();
        let [gpu, batch] = [&partitions[0], &partitions[1]].map(internal::Partition::from);
        assert_eq!((gpu.pool.as_str(), gpu.nodes), ("gpu-a", 2));
        assert_eq!(gpu.time_limit_seconds, Some(172_800));
        let total = gpu.total.unwrap().amounts;
        assert_eq!((total["cpu"], total["nvidia.com/gpu"]), (16_000, 6));
        assert_eq!(gpu.largest_node.unwrap().amounts["cpu"], 64_000);
        assert_eq!((batch.pool.as_str(), batch.available), ("slurm", false));
    }

    #[test]
    fn fuzz_sinfo() {
        let printed = "GPU_a|up|2-00:00:00|n/a|1-2|g1|mixed|8+|1024|gpu:a100:4(S:0,1),gpu:2\n\
                       GPU_a|up|infinite|10|1-infinite|g2|idle|64|512|(null)\n";
        sluice_fuzz::text(&[printed], |text| {
            let partitions = parse(text, &BTreeMap::new()).unwrap_or_default();
            for partition in &partitions {
                let pool = internal::Partition::from(partition).pool;
                assert!((1..=63).contains(&pool.len()) && pool == pool_name(&pool));
                partition.node_sets();
            }
            !partitions.is_empty()
        });
    }
}
