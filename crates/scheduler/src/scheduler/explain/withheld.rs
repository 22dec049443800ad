//! Reasons for waiting that come of sharing the pool: quotas, and nodes that an operator has
//! reserved.

use sluice_model::{Figures, JobId, Measure, NodeName, Reason, ReasonCode, ResourceName, Time};

use super::phrases::Clock;
use crate::{
    backlog::Prospect,
    fleet::Access,
    graph::{Filter, When, Window},
    place::{Ask, Search},
    scheduler::{Scheduler, job::Job, quota::Bound},
};

impl Scheduler {
    /// The reason, and when it should pass. Absent if the job waits only for room.
    pub(super) fn withheld(
        &mut self,
        id: JobId,
        prospect: Prospect,
    ) -> Option<(Reason, Option<Time>)> {
        let (job, waiting) = self.waiting(id)?;
        let (ask, end) = (&waiting.ask, self.latest_end(job));
        if prospect == Prospect::Unsatisfiable {
            let bound = self.over_limit(ask)?;
            return Some((self.limited(ReasonCode::OverLimit, job, ask, bound), None));
        }
        if let Some(bound) = self.short_of_quota(id, end) {
            let due = self
                .quota_reservations
                .due(id)
                .filter(|&due| due > self.now);
            return Some((self.limited(ReasonCode::Quota, job, ask, bound), due));
        }
        if let Some(reason) = self.kept_from(id, end) {
            return Some((reason, None));
        }
        if self.fleet.node_reservations.is_empty() {
            return None;
        }
        self.lift(id);
        let closed = self.kept_off_reserved_nodes(id, Window::until(end));
        self.put_back(id);
        closed
    }

    /// The reason of a job that a queue's limit holds back.
    fn limited(&self, code: ReasonCode, job: &Job, ask: &Ask, bound: Bound) -> Reason {
        let name = ResourceName::from(self.fleet.graph.name(bound.meter.resource));
        let show = |amount: i128| name.show(u64::try_from(amount).unwrap_or(u64::MAX));
        let mut figures = Figures::default();
        let mut stated = |measure, amount: i128| figures.state(measure, name.clone(), amount);
        let need = stated(Measure::Needed, ask.least(bound.meter.resource)).named();
        let limit = stated(Measure::Limit, bound.limit);
        let scope = bound
            .meter
            .scope
            .map(|scope| self.fleet.scopes.describe(scope));
        let scope = scope
            .map(|scope| format!(" on nodes with {scope}"))
            .unwrap_or_default();
        let state = match bound.used + bound.kept {
            0 => "has a".into(),
            _ => format!("uses {} of its", stated(Measure::Used, bound.used)),
        };
        let kept = bound.kept_for.map(|job| {
            format!(
                ", and {} is kept for job {job}, which is ahead",
                stated(Measure::Ahead, bound.kept)
            )
        });
        let (queue, kept) = (&self.tenants[bound.queue].name, kept.unwrap_or_default());
        let places = match self.places_under(bound, job).filter(|_| bound.used > 0) {
            None => String::new(),
            Some((amount, node, 1)) => format!(
                ", of which {} is kept on node {node} for a deleted pod's successor",
                show(amount)
            ),
            Some((amount, node, _)) => format!(
                ", of which {} is kept on node {node} and elsewhere for deleted pods' successors",
                show(amount)
            ),
        };
        let message =
            format!("needs {need}; queue {queue} {state} limit of {limit}{scope}{places}{kept}");
        figures.into_reason(code, message)
    }

    /// How much of a limit is used by placeholders that are not the job's, the node of the first,
    /// and how many they are.
    fn places_under(&self, bound: Bound, job: &Job) -> Option<(i128, &NodeName, usize)> {
        let places = self
            .unmanaged_pods
            .placeholders
            .iter()
            .filter_map(|(uid, it)| {
                let (queue, load) = it.account.as_ref()?;
                let amount = load.get(bound.meter);
                let counts = amount > 0
                    && self.tenants.is_under(*queue, bound.queue)
                    && !job.demand.spec.placeholders.contains(uid);
                counts.then_some((amount, &it.unmanaged_pod.node, 1))
            });
        places.reduce(|all, one| (all.0 + one.0, all.1, all.2 + 1))
    }

    fn kept_off_reserved_nodes(&self, id: JobId, window: Window) -> Option<(Reason, Option<Time>)> {
        let (fleet, (job, waiting)) = (&self.fleet, self.waiting(id)?);
        let ask = &waiting.ask;
        let search = || Search::new(fleet, ask, When::During(window));
        if !self.is_shut_out(id)
            && (!search().with_access(Access::Always).fits() || search().fits())
        {
            return None;
        }
        // One that was shut out of a later start may not overlap any node reservation yet.
        let windows = [window, Window::until(Time(Time::NEVER.0 - 1))];
        let spec = windows.into_iter().find_map(|window| {
            let (node_reservations, access) = (&fleet.node_reservations, Access::As(ask.queue));
            let node_reservations: Vec<_> = match ask.is_service {
                true => node_reservations.against_service(window, access).collect(),
                false => node_reservations.against(window, access).collect(),
            };
            let in_its_way = node_reservations.into_iter().filter(|node_reservation| {
                ask.kinds.iter().any(|kind| {
                    let nodes = Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes);
                    !nodes.and([&node_reservation.nodes]).is_empty()
                })
            });
            in_its_way
                .map(|node_reservation| &node_reservation.spec)
                .min_by_key(|spec| spec.end)
        })?;
        let purpose = (spec.queue.as_ref()).map_or("maintenance".into(), |q| format!("queue {q}"));
        let (start, end) = (Clock(spec.start, self.now), Clock(spec.end, self.now));
        let advice = match spec.start > self.now {
            true => "; only a job whose time limit ends before then may start there",
            false => "",
        };
        let message = format!(
            "reservation {} keeps the nodes that it needs for {purpose} from {start} until \
             {end}{advice}",
            spec.name
        );
        // Its end says when the job starts only if nothing else is in the way.
        let reopening = || {
            search()
                .with_access(Access::Always)
                .fits()
                .then_some(spec.end)
        };
        let estimate = job.reservation().map(|it| it.start).or_else(reopening);
        Some((Reason::new(ReasonCode::Reserved, message), estimate))
    }
}
