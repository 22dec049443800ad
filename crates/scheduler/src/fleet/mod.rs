//! A pool's Kubernetes nodes as a graph, and the pods that hold room on them.

mod bookings;
mod eligibility;
mod holds;
mod labels;
mod node_reservations;
mod numa_nodes;
mod pod_terms;
mod scopes;

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{
    Demand, Labels, Namespace, Node, NodeName, PodAffinityTerm, PodShape, Resources, ServiceId,
};
use smallvec::SmallVec;

use crate::{
    Policy, Settings,
    graph::{Amounts, Graph, Set, VertexId},
};
pub(crate) use bookings::{Booking, Ending, Hold, Owner, Pod, Spot};
use bookings::{BookingId, Bookings};
use eligibility::Eligibilities;
pub(crate) use eligibility::{EligibilityId, SpreadScope, Tier};
use holds::Band;
use labels::Census;
pub(crate) use labels::{Key, Label, Postings};
use node_reservations::NodeReservations;
pub(crate) use node_reservations::{Access, ReservedNodes};
pub(crate) use numa_nodes::{NumaNeed, NumaNode, aligned};
pub(crate) use pod_terms::{AntiAffinityTerm, PodTerms};
use scopes::Scopes;
pub(crate) use scopes::{Load, Meter};

/// What is known of a vertex that stands for a node.
#[derive(Debug, Default)]
struct Host {
    /// Absent once the vertex is vacant, and for the vertices of levels and NUMA nodes.
    name: Option<NodeName>,
    /// Absent while pods name a node that is not in the pool.
    node: Option<Arc<Node>>,
    labels: Vec<(Key, Label)>,
    size: (u32, u32),
    band: Option<Band>,
    numa_nodes: Vec<NumaNode>,
    bookings: Vec<BookingId>,
    /// How many of `bookings` are of running jobs, have a guessed end, are reservations, and have
    /// host ports.
    jobs: i64,
    guesses: i64,
    promises: i64,
    with_ports: i64,
}

impl Host {
    fn domain(&self, key: Key) -> Option<Label> {
        let found = self.labels.iter().find(|label| label.0 == key);
        found.map(|label| label.1)
    }
}

/// A zone, a rack or the like.
#[derive(Debug)]
pub(crate) struct Group {
    key: Key,
    pub(crate) label: Label,
    pub(crate) nodes: Set,
}

/// A pool's nodes, and all that is booked on them.
#[derive(Debug)]
pub(crate) struct Fleet {
    pub(crate) graph: Graph,
    pub(crate) root: VertexId,
    pub(crate) policy: Policy,
    pub(crate) bookings: Bookings,
    pub(crate) scopes: Scopes,
    pub(crate) node_reservations: NodeReservations,
    /// The nodes with a reservation on them.
    pub(crate) promised: Set,
    /// The nodes with work whose end is only guessed.
    pub(crate) uncertain: Set,
    /// The nodes that have NUMA nodes.
    pub(crate) divided: Set,
    /// The nodes that everybody uses last.
    pub(crate) avoided: Set,
    /// Where `spread` starts to look, so that nodes of one band take turns.
    pub(crate) turn: VertexId,
    levels: Vec<Key>,
    groups: FxHashMap<VertexId, Group>,
    /// By parent and label.
    group_ids: FxHashMap<(VertexId, Label), VertexId>,
    hosts: Vec<Host>,
    by_name: FxHashMap<NodeName, VertexId>,
    by_label: Postings<VertexId>,
    /// Of the keys that some node has.
    censuses: FxHashMap<Key, Census>,
    /// Advances when a namespace's labels change, or the keys that nodes have. What a term says of
    /// a pod depends on nothing else.
    vocabulary: u64,
    nodes: Set,
    bands: BTreeMap<Band, Set>,
    eligibilities: Eligibilities,
    namespaces: FxHashMap<Namespace, Labels>,
    /// Vertices that may have neither a node nor a booking any more.
    departed: Vec<VertexId>,
    /// The pod that was made last. Like jobs arrive together, so the next can often share it.
    last_pod: Option<Arc<Pod>>,
}

impl Fleet {
    pub(crate) fn new(settings: &Settings) -> Self {
        let mut graph = Graph::default();
        Self {
            root: graph.add(None),
            graph,
            policy: settings.policy,
            bookings: Bookings::default(),
            scopes: Scopes::default(),
            node_reservations: NodeReservations::default(),
            promised: Set::default(),
            uncertain: Set::default(),
            divided: Set::default(),
            avoided: Set::default(),
            turn: 0,
            levels: settings.levels.iter().map(|key| Key::new(key)).collect(),
            groups: FxHashMap::default(),
            group_ids: FxHashMap::default(),
            hosts: Vec::new(),
            by_name: FxHashMap::default(),
            by_label: Postings::default(),
            censuses: FxHashMap::default(),
            vocabulary: 0,
            nodes: Set::default(),
            bands: BTreeMap::new(),
            eligibilities: Eligibilities::default(),
            namespaces: FxHashMap::default(),
            departed: Vec::new(),
            last_pod: None,
        }
    }

