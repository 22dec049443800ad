//! What a job may take from others, and taking it off the fleet to see what would fit.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, JobSpec, Placement, Time, Victim, VictimFilter};

use super::{NEXT_PASS, Scheduler};
use crate::{
    fleet::{Claim, Load, Pod, Spot},
    graph::Set,
    place::Cap,
    scheduler::job::Job,
    tenants::{Cut, QueueId},
};

/// A job's case for preempting.
pub(super) struct Bid {
    pub(super) job: JobId,
    pub(super) queue: QueueId,
    pub(super) priority: i32,
    /// The queue whose guarantee it reclaims, if it does.
    pub(super) guarantor: Option<QueueId>,
    /// What keeps it inside that guarantee.
    pub(super) caps: Vec<Cap>,
    pub(super) nodes: Option<Set>,
    /// The deepest cut that it may make in reclaiming.
    pub(super) depth: Cut,
    /// The longest that a victim may take to stop.
    pub(super) grace: Duration,
}

/// A running job, or one pod of a divisible one.
pub(super) struct Piece {
    pub(super) job: JobId,
    pub(super) pod: Option<(Spot, Arc<Pod>)>,
    pub(super) priority: i32,
    pub(super) pods: u32,
    /// Its dominant share of the pool, and that times how long it has run.
    pub(super) size: f64,
    pub(super) work: f64,
}

/// Pods that are off the fleet and off their queue's account, until they are put down again.
pub(super) struct Taken {
    pub(super) job: JobId,
    pub(super) is_whole: bool,
    pub(super) claims: Vec<Claim>,
}

fn is_named(filter: &VictimFilter, spec: &JobSpec) -> bool {
    (filter.queue.as_ref()).is_none_or(|queue| *queue == spec.queue)
        && (filter.application.is_none() || filter.application == spec.preemption.application)
}

impl Scheduler {
    /// The case to make first, and then one on priority alone if that could do better.
    pub(super) fn bids(&self, id: JobId) -> Vec<Bid> {
        let Some((job, waiting)) = self.waiting(id) else {
            return Vec::new();
        };
        let plain = || Bid {
            job: id,
            queue: job.queue,
            priority: job.demand.spec.priority,
            guarantor: None,
            caps: Vec::new(),
            nodes: None,
            depth: Cut::Borrowed,
            grace: Duration::ZERO,
        };
        let Some(guarantor) = self.tenants.guarantor(&self.fleet, &waiting.ask) else {
            return vec![plain()];
        };
        let headroom = || self.tenants[guarantor].headroom(&waiting.ask);
        let scopes: Option<Vec<_>> = headroom().map(|(meter, ..)| meter.scope).collect();
        let nodes = |scope| self.fleet.scopes.nodes(scope).iter();
        let reclaim = Bid {
            guarantor: Some(guarantor),
            caps: headroom().map(|(of, left, _)| Cap::new(of, left)).collect(),
            nodes: scopes.map(|scopes| scopes.into_iter().flat_map(nodes).collect()),
            ..plain()
        };
        let is_narrowed = reclaim.caps.iter().any(|cap| cap.meter.scope.is_some());
        (std::iter::once(reclaim).chain(is_narrowed.then(plain))).collect()
    }

    /// The deepest cut that the bid may make for `victim`'s room, if it has any right to it.
    fn right(&self, bid: &Bid, victim: &Job) -> Option<Cut> {
        let reclaims = (bid.guarantor).is_some_and(|top| !self.tenants.is_under(victim.queue, top));
        match reclaims {
            true => Some(bid.depth),
            false => (victim.demand.spec.priority < bid.priority).then_some(Cut::Borrowed),
        }
    }

    fn may_take(&self, bid: &Bid, victim: &Job, claims: &[Claim], load: &Load) -> bool {
        Some(self.tenants.cut(victim.queue, bid.queue, load)) <= self.right(bid, victim)
            && self.preemptor.budgets.allow(claims)
    }

