//! Holding room for other schedulers' pods, and for placeholders.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{CellSet, JobId, PodShape, PodUid, Resident, Time};

use super::Scheduler;
use crate::{
    fleet::{Ending, Fleet, Hold, Owner},
    graph::Window,
};

#[derive(Debug, Default)]
pub(super) struct Residents {
    pods: FxHashMap<PodUid, (Resident, Hold)>,
    pub(super) placeholders: BTreeMap<PodUid, Placeholder>,
    /// The placeholders that each job has taken, and how many slots it then had on their nodes.
    pub(super) bequests: FxHashMap<JobId, Vec<(PodUid, usize)>>,
}

#[derive(Debug)]
pub(super) struct Placeholder {
    pub(super) resident: Resident,
    /// The job whose pod has its room.
    pub(super) heir: Option<JobId>,
    /// On all of its room but what an heir has.
    hold: Option<Hold>,
}

impl Placeholder {
    pub(super) fn keep_all(&mut self, fleet: &mut Fleet) {
        self.keep_beside(fleet, &PodShape::default(), CellSet::default());
    }

    /// Keeps what a pod in `cells` does not use, since the pod may yet be refused.
    pub(super) fn keep_beside(&mut self, fleet: &mut Fleet, pod: &PodShape, cells: CellSet) {
        self.lift(fleet);
        let Resident { shape, .. } = &self.resident;
        let mut rest = PodShape {
            request: shape.request.clone(),
            host_ports: shape.host_ports.clone(),
            numa: shape.numa.clone(),
            ..PodShape::default()
        };
        rest.request.subtract(&pod.request);
        (rest.host_ports).retain(|port| !pod.host_ports.iter().any(|p| p.conflicts_with(port)));
        let is_exclusive = |it: &PodShape| it.numa.as_ref().is_some_and(|ask| ask.exclusive);
        let mut kept = self.resident.cells;
        if is_exclusive(shape) || is_exclusive(pod) {
            kept.0 &= !cells.0;
        }
        let owner = Owner::Placeholder;
        self.hold = Some(hold(fleet, owner, &self.resident, &Arc::new(rest), kept));
    }

    pub(super) fn lift(&mut self, fleet: &mut Fleet) {
        if let Some(hold) = self.hold.take() {
            fleet.release(hold);
        }
    }
}

fn hold(
    fleet: &mut Fleet,
    owner: Owner,
    of: &Resident,
    shape: &Arc<PodShape>,
    cells: CellSet,
) -> Hold {
    let pod = fleet.pod(shape, &of.namespace);
    let pods = [(pod, (fleet.vertex(&of.node), cells), 1)];
    fleet.hold(owner, Window::until(Time::NEVER), Ending::Known, pods)
}

impl Scheduler {
    /// Says whether that changed anything.
    pub(super) fn put_resident(&mut self, resident: Resident) -> bool {
        let uid = resident.uid.clone();
        let old = self.residents.pods.get(&uid).map(|(old, _)| old);
        let old = old.or_else(|| Some(&self.residents.placeholders.get(&uid)?.resident));
        if old == Some(&resident) {
            return false;
        }
        self.remove_resident(&uid);
        if resident.placeholder {
            let mut placeholder = Placeholder {
                resident,
                heir: None,
                hold: None,
            };
            placeholder.keep_all(&mut self.fleet);
            self.residents.placeholders.insert(uid, placeholder);
        } else {
            let (terminating, cells) = (resident.terminating, resident.cells);
            let owner = Owner::Resident { terminating };
            let hold = hold(&mut self.fleet, owner, &resident, &resident.shape, cells);
            self.residents.pods.insert(uid, (resident, hold));
        }
        true
    }

    pub(super) fn remove_resident(&mut self, uid: &PodUid) -> bool {
        let pod = self.residents.pods.remove(uid).map(|(_, hold)| hold);
        let removed = pod.or_else(|| self.residents.placeholders.remove(uid)?.hold);
        removed.map(|hold| self.fleet.release(hold)).is_some()
    }
}
