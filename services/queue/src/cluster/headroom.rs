//! What each namespace's ResourceQuotas still have room for.
//!
//! A Job's pods are created only after it is placed, and Kubernetes counts them only then. So the
//! pods of jobs that are starting are counted here meanwhile, and no more jobs are placed than the
//! quota will let in.

use std::mem;

use rustc_hash::FxHashMap;
use sluice_model::{Headroom, JobId, Namespace, QuotaCharge, Reason, State};

use super::{lane_id::Rank, quota_reservations::QuotaReservation};
use crate::job::Job;

/// What a placed job has to do with its namespace's quotas.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    /// Its pods are yet to be created.
    Coming,
    /// The quotas count its pods, and will get that room back when it ends.
    Passing,
}

#[derive(Default, PartialEq)]
struct Totals {
    coming: QuotaCharge,
    passing: QuotaCharge,
}

impl Totals {
    fn of(&mut self, how: Use) -> &mut QuotaCharge {
        match how {
            Use::Coming => &mut self.coming,
            Use::Passing => &mut self.passing,
        }
    }
}

/// How many more jobs of one charge fit, under the key that lets in the fewest.
pub(super) struct Room<'a> {
    pub(super) jobs: usize,
    headroom: &'a Headroom,
    is_reserved: bool,
}

impl Room<'_> {
    pub(super) fn shortage(&self, charge: &QuotaCharge) -> Reason {
        match self.is_reserved && charge.under(&self.headroom.key) <= self.headroom.hard {
            true => self.headroom.kept_for_another(charge),
            false => self.headroom.shortage(charge),
        }
    }
}

#[derive(Default)]
pub(super) struct Headrooms {
    /// As the controller last reported it. Namespaces with no quota are absent.
    reported: FxHashMap<Namespace, Vec<Headroom>>,
    uses: FxHashMap<JobId, (Use, QuotaCharge)>,
    totals: FxHashMap<Namespace, Totals>,
    /// In order of rank.
    reservations: FxHashMap<Namespace, Vec<QuotaReservation>>,
    changed: Vec<Namespace>,
}

impl Headrooms {
    /// Returns whether this is the namespace's first quota, so that its jobs' uses are not all known.
    pub(super) fn put(&mut self, namespace: Namespace, headroom: Vec<Headroom>) -> bool {
        self.changed.push(namespace.clone());
        if headroom.is_empty() {
            self.reported.remove(&namespace);
            self.reservations.remove(&namespace);
            return false;
        }
        self.reported.insert(namespace, headroom).is_none()
    }

    pub(super) fn bounds(&self, namespace: &Namespace) -> bool {
        self.reported.contains_key(namespace)
    }

    /// Call when a job has been placed or settled.
    pub(super) fn follow(&mut self, job: &Job) {
        let record = &job.record;
        let new = match job.state() {
            State::Assumed => job.pods_to_create().map(|pods| (Use::Coming, pods)),
            State::Running => {
                (record.spec.quota_charge.as_deref()).map(|pods| (Use::Passing, pods))
            }
            _ => None,
        };
        self.set_use(record.id, &record.key.namespace, new);
    }

    /// For a job that another cluster has taken.
    pub(super) fn remove(&mut self, job: &Job) {
        self.set_use(job.record.id, &job.record.key.namespace, None);
    }

    fn set_use(&mut self, job: JobId, namespace: &Namespace, new: Option<(Use, &QuotaCharge)>) {
        // Most namespaces have no quota, and their running jobs need no entry.
        let new = new.filter(|(how, _)| *how == Use::Coming || self.bounds(namespace));
        if self.uses.get(&job).map(|(how, pods)| (*how, pods)) == new {
            return;
        }
        let totals = self.totals.entry(namespace.clone()).or_default();
        if let Some((how, pods)) = self.uses.remove(&job) {
            totals.of(how).subtract(&pods);
        }
        if let Some((how, pods)) = new {
            totals.of(how).add(pods, 1);
            self.uses.insert(job, (how, pods.clone()));
        }
        if *totals == Totals::default() {
            self.totals.remove(namespace);
        }
        if self.bounds(namespace) {
            self.changed.push(namespace.clone());
        }
    }

    /// Takes a namespace's reservations, in order of rank. Returns whether they leave other room than before.
    pub(super) fn set_reservations(
        &mut self,
        namespace: &Namespace,
        reservations: Vec<QuotaReservation>,
    ) -> bool {
        let mut kept: Vec<QuotaReservation> = Vec::new();
        for reservation in reservations {
            let covers = |ahead: &QuotaReservation| {
                let mut keys = self.quotas(namespace).map(|it| &it.key);
                (ahead.is_promised || !reservation.is_promised)
                    && keys.all(|key| ahead.charge.under(key) >= reservation.charge.under(key))
            };
            if !kept.iter().any(covers) {
                kept.push(reservation);
            }
        }
        let old = self.reservations.remove(namespace).unwrap_or_default();
        let has_changed = old != kept;
        if !kept.is_empty() {
            self.reservations.insert(namespace.clone(), kept);
        }
        has_changed
    }

    fn quotas(&self, namespace: &Namespace) -> impl Iterator<Item = &Headroom> {
        self.reported.get(namespace).into_iter().flatten()
    }

    /// For a job of this rank. Absent if nothing bounds it.
    pub(super) fn room(
        &self,
        namespace: &Namespace,
        charge: &QuotaCharge,
        rank: Rank,
    ) -> Option<Room<'_>> {
        let rooms = self.quotas(namespace).filter_map(|headroom| {
            let (key, needed) = (&headroom.key, charge.under(&headroom.key));
            let coming = (self.totals.get(namespace)).map_or(0, |it| it.coming.under(key));
            let reservations = self.reservations.get(namespace).into_iter().flatten();
            let reserved = reservations.map(|it| it.kept_from(rank, key, needed)).max();
            let reserved = reserved.unwrap_or(0);
            let left = headroom
                .left
                .saturating_sub(coming)
                .saturating_sub(reserved);
            Some(Room {
                jobs: usize::try_from(left.checked_div(needed)?).unwrap_or(usize::MAX),
                headroom,
                is_reserved: reserved > 0,
            })
        });
        rooms.min_by_key(|room| room.jobs)
    }

    /// Whether it will fit once the namespace's running jobs have ended.
    pub(super) fn is_within_reach(&self, namespace: &Namespace, charge: &QuotaCharge) -> bool {
        self.quotas(namespace).all(
            |Headroom {
                 key, left, hard, ..
             }| {
                let passing = (self.totals.get(namespace)).map_or(0, |it| it.passing.under(key));
                charge.under(key) <= left.saturating_add(passing).min(*hard)
            },
        )
    }

    /// Whether it would not fit even if the namespace had no pods.
    pub(super) fn is_too_large(&self, namespace: &Namespace, charge: &QuotaCharge) -> bool {
        (self.quotas(namespace)).any(|it| charge.under(&it.key) > it.hard)
    }

    /// The namespaces whose room has changed since the last call.
    pub(super) fn take_changed(&mut self) -> Vec<Namespace> {
        let mut changed = mem::take(&mut self.changed);
        changed.sort_unstable();
        changed.dedup();
        changed
    }
}
