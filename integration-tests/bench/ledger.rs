//! An account of every node, kept from the trace and a watch of the pods, with none of Sluice's code.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    harness::{Scope, node_of, phase_of},
    openb::{Amounts, Machine, Task},
};

#[derive(Clone, Copy)]
enum Stage {
    Unseen,
    Waiting { since: Instant },
    Bound { machine: usize },
    Done,
}

pub(crate) struct Ledger<'a> {
    machines: &'a [Machine],
    machine_named: HashMap<String, usize>,
    free: Vec<Amounts>,
    tasks: HashMap<&'a str, (&'a Task, Stage)>,
    waiting: usize,
    gpus_used: i64,
    pub(crate) seen: usize,
    pub(crate) done: usize,
    /// Pods that would fit an empty node, and found none with room when they arrived.
    pub(crate) crowded_out: usize,
    pub(crate) most_waiting: usize,
    pub(crate) most_gpus_used: i64,
    pub(crate) waits: Vec<Duration>,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(t: &Scope, machines: &'a [Machine], tasks: &'a [Task]) -> Self {
        let names = machines.iter().map(|machine| t.node_name(&machine.name));
        Self {
            machines,
            machine_named: names.zip(0..).collect(),
            free: machines.iter().map(Machine::capacity).collect(),
            tasks: tasks
                .iter()
                .map(|task| (task.name.as_str(), (task, Stage::Unseen)))
                .collect(),
            waiting: 0,
            gpus_used: 0,
            seen: 0,
            done: 0,
            crowded_out: 0,
            most_waiting: 0,
            most_gpus_used: 0,
            waits: Vec::new(),
        }
    }

    pub(crate) fn could_ever_run(&self, task: &Task) -> bool {
        self.machines
            .iter()
            .any(|machine| task.fits(machine, machine.capacity()))
    }

    pub(crate) fn has_room_for(&self, task: &Task) -> bool {
        self.machines
            .iter()
            .zip(&self.free)
            .any(|(machine, free)| task.fits(machine, *free))
    }

    /// The places, in the list of machines, of those that have room for it now.
    pub(crate) fn rooms_for(&self, task: &Task) -> Vec<usize> {
        let all = self.machines.iter().zip(&self.free).enumerate();
        all.filter(|(_, (machine, free))| task.fits(machine, **free))
            .map(|it| it.0)
            .collect()
    }

    /// The task, if its pod exists and is not bound.
    pub(crate) fn waiting(&self, name: &str) -> Option<&'a Task> {
        let (task, stage) = self.tasks.get(name)?;
        matches!(stage, Stage::Waiting { .. }).then_some(*task)
    }

    /// Takes each change in the API server's order, and panics at a bind to a node without room.
    pub(crate) fn observe(&mut self, pod: &Pod) {
        let name = pod.name_any();
        let (task, mut stage) = self.tasks[name.as_str()];
        if let Stage::Unseen = stage {
            self.seen += 1;
            self.waiting += 1;
            self.most_waiting = self.most_waiting.max(self.waiting);
            self.crowded_out += usize::from(!self.has_room_for(task) && self.could_ever_run(task));
            stage = Stage::Waiting {
                since: Instant::now(),
            };
        }
        if let (Stage::Waiting { since }, Some(node)) = (stage, node_of(pod)) {
            let machine = self.machine_named[node];
            let (free, wanted) = (self.free[machine], task.request());
            assert!(
                task.fits(&self.machines[machine], free),
                "{name}, which wants {wanted:?}, was bound to {node}, which has {free:?} free or the wrong GPUs"
            );
            self.charge(machine, task, 1);
            self.waiting -= 1;
            self.waits.push(since.elapsed());
            stage = Stage::Bound { machine };
        }
        assert_ne!(phase_of(pod), "Failed", "{name}");
        if let (Stage::Bound { machine }, "Succeeded") = (stage, phase_of(pod)) {
            self.charge(machine, task, -1);
            self.done += 1;
            stage = Stage::Done;
        }
        self.tasks.insert(&task.name, (task, stage));
    }

    fn charge(&mut self, machine: usize, task: &Task, sign: i64) {
        for (free, wanted) in self.free[machine].iter_mut().zip(task.request()) {
            *free -= sign * wanted;
        }
        self.gpus_used += sign * task.request()[2];
        self.most_gpus_used = self.most_gpus_used.max(self.gpus_used);
    }
}
