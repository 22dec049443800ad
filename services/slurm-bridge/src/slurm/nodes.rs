//! Whether a job that Slurm finds no nodes for now could ever have some.

/// One line for each node of a partition.
pub(super) const FORMAT: &str = "NodeList:|,StateLong:|,Disk:|,Features:";
/// The states in which a node counts for `sbatch --test-only`.
const IN_SERVICE: [&str; 4] = ["allocated", "idle", "mixed", "planned"];

struct Node {
    state: String,
    disk_mebibytes: u64,
    features: Vec<String>,
}

/// All the nodes of one partition.
pub(crate) struct Nodes {
    nodes: Vec<Node>,
    may_be_reserved: bool,
}

impl Nodes {
    pub(super) fn parse(printed: &str, may_be_reserved: bool) -> Option<Self> {
        let node = |line: &str| {
            let [_, state, disk, features] = Vec::from_iter(line.split('|').map(str::trim))[..]
            else {
                return None;
            };
            Some(Node {
                state: state.to_owned(),
                disk_mebibytes: disk.parse().ok()?,
                features: features.split(',').map(str::to_owned).collect(),
            })
        };
        let nodes: Vec<_> = printed.lines().map(node).collect::<Option<_>>()?;
        (!nodes.is_empty()).then_some(Self {
            nodes,
            may_be_reserved,
        })
    }

    /// Whether Slurm has considered them all, so that waiting would bring no other.
    pub(crate) fn are_all_in_service(&self) -> bool {
        !self.may_be_reserved
            && self
                .nodes
                .iter()
                .all(|it| IN_SERVICE.contains(&it.state.as_str()))
    }

    /// Whether none has the disk of this `--tmp`, such as `10G`.
    pub(crate) fn lack_disk(&self, size: &str) -> bool {
        let digits = size.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = match size[digits.len()..]
            .to_ascii_uppercase()
            .trim_end_matches('B')
        {
            "" | "M" => 1,
            "G" => 1 << 10,
            "T" => 1 << 20,
            _ => return false,
        };
        let wanted = digits
            .parse()
            .map_or(0, |number: u64| number.saturating_mul(unit));
        self.nodes.iter().all(|node| node.disk_mebibytes < wanted)
    }

    /// Whether none meets this `--constraint`. Only such as `a&b` and `a|b` are judged.
    pub(crate) fn lack_features(&self, constraint: &str) -> bool {
        let is_name = |name: &str| {
            name.chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        let has = |node: &Node, name: &str| node.features.iter().any(|it| it == name);
        let (all, any) = (constraint.split('&'), constraint.split('|'));
        let mut nodes = self.nodes.iter();
        match all.clone().all(is_name) {
            true => !nodes.any(|node| all.clone().all(|name| has(node, name))),
            false => {
                any.clone().all(is_name)
                    && !nodes.any(|node| any.clone().any(|name| has(node, name)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_is_out_of_service_counts_for_what_it_has() {
        let nodes = Nodes::parse("n1|idle|0|a,b\nn2|drained|2048|c\n", false).unwrap();
        assert!(!nodes.are_all_in_service());
        let lacks = ["2G", "2049", "1tb", "1K", "x"].map(|size| nodes.lack_disk(size));
        assert_eq!(lacks, [false, true, true, false, false]);
        let lacks = ["c", "a&b", "a&c", "c|d", "d|e", "[d*2]"].map(|it| nodes.lack_features(it));
        assert_eq!(lacks, [false, false, true, false, true, false]);
        let is_whole = |reserved| {
            Nodes::parse("n1|mixed|0|(null)\n", reserved)
                .unwrap()
                .are_all_in_service()
        };
        assert_eq!([false, true].map(is_whole), [true, false]);
    }
}
