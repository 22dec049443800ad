//! The sets of nodes that quotas are narrowed to, and what pods use within each.

use rustc_hash::FxHashMap;
use sluice_model::{Resources, Scope};
use smallvec::SmallVec;

use super::{Booking, Fleet, Key, Label};
use crate::graph::{ResourceId, Set, VertexId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ScopeId(usize);

/// What a quota counts: one resource, on the nodes of a scope or else everywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Meter {
    pub(crate) scope: Option<ScopeId>,
    pub(crate) resource: ResourceId,
}

/// An amount on each meter. Amounts are wide, so that no sum overflows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load(SmallVec<[(Meter, i128); 4]>);

impl Load {
    pub(crate) fn get(&self, meter: Meter) -> i128 {
        let found = self.0.iter().find(|entry| entry.0 == meter);
        found.map_or(0, |entry| entry.1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Meter, i128)> {
        self.0.iter().copied()
    }

    pub(crate) fn raise(&mut self, meter: Meter, amount: i128) {
        match self.0.iter_mut().find(|entry| entry.0 == meter) {
            Some(entry) => entry.1 += amount,
            None => self.0.push((meter, amount)),
        }
    }

    pub(crate) fn add(&mut self, other: &Self, sign: i128) {
        for (meter, amount) in other.iter() {
            self.raise(meter, sign * amount);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Scopes {
    ids: FxHashMap<Label, ScopeId>,
    /// A node that has left stays in its scopes for as long as pods name it.
    all: Vec<(Scope, Label, Set)>,
    /// Loads that were worked out before this was set may be wrong.
    pub(crate) have_changed: bool,
}

impl Scopes {
    pub(crate) fn nodes(&self, scope: ScopeId) -> &Set {
        &self.all[scope.0].2
    }

    pub(crate) fn describe(&self, scope: ScopeId) -> &Scope {
        &self.all[scope.0].0
    }

    pub(crate) fn covers(&self, meter: Meter, node: VertexId) -> bool {
        (meter.scope).is_none_or(|scope| self.nodes(scope).contains(node))
    }

    pub(super) fn set(&mut self, node: VertexId, labels: &[(Key, Label)], is_in_use: bool) {
        for (_, label, nodes) in &mut self.all {
            let is_inside = labels.iter().any(|borne| borne.1 == *label);
            self.have_changed |= is_in_use && nodes.contains(node) != is_inside;
            nodes.set(node, is_inside);
        }
    }
}

impl Fleet {
    pub(crate) fn meter(&mut self, scope: &Scope, resource: &str) -> Meter {
        let resource = self.graph.resource(resource);
        let Scope::Labelled { key, value } = scope else {
            let scope = None;
            return Meter { scope, resource };
        };
        let (label, scopes) = (Key::new(key).with(value), &mut self.scopes);
        let scope = Some(*scopes.ids.entry(label).or_insert_with(|| {
            let nodes = self.by_label.bearers([label]).into_iter().collect();
            scopes.all.push((scope.clone(), label, nodes));
            scopes.have_changed = true;
            ScopeId(scopes.all.len() - 1)
        }));
        Meter { scope, resource }
    }

    pub(crate) fn measure<'a>(
        &mut self,
        usage: impl IntoIterator<Item = (&'a Scope, &'a Resources)>,
    ) -> Load {
        let mut load = Load::default();
        for (scope, resources) in usage {
            for (name, amount) in resources.iter() {
                load.raise(self.meter(scope, name.as_str()), amount.into());
            }
        }
        load
    }

    pub(crate) fn load<'a>(&self, bookings: impl IntoIterator<Item = &'a Booking>) -> Load {
        let mut load = Load::default();
        for booking in bookings {
            let scopes = self.scopes.all.iter().enumerate();
            let inside = scopes.filter(|(_, scope)| scope.2.contains(booking.node));
            for scope in inside.map(|(at, _)| Some(ScopeId(at))).chain([None]) {
                for &(resource, amount) in &booking.pod.request {
                    let amount = i128::from(amount) * i128::from(booking.count);
                    load.raise(Meter { scope, resource }, amount);
                }
            }
        }
        load
    }

    /// The largest fraction of any of the pool's resources that `loads` come to together.
    pub(crate) fn dominant_share(&self, loads: &[&Load]) -> f64 {
        let meters = loads.iter().flat_map(|load| load.iter());
        let shares = meters.filter_map(|(meter, _)| {
            let all = (self.graph).room(self.root, meter.resource, crate::graph::Horizon::Empty);
            let used = || loads.iter().map(|load| load.get(meter)).sum::<i128>();
            (meter.scope.is_none() && all > 0).then(|| approximate(used()) / approximate(all))
        });
        shares.fold(0.0, f64::max)
    }
}

/// By way of 64 bits, which the processor converts itself.
fn approximate(amount: impl TryInto<u64>) -> f64 {
    amount.try_into().unwrap_or(u64::MAX) as f64
}