    /// The vertex for a name, whether or not such a node is in the pool.
    pub(crate) fn vertex(&mut self, name: &NodeName) -> VertexId {
        if let Some(&vertex) = self.by_name.get(name) {
            return vertex;
        }
        let vertex = self.graph.add(Some(self.root));
        if vertex >= self.hosts.len() {
            self.hosts.resize_with(vertex + 1, Host::default);
        }
        self.hosts[vertex].name = Some(name.clone());
        self.by_name.insert(name.clone(), vertex);
        vertex
    }

    /// Absent unless the node is in the pool.
    pub(crate) fn find(&self, name: &NodeName) -> Option<VertexId> {
        (self.by_name.get(name).copied()).filter(|&vertex| self.nodes.contains(vertex))
    }

    /// Puts or removes a node, and says whether that changed what fits where. Its bookings stay.
    pub(crate) fn set_node(&mut self, name: &NodeName, node: Option<Arc<Node>>) -> bool {
        let old = self.by_name.get(name).and_then(|&vertex| self.node(vertex));
        if old == node.as_deref() {
            return false;
        }
        let is_only_preference = old.zip(node.as_deref()).is_some_and(|(old, new)| {
            let avoided = new.avoided;
            old.avoided != avoided
                && Node {
                    avoided,
                    ..old.clone()
                } == *new
        });
        let vertex = self.vertex(name);
        (self.avoided).set(vertex, node.as_ref().is_some_and(|node| node.avoided));
        if is_only_preference {
            self.hosts[vertex].node = node;
            return false;
        }
        self.list(vertex, false);
        self.divide(vertex, node.as_deref());
        let capacity = node.as_ref().map(|node| self.amounts(&node.allocatable));
        (self.graph).set_capacity(vertex, &capacity.unwrap_or_default());
        let host = &mut self.hosts[vertex];
        host.labels = node
            .iter()
            .flat_map(|n| labels::hashed(&n.labels))
            .collect();
        host.size = node.as_deref().map(holds::size).unwrap_or_default();
        host.node = node;
        self.node_reservations.set(vertex, host.node.as_deref());
        if host.node.is_some() {
            self.scopes
                .set(vertex, &host.labels, !host.bookings.is_empty());
        } else {
            self.departed.push(vertex);
        }
        self.regroup(vertex);
        self.list(vertex, true);
        self.regrade(vertex);
        true
    }

    fn list(&mut self, vertex: VertexId, present: bool) {
        let host = &self.hosts[vertex];
        self.nodes.set(vertex, present && host.node.is_some());
        self.eligibilities.set(vertex, host, present);
        for &(key, label) in &host.labels {
            self.by_label.set(label, vertex, present);
            let is_first_or_last = self.by_label.of(label).len() == usize::from(present);
            let (census, sign) = (
                self.censuses.entry(key).or_default(),
                if present { 1 } else { -1 },
            );
            census.nodes = census.nodes.saturating_add_signed(sign);
            if is_first_or_last {
                census.domains = census.domains.saturating_add_signed(sign);
            }
            self.vocabulary += u64::from(census.nodes == usize::from(present));
            if census.nodes == 0 {
                self.censuses.remove(&key);
            }
        }
    }

    /// Moves a node beneath the groups that its labels name. A level that it lacks is left out.
    fn regroup(&mut self, node: VertexId) {
        let old: SmallVec<[_; 4]> = self.graph.ancestors(node).collect();
        for above in &old {
            (self.groups.entry(*above)).and_modify(|group| group.nodes.set(node, false));
        }
        let host = &self.hosts[node];
        let mut parent = self.root;
        for (key, label) in self
            .levels
            .iter()
            .filter_map(|&key| Some((key, host.domain(key)?)))
        {
            let known = self.group_ids.entry((parent, label));
            parent = *known.or_insert_with(|| self.graph.add(Some(parent)));
            let nodes = Set::default();
            let group = self
                .groups
                .entry(parent)
                .or_insert(Group { key, label, nodes });
            group.nodes.set(node, true);
        }
        self.graph.reparent(node, parent);
        for (&above, &parent) in old.iter().zip(old.iter().skip(1)) {
            if let Some(group) = self.groups.get(&above).filter(|g| g.nodes.is_empty()) {
                self.group_ids.remove(&(parent, group.label));
                self.groups.remove(&above);
                self.graph.remove(above);
            }
        }
    }

