//! The promises in docs/architecture.md, as rules that a history must keep.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    history::{History, Job, Object, Phase, Pod},
    work::{Form, Work},
};

/// How long a pod with a free node of its own may wait once no fault is under way. It allows for
/// a change of leader, and for the backoff of each service that a fault has cut off.
const BYSTANDER_BOUND: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    Lost,
    RunTwice,
    Overbooked,
    PartStarted,
    OverQuota,
    /// A pod was bound where no assignment was committed.
    Uncommitted,
    Leaked,
    Unfinished,
    /// A bystander waited too long, or a node never got its daemon.
    Stalled,
}

pub type Violation = (Breach, String);

pub fn check(history: &History) -> Vec<Violation> {
    let mut replay = Replay::new(history);
    for (&revision, event) in &history.events {
        replay.step(revision, &event.object, event.is_gone);
    }
    for work in &history.work {
        replay.check_outcome(work);
        replay.check_slurm(work);
    }
    replay.check_leaks();
    replay.check_neighbours();
    replay.violations
}

fn is_tracked(pod: &Pod) -> bool {
    (pod.finalizers.iter()).any(|it| it == "batch.kubernetes.io/job-tracking")
}

/// The cluster, as of some revision.
struct Replay<'a> {
    history: &'a History,
    /// By UID, the last state of every one that there has been.
    pods: BTreeMap<&'a str, &'a Pod>,
    jobs: BTreeMap<&'a str, &'a Job>,
    node_cpus: BTreeMap<&'a str, u32>,
    /// UIDs, and names of nodes.
    gone: BTreeSet<&'a str>,
    /// UIDs of pods that their Job stopped tracking while it was suspended.
    let_go: BTreeSet<&'a str>,
    violations: Vec<Violation>,
}

impl<'a> Replay<'a> {
    fn new(history: &'a History) -> Self {
        Self {
            history,
            pods: BTreeMap::new(),
            jobs: BTreeMap::new(),
            node_cpus: BTreeMap::new(),
            gone: BTreeSet::new(),
            let_go: BTreeSet::new(),
            violations: Vec::new(),
        }
    }

    fn forbid(&mut self, breach: Breach, is_so: bool, what: String) {
        self.violations.extend(is_so.then_some((breach, what)));
    }

    fn step(&mut self, revision: u64, object: &'a Object, is_gone: bool) {
        let id = match object {
            Object::Node { name, cpus } => {
                self.node_cpus.insert(name, *cpus);
                name
            }
            Object::Job(job) => {
                self.jobs.insert(&job.uid, job);
                &job.uid
            }
            Object::Pod(pod) => {
                let before = self.pods.insert(&pod.uid, pod);
                if let (None, Some(node)) = (before.and_then(|it| it.node.as_ref()), &pod.node) {
                    self.check_bind(revision, pod, node);
                }
                let is_suspended = |job: &&Job| job.work == pod.work && job.is_suspended;
                if before.is_some_and(is_tracked)
                    && !is_tracked(pod)
                    && self.jobs.values().any(is_suspended)
                {
                    self.let_go.insert(&pod.uid);
                }
                &pod.uid
            }
        };
        self.gone.extend(is_gone.then_some(id.as_str()));
    }

