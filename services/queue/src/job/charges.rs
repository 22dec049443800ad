//! What a job counts for in its queue's quotas.

use std::collections::BTreeMap;

use sluice_model::{Resources, Scope, Start};

use super::{record::Record, slot::Slot, world::World};
use crate::tenants::{Account, Charge};

static EVERYWHERE: Scope = Scope::Everywhere;

/// What a job holds in each pool and scope, or would if it were also given a proposal.
pub(super) fn charges(
    record: &Record,
    slots: &[Slot],
    proposed: Option<&Start>,
    world: World,
) -> Vec<Charge> {
    let mut slots: Vec<_> = slots.iter().map(Slot::placement).collect();
    if let Some(start) = proposed {
        for vacated in &start.vacates {
            (slots.iter().position(|it| it == vacated)).map(|at| slots.swap_remove(at));
        }
        slots.extend_from_slice(&start.placements);
    }
    let (spec, home) = (&record.spec, record.status.pool.as_ref());
    let mut amounts = BTreeMap::<_, Resources>::new();
    for (slot, role) in (slots.iter()).filter_map(|at| Some((at, spec.role(at.role)?))) {
        let node = world.nodes.get(&slot.node);
        let pool = node.map(|node| &node.pool).or(home);
        for scope in &world.tenancy.scopes {
            if node.map_or(*scope == EVERYWHERE, |node| scope.covers(node)) {
                let total = amounts.entry((pool, scope)).or_default();
                total.add(&role.shape.request);
            }
        }
    }
    if record.is_admitted() || (proposed.is_some() && record.seeks_admission()) {
        let total = amounts.entry((home, &EVERYWHERE)).or_default();
        total.add(&record.unused_min_resources(&slots));
    }
    let charges = amounts.into_iter().map(|((pool, scope), amount)| Charge {
        pool: pool.cloned().unwrap_or_default(),
        account: Account {
            queue: spec.queue.clone(),
            namespace: record.key.namespace.clone(),
            submitter: spec.submitter.clone(),
            scope: scope.clone(),
        },
        amount,
    });
    charges.collect()
}
