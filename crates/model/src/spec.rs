//! What a job asks for.

use std::{collections::BTreeSet, hash::Hash, hash::Hasher, sync::Arc, time::Duration};

use xxhash_rust::xxh3::Xxh3Default;

use crate::{
    HostPort, Labels, NodeName, NodeSelector, NumaAsk, PodAffinityTerm, PodUid, PoolName,
    PreemptionPolicy, PreferredNodes, PreferredPods, QueueName, QuotaCharge, Requirement,
    Resources, RoleId, ServiceId, SimilarityKey, Spread, Taint, Toleration, Trace,
};

/// Everything about a pod that bears on where it can run. It holds no `env` and no Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodShape {
    pub request: Resources,
    /// What other pods' affinity and spread rules select on.
    pub labels: Labels,
    /// All must match: `nodeSelector` is one, and required node affinity another.
    pub node_affinity: Vec<NodeSelector>,
    /// All must match. Apart from `node_affinity` because topology spread ignores these.
    pub volume_affinity: Vec<NodeSelector>,
    pub preferred_nodes: Vec<PreferredNodes>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub affinity: Vec<PodAffinityTerm>,
    pub anti_affinity: Vec<PodAffinityTerm>,
    /// Its `DoNotSchedule` constraints.
    pub spread: Vec<Spread>,
    pub preferred_pods: Vec<PreferredPods>,
    /// Its `ScheduleAnyway` constraints.
    pub preferred_spread: Vec<Spread>,
    pub numa: Option<NumaAsk>,
}

impl PodShape {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let mut tolerations = self.tolerations.iter();
        tolerations.any(|toleration| toleration.covers(&taint.key, &taint.value, taint.effect))
    }

    /// Equal shapes get equal ids within one build. Nothing relies on more than that.
    pub fn role_id(&self) -> RoleId {
        let mut hasher = Xxh3Default::new();
        self.hash(&mut hasher);
        RoleId(hasher.finish())
    }

    /// Whether the two ask the same of a node. Preferences do not count, and neither do labels
    /// that their own rules do not test.
    pub fn asks_the_same_as(&self, other: &Self) -> bool {
        self.needs() == other.needs()
    }

    /// Whether room that was planned for `planned` will do, on a node that accepts this shape.
    /// What claims demand may have changed, as it does whenever another pod takes a volume.
    pub fn fits_room_for(&self, planned: &Self) -> bool {
        let mut amounts = self.request.iter();
        amounts.all(|(name, amount)| amount <= planned.request.get(name.as_str()))
            && self.needs().1 == planned.needs().1
    }

    /// Whether one of its own affinity or spread rules, required or preferred, tests this label.
    pub fn selects_on(&self, key: &str) -> bool {
        let terms = self.preferred_pods.iter().map(|it| &it.term.selector);
        let spread = self.preferred_spread.iter().map(|rule| &rule.selector);
        let preferred = terms.chain(spread).flatten().flat_map(|it| &it.0);
        (self.required_tests().chain(preferred)).any(|test| test.key == key)
    }

    fn required_tests(&self) -> impl Iterator<Item = &Requirement> {
        let terms = self.affinity.iter().chain(&self.anti_affinity);
        let spread = self.spread.iter().map(|rule| &rule.selector);
        let selectors = terms.map(|term| &term.selector).chain(spread);
        selectors.flatten().flat_map(|it| &it.0)
    }

    /// All that decides where it fits: what it takes from a node and its volumes, and then its rules.
    fn needs(&self) -> (impl Eq + Hash, impl Eq + Hash) {
        let Self {
            request,
            labels,
            node_affinity,
            volume_affinity,
            tolerations,
            host_ports,
            affinity,
            anti_affinity,
            spread,
            numa,
            // Preferences choose among the nodes where it fits, and rule none out.
            preferred_nodes: _,
            preferred_pods: _,
            preferred_spread: _,
        } = self;
        // Any other label, such as a Job's name, would make every job unlike every other.
        let tested: BTreeSet<_> = self.required_tests().map(|test| &test.key).collect();
        let labels = Vec::from_iter(labels.iter().filter(|(key, _)| tested.contains(key)));
        let rules = (
            labels,
            node_affinity,
            tolerations,
            host_ports,
            affinity,
            anti_affinity,
            spread,
            numa,
        );
        ((request, volume_affinity), rules)
    }
}

/// A count of identical pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    pub id: RoleId,
    pub shape: Arc<PodShape>,
    /// Slots wanted now. Zero for a role that is listed only because a pod or slot still has it.
    pub count: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Lifetime {
    /// Expected to end, but nobody said when. Never borrows room that is promised.
    #[default]
    Open,
    /// Told to stop this long after it starts.
    Limited(Duration),
    /// Part of a service. Nothing idles waiting for it to end.
    Permanent,
}

