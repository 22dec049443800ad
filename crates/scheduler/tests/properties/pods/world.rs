//! A cluster and a queue around a `Scheduler`, which check every plan before they commit it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, Lifetime, Node, NodeName, Placement, PodShape,
    PodUid, RoleId, Start, Time, UnmanagedPod, Wait,
};
use sluice_scheduler::{Scheduler, Settings};

use super::{
    random::{Machine, NAMESPACES, Request, Template, node_name},
    rules::{Gang, Pod, Snapshot},
};

/// Numbers that pick a job wrap around those that there are.
#[derive(Clone, Debug)]
pub(super) enum Event {
    Submit(Request),
    /// A job is deleted, or ends early.
    End(usize),
    /// A running job's slot goes back to the queue.
    Displace(usize),
    /// A running job goes back whole, and keeps its age.
    Requeue(usize),
    Pass {
        seconds: u64,
    },
    PutNode(usize, Machine),
    RemoveNode(usize),
    PutUnmanagedPod {
        uid: u8,
        node: usize,
        pod: Template,
        terminating: bool,
    },
    RemoveUnmanagedPod(u8),
}

pub(super) struct World {
    scheduler: Scheduler,
    pub(super) now: Time,
    wake_at: Option<Time>,
    nodes: BTreeMap<NodeName, Node>,
    unmanaged_pods: BTreeMap<PodUid, UnmanagedPod>,
    pub(super) jobs: BTreeMap<JobId, Demand>,
    /// The last that was heard of each waiting job.
    pub(super) waits: BTreeMap<JobId, Wait>,
    /// When each job first started, ended jobs included.
    pub(super) starts: BTreeMap<JobId, Time>,
    submitted: i64,
}

impl World {
    pub(super) fn new(settings: Settings, machines: &[Machine]) -> Self {
        let mut world = Self {
            scheduler: Scheduler::new(settings),
            now: Time(0),
            wake_at: None,
            nodes: BTreeMap::new(),
            unmanaged_pods: BTreeMap::new(),
            jobs: BTreeMap::new(),
            waits: BTreeMap::new(),
            starts: BTreeMap::new(),
            submitted: 0,
        };
        for name in NAMESPACES {
            world.tell(InventoryChange::PutNamespace(name.into(), BTreeMap::new()));
        }
        for (number, machine) in machines.iter().enumerate() {
            world.put_node(machine.node(number));
        }
        world
    }

    /// Lets the event happen, and calls `check` after each plan that it leads to.
    pub(super) fn step(&mut self, event: &Event, check: &mut impl FnMut(&Self)) {
        match event {
            Event::Submit(request) => self.submit(request),
            Event::End(pick) => self.end(self.pick(*pick)),
            Event::Displace(pick) => self.displace(self.pick(*pick)),
            Event::Requeue(pick) => self.requeue(self.pick(*pick)),
            Event::Pass { seconds } => self.pass(self.now + Duration::from_secs(*seconds), check),
            Event::PutNode(number, machine) => self.put_node(machine.node(*number)),
            Event::RemoveNode(number) => {
                self.nodes.remove(&node_name(*number));
                self.tell(InventoryChange::RemoveNode(node_name(*number)));
            }
            Event::PutUnmanagedPod {
                uid,
                node,
                pod,
                terminating,
            } => {
                let unmanaged_pod = UnmanagedPod {
                    queue: None,
                    numa_nodes: Default::default(),
                    placeholder: Default::default(),
                    uid: uid.to_string().into(),
                    namespace: NAMESPACES[0].into(),
                    node: node_name(*node),
                    shape: pod.shape(NAMESPACES[0]),
                    terminating: *terminating,
                };
                self.unmanaged_pods
                    .insert(unmanaged_pod.uid.clone(), unmanaged_pod.clone());
                self.tell(InventoryChange::PutUnmanagedPod(unmanaged_pod));
            }
            Event::RemoveUnmanagedPod(uid) => {
                self.unmanaged_pods.remove(uid.to_string().as_str());
                self.tell(InventoryChange::RemoveUnmanagedPod(uid.to_string().into()));
            }
        }
        self.plan(check);
    }

