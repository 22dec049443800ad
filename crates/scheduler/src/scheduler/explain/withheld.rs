//! Reasons for waiting that come of sharing the pool: quotas and closed nodes.

use sluice_model::{JobId, NodeName, Reason, ReasonCode, ResourceName, Time};

use super::phrases::{Amount, Clock};
use crate::{
    backlog::Prospect,
    fleet::Entry,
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
            let message = self.figures(job, ask, self.over_limit(ask)?);
            return Some((Reason::new(ReasonCode::OverLimit, message), None));
        }
        if let Some(bound) = self.short_of_quota(id, end) {
            let due = self.earmarks.due(id).filter(|&due| due > self.now);
            return Some((
                Reason::new(ReasonCode::Quota, self.figures(job, ask, bound)),
                due,
            ));
        }
        if let Some(reason) = self.kept_from(id, end) {
            return Some((reason, None));
        }
        if self.fleet.closures.is_empty() {
            return None;
        }
        self.lift(id);
        let closed = self.closed_out(id, Window::until(end));
        self.put_back(id);
        closed
    }

    fn figures(&self, job: &Job, ask: &Ask, bound: Bound) -> String {
        let name = ResourceName::from(self.fleet.graph.name(bound.meter.resource));
        let show = |amount: i128| name.show(u64::try_from(amount).unwrap_or(u64::MAX));
        let (need, limit) = (
            Amount(&name, ask.least(bound.meter.resource)),
            show(bound.limit),
        );
        let scope = bound
            .meter
            .scope
            .map(|scope| self.fleet.scopes.describe(scope));
        let scope = scope
            .map(|scope| format!(" on nodes with {scope}"))
            .unwrap_or_default();
        let state = match bound.used + bound.kept {
            0 => "has a".into(),
            _ => format!("uses {} of its", show(bound.used)),
        };
        let kept = bound.kept_for.map(|job| {
            format!(
                ", and {} is kept for job {job}, which is ahead",
                show(bound.kept)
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
        format!("needs {need}; queue {queue} {state} limit of {limit}{scope}{places}{kept}")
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

    fn closed_out(&self, id: JobId, window: Window) -> Option<(Reason, Option<Time>)> {
        let (fleet, (job, waiting)) = (&self.fleet, self.waiting(id)?);
        let ask = &waiting.ask;
        let search = || Search::new(fleet, ask, When::During(window));
        if !self.is_shut_out(id) && (!search().entering(Entry::Always).fits() || search().fits()) {
            return None;
        }
        // One that was shut out of a later start may not overlap any closure yet.
        let windows = [window, Window::until(Time(Time::NEVER.0 - 1))];
        let terms = windows.into_iter().find_map(|window| {
            let (closures, entry) = (&fleet.closures, Entry::As(ask.queue));
            let closures: Vec<_> = match ask.is_service {
                true => closures.against_service(window, entry).collect(),
                false => closures.against(window, entry).collect(),
            };
            let in_its_way = closures.into_iter().filter(|closure| {
                ask.kinds.iter().any(|kind| {
                    let nodes = Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes);
                    !nodes.and([&closure.nodes]).is_empty()
                })
            });
            in_its_way
                .map(|closure| &closure.terms)
                .min_by_key(|terms| terms.end)
        })?;
        let purpose = (terms.queue.as_ref()).map_or("maintenance".into(), |q| format!("queue {q}"));
        let (start, end) = (Clock(terms.start, self.now), Clock(terms.end, self.now));
        let advice = match terms.start > self.now {
            true => "; only a job whose time limit ends before then may start there",
            false => "",
        };
        let message = format!(
            "reservation {} keeps the nodes that it needs for {purpose} from {start} until \
             {end}{advice}",
            terms.name
        );
        // Its end says when the job starts only if nothing else is in the way.
        let reopening = || search().entering(Entry::Always).fits().then_some(terms.end);
        let estimate = job.reservation().map(|it| it.start).or_else(reopening);
        Some((Reason::new(ReasonCode::Reserved, message), estimate))
    }
}