    /// Frees the vertices of nodes that have gone and that nothing names any more.
    pub(crate) fn forget_departed(&mut self) {
        while let Some(vertex) = self.departed.pop() {
            let host = &mut self.hosts[vertex];
            if host.node.is_none()
                && host.bookings.is_empty()
                && let Some(name) = host.name.take()
            {
                self.by_name.remove(&name);
                self.scopes.set(vertex, &[], false);
                self.graph.remove(vertex);
            }
        }
    }

    /// Says whether that changed anything.
    pub(crate) fn set_namespace(&mut self, name: Namespace, labels: Option<Labels>) -> bool {
        let old = match labels.clone() {
            Some(labels) => self.namespaces.insert(name, labels),
            None => self.namespaces.remove(&name),
        };
        self.vocabulary += u64::from(old != labels);
        old != labels
    }

    pub(crate) fn node(&self, vertex: VertexId) -> Option<&Node> {
        self.hosts.get(vertex)?.node.as_deref()
    }

    pub(crate) fn name(&self, vertex: VertexId) -> Option<&NodeName> {
        self.hosts.get(vertex)?.name.as_ref()
    }

    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn domain(&self, node: VertexId, key: Key) -> Option<Label> {
        self.hosts[node].domain(key)
    }

    pub(crate) fn census(&self, key: Key) -> Census {
        self.censuses.get(&key).copied().unwrap_or_default()
    }

    /// The nodes of each group that `node` is in, nearest first.
    pub(crate) fn neighbourhoods(&self, node: VertexId) -> impl Iterator<Item = &Set> {
        let groups = self.graph.ancestors(node);
        groups.filter_map(|above| Some(&self.groups.get(&above)?.nodes))
    }

    pub(crate) fn levels(&self) -> &[Key] {
        &self.levels
    }

    pub(crate) fn groups(&self, level: Key) -> impl Iterator<Item = (VertexId, &Group)> {
        let groups = self
            .groups
            .iter()
            .filter(move |(_, group)| group.key == level);
        groups.map(|(&vertex, group)| (vertex, group))
    }

    /// Emptiest first.
    pub(crate) fn bands(&self) -> impl DoubleEndedIterator<Item = &Set> {
        self.bands.values().filter(|nodes| !nodes.is_empty())
    }

    pub(crate) fn selects(&self, term: &PodAffinityTerm, pod: &Pod) -> bool {
        let in_namespace = |selector: &sluice_model::LabelSelector| {
            let labels = self.namespaces.get(&pod.namespace);
            selector.matches(labels.unwrap_or(&Labels::new()))
        };
        (term.namespaces.contains(&pod.namespace)
            || term.namespace_selector.as_ref().is_some_and(in_namespace))
            && (term.selector.as_ref()).is_some_and(|selector| selector.matches(&pod.shape.labels))
    }

    fn amounts(&mut self, resources: &Resources) -> Amounts {
        let named = resources.iter();
        (named.map(|(name, amount)| (self.graph.resource(name.as_str()), amount))).collect()
    }

    /// A pod of no job.
    pub(crate) fn pod(&mut self, shape: &Arc<PodShape>, namespace: &Namespace) -> Arc<Pod> {
        self.make_pod(shape, namespace, None, false)
    }

    /// The pod of a slot that a job wants.
    pub(crate) fn wanted_pod(&mut self, shape: &Arc<PodShape>, job: &Demand) -> Arc<Pod> {
        self.make_pod(shape, &job.namespace, job.spec.service, false)
    }

    /// The pod of a slot that a job holds.
    pub(crate) fn held_pod(&mut self, shape: &Arc<PodShape>, job: &Demand) -> Arc<Pod> {
        let is_leaving = job.leaving.len() >= job.held.len();
        self.make_pod(shape, &job.namespace, job.spec.service, is_leaving)
    }

    fn make_pod(
        &mut self,
        shape: &Arc<PodShape>,
        namespace: &Namespace,
        service: Option<ServiceId>,
        is_leaving: bool,
    ) -> Arc<Pod> {
        let is_like = |it: &&Arc<Pod>| {
            Arc::ptr_eq(&it.shape, shape)
                && (&it.namespace, it.service, it.is_leaving) == (namespace, service, is_leaving)
        };
        if let Some(pod) = self.last_pod.as_ref().filter(is_like) {
            return pod.clone();
        }
        let pod = Arc::new(Pod {
            request: self.amounts(&shape.request),
            numa: (shape.numa.as_ref()).map(|ask| Box::new(self.numa_need(&shape.request, ask))),
            pod_terms: PodTerms::of(
                shape,
                self.last_pod.as_ref().and_then(|it| it.pod_terms.as_ref()),
            ),
            service,
            is_leaving,
            shape: shape.clone(),
            namespace: namespace.clone(),
        });
        self.last_pod.insert(pod).clone()
    }
}