    /// All that the bid could take, if it took nothing else.
    pub(super) fn pieces(&mut self, bid: &Bid, spared: &FxHashSet<JobId>) -> Vec<Piece> {
        let filters =
            (self.jobs.get(&bid.job)).and_then(|j| j.demand.spec.preemption.victims.as_ref());
        let exposed = self.preemptor.exposed.iter();
        let (mut pieces, mut lapse) = (Vec::new(), Time::NEVER);
        for (_, id) in exposed.take_while(|job| bid.guarantor.is_some() || job.0 < bid.priority) {
            let Some(
                job @ Job {
                    running: Some(running),
                    demand,
                    ..
                },
            ) = self.jobs.get(id).map(Box::as_ref)
            else {
                continue;
            };
            if *id == bid.job
                || self.right(bid, job).is_none()
                || filters.is_some_and(|all| !all.iter().any(|one| is_named(one, &demand.spec)))
            {
                continue;
            }
            let safe_for =
                (demand.spec.preemption.protected_for).max(self.preemptor.minimum_runtime);
            let safe_until = running.since + safe_for;
            if spared.contains(id) || (safe_until > self.now && !safe_for.is_zero()) {
                lapse = lapse.min(safe_until.max(self.now + NEXT_PASS));
            } else {
                self.add_pieces(bid, job, &mut pieces);
            }
        }
        if lapse != Time::NEVER {
            self.preemptor.retry_by(lapse);
        }
        pieces
    }

    fn add_pieces(&self, bid: &Bid, job: &Job, pieces: &mut Vec<Piece>) {
        let (Some(running), spec) = (&job.running, &job.demand.spec) else {
            return;
        };
        let claims: Vec<_> = self.fleet.claims_of(&running.hold).cloned().collect();
        let mut offer = |claims: &[Claim], pod: Option<(Spot, Arc<Pod>)>, times| {
            let load = self.fleet.load(claims);
            if !claims.is_empty() && self.may_take(bid, job, claims, &load) {
                let size = self.fleet.dominant_share(&[&load]);
                pieces.extend((0..times).map(|_| Piece {
                    job: job.demand.id,
                    pod: pod.clone(),
                    priority: spec.priority,
                    pods: pods(claims),
                    size,
                    work: size * self.now.since(running.since).as_secs_f64(),
                }));
            }
        };
        let spare = self.spare_pods(job);
        for claim in claims.iter().rev().filter(|_| spare > 0) {
            let (one, pod) = (
                Claim {
                    count: 1,
                    ..claim.clone()
                },
                claim.pod.clone(),
            );
            offer(
                &[one],
                Some(((claim.node, claim.cells), pod)),
                claim.count.min(spare),
            );
        }
        offer(&claims, None, 1);
    }

    /// How many pods the job could lose and run on.
    fn spare_pods(&self, job: &Job) -> u32 {
        let spec = &job.demand.spec;
        let running = job.running.iter().filter(|_| spec.preemption.divisible);
        let claims = running.flat_map(|running| self.fleet.claims_of(&running.hold));
        pods(claims).saturating_sub(spec.minimum.max(1))
    }

    /// Takes a piece, unless that and what is taken already would break a rule.
    pub(super) fn take_if_allowed(&mut self, bid: &Bid, piece: &Piece) -> Option<Taken> {
        let job = self.jobs.get(&piece.job)?;
        let mut held = self.fleet.claims_of(&job.running.as_ref()?.hold).cloned();
        let claims: Vec<_> = match &piece.pod {
            None => held.by_ref().collect(),
            Some(_) if self.spare_pods(job) == 0 => return None,
            Some((spot, pod)) => {
                let claim = held.find(|claim| claim.is_of(*spot, &pod.shape))?;
                vec![Claim { count: 1, ..claim }]
            }
        };
        drop(held);
        let is_allowed = self.may_take(bid, job, &claims, &self.fleet.load(&claims));
        (is_allowed && !claims.is_empty()).then(|| self.take(piece))
    }