/// Node labels that keep a gang close together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Topology {
    /// The whole gang shares one value of each.
    pub required: Vec<String>,
    /// Coarse to fine. The tightest that fits is used.
    pub preferred: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobSpec {
    pub queue: QueueName,
    /// Neither the workload nor its namespace names a queue. `queue` is then `default` in a
    /// controller's report, and the queue service puts the right one in its place.
    pub queue_is_implied: bool,
    pub priority: i32,
    pub roles: Vec<Role>,
    /// How many pods must start together.
    pub minimum: u32,
    pub lifetime: Lifetime,
    /// How long its pods may take to stop once told to. Planned on top of a limit.
    pub grace: Duration,
    pub may_reserve: bool,
    pub topology: Topology,
    /// Where it may run, first choice first. Empty for any Kubernetes pool of its cluster.
    pub pools: Vec<PoolName>,
    pub preemption: PreemptionPolicy,
    /// `sluice.dev/hold`, which an operator's release overrides.
    pub hold: bool,
    /// The names of jobs in its namespace that must succeed first.
    pub after: Vec<String>,
    /// The user who created the workload, for accounting. Empty if unknown.
    pub submitter: String,
    /// A PodGroup's `minResources`. Once the job is admitted, whatever of this its slots do not use
    /// is kept for it, as an amount tied to no node.
    pub min_resources: Resources,
    /// Replaces the time that it has to start once placed, or to make its pods once admitted.
    pub start_timeout: Option<Duration>,
    pub trace: Option<Trace>,
    /// The placeholders that it owns. Each keeps a deleted pod's room for one of its pods, which
    /// goes there if it can.
    pub placeholders: Vec<PodUid>,
    /// Nodes to try before any others, whatever the policy, each for one pod.
    pub suggested_nodes: Vec<NodeName>,
    /// Its user has said that its pods need one another, so it is of no use below its minimum.
    /// A plain parallel Job has not, and its pods may be independent.
    pub is_gang: bool,
    /// Present if its pods are replicas of a service, with or without a time limit.
    pub service: Option<ServiceId>,
    /// What its minimum counts for in a ResourceQuota. Present only for a Job or a submitted job,
    /// whose pods are created after it is placed.
    pub quota_charge: Option<Box<QuotaCharge>>,
    /// The ways in which it is like other jobs, closest first. Its runtime is learned from theirs.
    pub similarity_keys: Vec<SimilarityKey>,
}

impl Default for JobSpec {
    fn default() -> Self {
        Self {
            queue: "default".into(),
            queue_is_implied: false,
            priority: 0,
            roles: Vec::new(),
            minimum: 1,
            lifetime: Lifetime::Open,
            grace: Duration::ZERO,
            may_reserve: true,
            topology: Topology::default(),
            pools: Vec::new(),
            preemption: PreemptionPolicy::default(),
            hold: false,
            after: Vec::new(),
            submitter: String::new(),
            min_resources: Resources::default(),
            start_timeout: None,
            trace: None,
            placeholders: Vec::new(),
            suggested_nodes: Vec::new(),
            is_gang: false,
            service: None,
            quota_charge: None,
            similarity_keys: Vec::new(),
        }
    }
}

impl JobSpec {
    /// Slots wanted now, over all roles.
    pub fn pods(&self) -> u32 {
        let counts = self.roles.iter().map(|role| role.count);
        counts.fold(0, u32::saturating_add)
    }

    pub fn role(&self, id: RoleId) -> Option<&Role> {
        self.roles.iter().find(|role| role.id == id)
    }

    /// Equal for jobs of one queue that fit, or fail to fit, in the same places at the same times.
    /// It is part of the key under which submitted jobs are stored.
    pub fn scheduling_key(&self) -> u64 {
        let Self {
            queue,
            roles,
            minimum,
            lifetime,
            grace,
            may_reserve,
            topology,
            pools,
            preemption,
            min_resources,
            placeholders,
            service,
            quota_charge,
            // It orders like jobs. A caller that needs them in one order adds it.
            priority: _,
            // These decide when a job joins a queue, and which. Only jobs that have are compared.
            queue_is_implied: _,
            hold: _,
            after: _,
            // These matter only once it has been placed.
            start_timeout: _,
            is_gang: _,
            // A preference, which rules no node out.
            suggested_nodes: _,
            // The scheduler adds the runtime that it predicts from these.
            similarity_keys: _,
            // These are only recorded.
            submitter: _,
            trace: _,
        } = self;
        let mut hasher = Xxh3Default::new();
        (queue, minimum, lifetime, grace, may_reserve).hash(&mut hasher);
        (topology, pools, preemption, min_resources, placeholders).hash(&mut hasher);
        // Which service it is bears only on where its replicas would rather be.
        (service.is_some(), quota_charge).hash(&mut hasher);
        // A role's id is a hash of its whole shape, preferences included.
        for Role {
            id: _,
            shape,
            count,
        } in roles
        {
            (count, shape.needs()).hash(&mut hasher);
        }
        hasher.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(shape: PodShape) -> JobSpec {
        let role = Role {
            id: shape.role_id(),
            shape: shape.into(),
            count: 2,
        };
        JobSpec {
            roles: vec![role],
            ..JobSpec::default()
        }
    }

    fn pod(millicores: u64, name: &str) -> PodShape {
        PodShape {
            request: Resources::from_iter([("cpu", millicores)]),
            labels: [("job-name".into(), name.into())].into(),
            ..PodShape::default()
        }
    }

    #[test]
    fn jobs_are_alike_unless_they_fit_in_different_places() {
        let key = job(pod(1000, "a")).scheduling_key();
        let anothers = JobSpec {
            submitter: "bob".into(),
            ..job(pod(1000, "b"))
        };
        assert_eq!(anothers.scheduling_key(), key);
        assert_ne!(job(pod(2000, "a")).scheduling_key(), key);
    }
}