    /// Ends running jobs one by one, until nothing runs and nothing more starts.
    pub(super) fn drain(&mut self, check: &mut impl FnMut(&Self)) {
        while let Some(job) = self.jobs.values().find(|job| job.started_at.is_some()) {
            self.end(Some(job.id));
            self.plan(check);
        }
    }

    /// In order of rank.
    pub(super) fn waiting(&self) -> Vec<&Demand> {
        let mut waiting = Vec::from_iter(self.jobs.values().filter(|job| !job.wanted.is_empty()));
        waiting.sort_by_key(|job| (-job.spec.priority, job.id));
        waiting
    }

    /// Whether the job's minimum fits beside the unmanaged pods and those jobs that `stay`.
    pub(super) fn has_room(&self, job: &Demand, stay: impl Fn(&Demand) -> bool) -> bool {
        let pods = |&(role, count)| vec![shape(job, role); count as usize];
        self.snapshot(stay).has_room(&Gang {
            namespace: &job.namespace,
            shapes: job.wanted.iter().flat_map(pods).collect(),
            minimum: job.minimum as usize,
            same_value_of: &job.spec.topology.required,
            held: job.held.iter().map(|slot| &slot.node).collect(),
        })
    }

    fn snapshot(&self, stay: impl Fn(&Demand) -> bool) -> Snapshot<'_> {
        let unmanaged_pods = self.unmanaged_pods.values().map(|unmanaged_pod| Pod {
            namespace: &unmanaged_pod.namespace,
            shape: &unmanaged_pod.shape,
            node: &unmanaged_pod.node,
            terminating: unmanaged_pod.terminating,
        });
        let jobs = self.jobs.values().filter(|job| stay(job));
        Snapshot {
            nodes: &self.nodes,
            pods: unmanaged_pods
                .chain(jobs.flat_map(|job| pods(job, &job.held)))
                .collect(),
        }
    }

    fn plan(&mut self, check: &mut impl FnMut(&Self)) {
        let plan = self.scheduler.plan(self.now);
        assert!(
            plan.wake_at.is_none_or(|at| at > self.now),
            "{plan:?} wakes in the past"
        );
        self.wake_at = plan.wake_at;
        let waits = self.scheduler.explain(self.now);
        for start in &plan.starts {
            self.verify(start);
            self.commit(start);
        }
        self.waits
            .extend(waits.into_iter().map(|wait| (wait.job, wait)));
        // Like the queue, plan again after telling the scheduler what was committed.
        if !plan.starts.is_empty() {
            return self.plan(check);
        }
        for job in self.waiting() {
            let reason = self.waits.get(&job.id).map(|wait| wait.reason.message());
            assert!(
                reason.is_some_and(|text| !text.is_empty()),
                "job {} has no reason",
                job.id
            );
        }
        check(self);
    }

    fn verify(&self, start: &Start) {
        let job = &self.jobs[&start.job];
        assert_eq!(start.attempt, job.attempt);
        assert!(
            start.placements.len() >= job.minimum.max(1) as usize,
            "{start:?} splits a gang"
        );
        let new = Vec::from_iter(pods(job, &start.placements));
        let mut snapshot = self.snapshot(|_| true);
        let refusals = Vec::from_iter(new.iter().map(|&pod| snapshot.refusal(pod)));
        assert!(
            snapshot.admits_all(&new),
            "{start:?} breaks a rule; each alone: {refusals:?}"
        );

        // Nodes may have gone or been relabelled under its other slots, so any in a domain will do.
        let required = &job.spec.topology.required;
        let has_domain = |slot: &&Placement| snapshot.are_together(&[&slot.node], required);
        let mut anchors = job.held.iter().filter(has_domain).peekable();
        let is_with = |anchor: &Placement| {
            let nodes = new.iter().map(|pod| pod.node).chain([&anchor.node]);
            snapshot.are_together(&Vec::from_iter(nodes), required)
        };
        let is_together = match anchors.peek() {
            Some(_) => anchors.any(is_with),
            None => is_with(&start.placements[0]),
        };
        assert!(is_together, "{start:?} leaves its domain");
    }

    fn commit(&mut self, start: &Start) {
        let mut job = self.jobs[&start.job].clone();
        for placement in &start.placements {
            let left = job
                .wanted
                .iter_mut()
                .find(|(role, left)| *role == placement.role && *left > 0);
            left.expect("only wanted slots are proposed").1 -= 1;
            job.held.push(placement.clone());
        }
        job.wanted.retain(|&(_, left)| left > 0);
        job.minimum = u32::from(!job.wanted.is_empty());
        job.started_at.get_or_insert(self.now);
        self.starts.entry(job.id).or_insert(self.now);
        self.put_job(job);
    }

    /// Jobs with a limit use all of it, and all of their grace.
    fn pass(&mut self, until: Time, check: &mut impl FnMut(&Self)) {
        loop {
            let ends = self.jobs.values().filter_map(deadline);
            match ends.chain(self.wake_at).min() {
                Some(next) if next <= until => self.now = next,
                _ => return self.now = until,
            }
            while let Some(job) = self
                .jobs
                .values()
                .find(|job| deadline(job) == Some(self.now))
            {
                self.end(Some(job.id));
            }
            self.plan(check);
        }
    }

    fn submit(&mut self, request: &Request) {
        let spec = request.spec();
        self.submitted += 1;
        self.put_job(Demand {
            displaced: false,
            retry: None,
            id: JobId(self.submitted),
            attempt: Attempt::FIRST,
            namespace: request.namespace.into(),
            submitted_at: self.now,
            held: Vec::new(),
            leaving: Vec::new(),
            admitted: false,
            started_at: None,
            wanted: spec
                .roles
                .iter()
                .map(|role| (role.id, role.count))
                .collect(),
            minimum: spec.minimum,
            more_behind: false,
            spec: Arc::new(spec),
        });
    }

    fn displace(&mut self, id: Option<JobId>) {
        let Some(mut job) = id.map(|id| self.jobs[&id].clone()) else {
            return;
        };
        let Some(lost) = job.held.pop() else { return };
        match job.wanted.iter_mut().find(|(role, _)| *role == lost.role) {
            Some((_, count)) => *count += 1,
            None => job.wanted.push((lost.role, 1)),
        }
        job.minimum = 1;
        self.put_job(job);
    }

    fn requeue(&mut self, id: Option<JobId>) {
        let Some(job) = id
            .map(|id| self.jobs[&id].clone())
            .filter(|job| !job.held.is_empty())
        else {
            return;
        };
        self.put_job(Demand {
            attempt: job.attempt.next(),
            held: Vec::new(),
            started_at: None,
            wanted: job.spec.roles.iter().map(|it| (it.id, it.count)).collect(),
            minimum: job.spec.minimum,
            ..job
        });
    }

    fn end(&mut self, id: Option<JobId>) {
        let Some(id) = id else { return };
        self.jobs.remove(&id);
        self.waits.remove(&id);
        self.scheduler.apply(Change::RemoveJob(id));
    }

    fn pick(&self, pick: usize) -> Option<JobId> {
        self.jobs.keys().cycle().nth(pick).copied()
    }

    fn put_job(&mut self, job: Demand) {
        self.waits.remove(&job.id);
        self.jobs.insert(job.id, job.clone());
        self.scheduler.apply(Change::PutJob(job));
    }

    fn put_node(&mut self, node: Node) {
        self.nodes.insert(node.name.clone(), node.clone());
        self.tell(InventoryChange::PutNode(Arc::new(node)));
    }

    fn tell(&mut self, change: InventoryChange) {
        self.scheduler.apply(Change::Inventory(change));
    }
}

/// When a running job with a limit is sure to be gone.
pub(super) fn deadline(job: &Demand) -> Option<Time> {
    match job.spec.lifetime {
        Lifetime::Limited(limit) => Some(job.started_at? + limit + job.spec.grace),
        Lifetime::Open | Lifetime::Permanent => None,
    }
}

fn shape(job: &Demand, role: RoleId) -> &PodShape {
    &job.spec
        .role(role)
        .expect("only the job's own roles are proposed")
        .shape
}

fn pods<'a>(job: &'a Demand, slots: &'a [Placement]) -> impl Iterator<Item = Pod<'a>> {
    slots.iter().map(|slot| Pod {
        namespace: &job.namespace,
        shape: shape(job, slot.role),
        node: &slot.node,
        terminating: false,
    })
}