    pub(super) fn take(&mut self, piece: &Piece) -> Taken {
        let running = (self.jobs.get_mut(&piece.job)).and_then(|job| job.running.as_mut());
        let claims = running.map(|running| match &piece.pod {
            Some((spot, pod)) => {
                Vec::from_iter(self.fleet.lift_pod(&mut running.hold, *spot, &pod.shape))
            }
            None => self.fleet.lift_all(&mut running.hold),
        });
        let taken = Taken {
            job: piece.job,
            is_whole: piece.pod.is_none(),
            claims: claims.unwrap_or_default(),
        };
        self.preemptor.budgets.spend(&taken.claims, 1);
        self.account_for(&taken, -1);
        taken
    }

    /// Undoes [`Self::take`].
    pub(super) fn reprieve(&mut self, taken: Taken) {
        self.preemptor.budgets.spend(&taken.claims, -1);
        self.put_down(taken);
    }

    /// Takes every slot whose pod has been told to stop.
    pub(super) fn take_leaving(&mut self) -> Vec<Taken> {
        let mut all = Vec::new();
        for id in &self.preemptor.leaving {
            let Some(Job {
                running: Some(running),
                demand,
                ..
            }) = self.jobs.get_mut(id).map(Box::as_mut)
            else {
                continue;
            };
            let is_whole = demand.leaving.len() >= demand.held.len();
            let claims = if is_whole {
                self.fleet.lift_all(&mut running.hold)
            } else {
                let lifted = demand.leaving.iter().filter_map(|slot| {
                    let (node, role) =
                        (self.fleet.vertex(&slot.node), demand.spec.role(slot.role)?);
                    self.fleet
                        .lift_pod(&mut running.hold, (node, slot.cells), &role.shape)
                });
                lifted.collect()
            };
            all.push(Taken {
                job: *id,
                is_whole,
                claims,
            });
        }
        all.iter().for_each(|taken| self.account_for(taken, -1));
        all
    }

    pub(super) fn put_down(&mut self, taken: Taken) {
        self.account_for(&taken, 1);
        if let Some(running) = (self.jobs.get_mut(&taken.job)).and_then(|job| job.running.as_mut())
        {
            self.fleet.put_back(&mut running.hold, taken.claims);
        }
    }

    fn account_for(&mut self, taken: &Taken, sign: i128) {
        if let Some(job) = self.jobs.get(&taken.job) {
            self.charge(job.queue, &self.fleet.load(&taken.claims), sign);
        }
    }

    /// Counts what was taken as leaving, and names it.
    pub(super) fn condemn(&mut self, taken: &[Taken]) -> Vec<Victim> {
        let ids: std::collections::BTreeSet<_> = taken.iter().map(|taken| taken.job).collect();
        let victims = ids.into_iter().filter_map(|id| {
            let demand = &mut self.jobs.get_mut(&id)?.demand;
            let parts = || taken.iter().filter(|taken| taken.job == id);
            let mut slots = Vec::new();
            if parts().any(|taken| taken.is_whole) {
                demand.leaving.clone_from(&demand.held);
            } else {
                slots.extend(parts().flat_map(|taken| &taken.claims).filter_map(|claim| {
                    let role = (demand.spec.roles.iter()).find(|r| r.shape == claim.pod.shape)?;
                    let (role, node) = (role.id, self.fleet.name(claim.node)?.clone());
                    Some(Placement {
                        cells: claim.cells,
                        role,
                        node,
                    })
                }));
                demand.leaving.extend_from_slice(&slots);
            }
            self.preemptor.leaving.insert(id);
            let (job, attempt) = (id, demand.attempt);
            Some(Victim {
                job,
                attempt,
                slots,
            })
        });
        victims.collect()
    }
}

pub(super) fn pods<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> u32 {
    (claims.into_iter().map(|claim| claim.count)).fold(0, u32::saturating_add)
}