    fn work_of(&self, pod: &Pod) -> &'a Work {
        let mut all = self.history.work.iter();
        let work = all.find(|work| work.name == pod.work);
        work.expect("a history lists the work of all its pods")
    }

    fn count(&self, test: impl Fn(&Pod) -> bool) -> u32 {
        self.pods.values().map(|pod| u32::from(test(pod))).sum()
    }

    fn exists(&self, id: &str) -> bool {
        !self.gone.contains(id)
    }

    fn is_unended(&self, pod: &Pod) -> bool {
        self.exists(&pod.uid) && !pod.has_ended()
    }

    /// One that is being deleted still is. One whose node was removed is not.
    fn is_using_a_node(&self, pod: &Pod) -> bool {
        self.is_unended(pod) && pod.node.as_ref().is_some_and(|node| self.exists(node))
    }

    fn cpus_in_use(&self, test: impl Fn(&Pod) -> bool) -> u32 {
        let pods = self.pods.values().filter(|pod| self.is_using_a_node(pod));
        let pods = pods.filter(|pod| test(pod));
        pods.map(|pod| self.work_of(pod).cpus).sum()
    }

    /// Use rises only at a bind, so that is when limits can be passed.
    fn check_bind(&mut self, revision: u64, pod: &Pod, node: &str) {
        let work = self.work_of(pod);
        let bind = format!("at {revision}, {} was bound to {node}", pod.name);

        // The daemon needs its room whether or not it has come yet.
        let daemon = if work.on_slurm {
            0
        } else {
            self.history.daemon_cpus
        };
        let used = daemon + self.cpus_in_use(|it| it.node == pod.node);
        let is_over = self.node_cpus.get(node).is_some_and(|&cpus| used > cpus);
        let what = format!("{bind}, making {used} CPUs");
        self.forbid(Breach::Overbooked, is_over, what);

        let used = self.cpus_in_use(|it| self.work_of(it).tenant == work.tenant);
        let is_over = work.tenant.cpu_limit().is_some_and(|limit| used > limit);
        let what = format!("{bind}, making {used} CPUs for {:?}", work.tenant);
        self.forbid(Breach::OverQuota, is_over, what);

        let running = self.count(|it| it.work == pod.work && self.is_using_a_node(it));
        let what = format!("{bind}, making {running} at once");
        self.forbid(Breach::RunTwice, running > work.pods, what);
        let what = format!("{bind}, after {} had succeeded", work.name);
        let was_done = self.has_succeeded(work, |it| !self.was_stopped_by_its_job(it));
        self.forbid(Breach::RunTwice, was_done, what);

        // A pod may be lost just as its fellows' binds are on their way, so those count too.
        let made = self.count(|it| it.work == pod.work && it.attempt_token == pod.attempt_token);
        let what = format!("{bind}, when only {made} of its gang had been made");
        self.forbid(Breach::PartStarted, made < work.pods, what);

        let mut slots = self.history.slots.iter();
        let has_slot = slots.any(|slot| slot.work == pod.work && slot.node == node);
        self.forbid(Breach::Uncommitted, !has_slot, bind);
    }

    /// docs/tenants.md: Kubernetes deletes a suspended Job's pods uncounted, even one that has just succeeded.
    fn was_stopped_by_its_job(&self, pod: &Pod) -> bool {
        self.let_go.contains(pod.uid.as_str()) && (pod.is_deleting || !self.exists(&pod.uid))
    }

    /// Whether all the pods of one try have, or for a Job enough pods of any tries.
    fn has_succeeded(&self, work: &Work, counts: impl Fn(&Pod) -> bool) -> bool {
        let is_success =
            |it: &Pod| it.work == work.name && it.phase == Phase::Succeeded && counts(it);
        (self.pods.values().filter(|it| is_success(it))).any(|pod| {
            let is_fellow =
                |it: &Pod| work.form == Form::Job || it.attempt_token == pod.attempt_token;
            self.count(|it| is_success(it) && is_fellow(it)) >= work.pods
        })
    }

    /// Jobs and submitted work go back to the queue. Bare pods, which nobody makes again, may fail.
    fn may_fail(&self, work: &Work) -> bool {
        let count = |test: fn(&Pod) -> bool| self.count(|it| it.work == work.name && test(it));
        let mut slots = self.history.slots.iter();
        let lost_a_node = slots.any(|slot| slot.work == work.name && !self.exists(&slot.node));
        // docs/tenants.md: a victim whose pods all succeed before they are stopped has succeeded.
        let was_preempted =
            !work.urgent && count(|it| it.is_preempted) > 0 && !self.has_succeeded(work, |_| true);
        let was_rolled_back = (1..work.pods).contains(&count(|it| it.node.is_some()));
        let is_bare = work.form != Form::Job && !work.by_grpc;
        is_bare && (lost_a_node || was_preempted || was_rolled_back)
    }

    fn check_outcome(&mut self, work: &Work) {
        let name = &work.name;
        let running = self.count(|it| it.work == *name && self.is_using_a_node(it));
        let what = format!("{name} is left with {running} of {} running", work.pods);
        self.forbid(Breach::PartStarted, (1..work.pods).contains(&running), what);

        let objects = self.jobs.values().filter(|it| it.work == *name).count();
        let records = Vec::from_iter(self.history.jobs.iter().filter(|it| it.name == *name));
        let what = format!("{name} has {objects} Jobs and {} records", records.len());
        self.forbid(Breach::RunTwice, objects.max(records.len()) > 1, what);
        let Some(record) = records.last() else {
            return self.forbid(Breach::Lost, true, format!("{name} has no record"));
        };
        let has_succeeded = self.has_succeeded(work, |_| true);
        let (state, reason) = (&record.state, record.reason.as_deref().unwrap_or_default());
        // docs/api.md: a submitted job fails if admission refuses its objects.
        let was_refused = reason.ends_with("refused by the fault test");
        let (breach, is_so) = match state.as_str() {
            "succeeded" => (Breach::Lost, !has_succeeded),
            "failed" if work.by_grpc && was_refused => (Breach::Lost, has_succeeded),
            "failed" | "cancelled" => (Breach::Lost, !self.may_fail(work)),
            _ => (Breach::Unfinished, true),
        };
        let what = format!("{name} is {state} ({reason:?}); its pods succeeded: {has_succeeded}");
        self.forbid(breach, is_so, what);
    }

    fn check_slurm(&mut self, work: &Work) {
        let history = self.history;
        let pods = self.pods.values().copied();
        for pod in Vec::from_iter(pods.filter(|it| work.on_slurm && it.work == work.name)) {
            let runs = history.slurm_runs.iter().filter(|it| **it == pod.uid);
            let runs = runs.count();
            let what = format!("{} is {:?} and ran {runs} times", pod.name, pod.phase);
            self.forbid(Breach::RunTwice, runs > 1, what.clone());
            let is_invented = runs == 0 && pod.phase == Phase::Succeeded;
            self.forbid(Breach::Lost, is_invented, what);
            let mut slots = history.slots.iter().filter(|it| it.slurm_id.is_some());
            let has_id = slots.any(|it| it.pod_uid.as_ref() == Some(&pod.uid));
            let what = format!("{} ran on Slurm with no id committed", pod.name);
            self.forbid(Breach::Uncommitted, runs > 0 && !has_id, what);
        }
    }

    fn check_neighbours(&mut self) {
        let history = self.history;
        for wait in &history.bystander_waits {
            let faults = history.faults.iter().filter(|it| it.start < wait.end);
            let calm_from = faults.map(|it| it.end).fold(wait.start, Duration::max);
            let waited = wait.end.saturating_sub(calm_from);
            let what =
                format!("the bystander waited {waited:?} with no fault under way, in {wait:?}");
            self.forbid(Breach::Stalled, waited > BYSTANDER_BOUND, what);
        }
        for node in Vec::from_iter(self.node_cpus.keys().copied()) {
            let has_daemon = history.daemon_nodes.iter().any(|it| it == node);
            let is_starved = history.daemon_cpus > 0 && self.exists(node) && !has_daemon;
            self.forbid(Breach::Stalled, is_starved, format!("{node} has no daemon"));
        }
    }

    fn check_leaks(&mut self) {
        let history = self.history;
        let is_held = |uid, finalizers: &[String]| {
            self.exists(uid) && finalizers.iter().any(|it| it.starts_with("sluice.dev/"))
        };
        let pods = self.pods.values();
        let pods = pods.filter(|it| self.is_unended(it) || is_held(&it.uid, &it.finalizers));
        let jobs = self.jobs.values();
        let jobs = jobs.filter(|it| {
            // Kubernetes completes a Job whose pods all succeeded just before it was suspended.
            let is_stopped = it.is_suspended && !it.is_complete && self.exists(&it.uid);
            is_held(&it.uid, &it.finalizers) || is_stopped
        });
        let records = history.jobs.iter().filter(|it| !it.closed);
        let slots = history.slots.iter().filter(|it| !it.is_released);
        let leaks: Vec<_> = (pods.map(|it| format!("{it:?}")))
            .chain(jobs.map(|it| format!("{it:?}")))
            .chain(records.map(|it| format!("{} is not closed", it.name)))
            .chain(slots.map(|it| format!("{it:?}")))
            .chain((history.charged_queues.iter()).map(|it| format!("quota of {it}")))
            .chain(history.left_in_slurm.iter().cloned())
            .collect();
        let leaks = leaks.into_iter().map(|what| (Breach::Leaked, what));
        self.violations.extend(leaks);
    }
}
