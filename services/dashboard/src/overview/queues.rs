//! The tree of queues, with each one's usage against its quota.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, Render, html};
use sluice_model::{Reason, ReasonCode};

use crate::{
    database::{Amounts, Snapshot},
    layout::link,
    words::{self, percent},
};

const MOST_COLUMNS: usize = 6;
/// How many queues are shown that jobs name, but that do not exist.
const MOST_MISSING: i64 = 20;
const DEEPEST_INDENT: usize = 8;

#[derive(Default)]
struct Queue {
    name: String,
    parent: Option<String>,
    /// Absent if it does not exist.
    weight: Option<i32>,
    paused: bool,
    problem: Option<String>,
    waiting: i64,
    running: i64,
    guaranteed: Amounts,
    limit: Amounts,
    usage: Amounts,
}

/// Each queue with its depth, followed by those below it.
pub(super) struct Tree(Vec<(usize, Queue)>);

impl Tree {
    pub(super) async fn read(at: &mut Snapshot) -> sqlx::Result<Self> {
        let missing = Reason::new(
            ReasonCode::UnknownQueue,
            "it does not exist, but jobs name it",
        );
        let query = sqlx::query_as!(
            Queue,
            r#"select name as "name!", parent, weight, paused as "paused!", problem,
                      waiting as "waiting!", running as "running!",
                      guaranteed as "guaranteed!", "limit" as "limit!", usage as "usage!"
               from dashboard.queues
               union all
               (select name, null, null, false, $1, waiting, running, '{}', '{}', usage
                from dashboard.missing_queues order by running desc, name limit $2)
               order by "name!""#,
            missing.to_string(),
            MOST_MISSING,
        );
        Ok(Self::new(query.fetch_all(&mut *at.db).await?))
    }

    fn new(queues: Vec<Queue>) -> Self {
        let names = BTreeSet::from_iter(queues.iter().map(|queue| queue.name.clone()));
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for queue in queues {
            let parent = queue.parent.clone().filter(|parent| names.contains(parent));
            children.entry(parent).or_default().push(queue);
        }
        let mut rows = Vec::new();
        // Those with no parent, or a missing one, come first. What is left is on or below a cycle.
        while let Some((_, tops)) = children.pop_first() {
            let mut stack: Vec<_> = tops.into_iter().rev().map(|top| (0, top)).collect();
            while let Some((depth, queue)) = stack.pop() {
                let below = children.remove(&Some(queue.name.clone())).into_iter();
                stack.extend(below.flatten().rev().map(|child| (depth + 1, child)));
                rows.push((depth, queue));
            }
        }
        // A parent with no guarantee has the sum of its children's.
        let mut sums = BTreeMap::<String, Amounts>::new();
        for (_, queue) in rows.iter_mut().rev() {
            if queue.guaranteed.0.is_empty() {
                queue.guaranteed = sums.remove(&queue.name).unwrap_or_default();
            }
            if let Some(parent) = &queue.parent {
                sums.entry(parent.clone())
                    .or_default()
                    .add(&queue.guaranteed);
            }
        }
        Self(rows)
    }

    /// It has a column for each of `resources`, and for others that have a quota.
    pub(super) fn table(&self, resources: &[&str], capacity: &Amounts) -> Markup {
        let quotas = self
            .0
            .iter()
            .flat_map(|(_, it)| [&it.guaranteed, &it.limit]);
        let named: BTreeSet<_> = quotas
            .flat_map(|it| it.0.keys().map(String::as_str))
            .collect();
        let others = named.into_iter().filter(|name| !resources.contains(name));
        let columns = Vec::from_iter(resources.iter().copied().chain(others).take(MOST_COLUMNS));
        html! {
            section.card {
                div.heading {
                    h2 { "Queues" }
                    ul.legend {
                        li { i.key.used {} "In use" }
                        li { i.key.borrowed {} "Borrowed" }
                        li { i.key.guarantee {} "Guarantee" }
                    }
                }
                div.scroll { table.queues {
                    thead { tr {
                        th { "Queue" } th.number { "Running" } th.number { "Waiting" } th.number.extra { "Weight" }
                        @for resource in &columns { th.quota { (words::resource(resource)) } }
                    } }
                    tbody { @for (depth, queue) in &self.0 { (queue.row(*depth, &columns, capacity)) } }
                } }
            }
        }
    }
}

impl Queue {
    fn row(&self, depth: usize, resources: &[&str], capacity: &Amounts) -> Markup {
        let jobs = |state| link("jobs", &[("queue", &self.name), ("state", state)]);
        html! {
            tr data-key=(self.name) {
                td {
                    @for _ in 0..depth.min(DEEPEST_INDENT) { i.indent {} }
                    a.name href=(jobs("")) { (self.name) }
                    @if self.paused { " " span.badge.pending { "paused" } }
                    @if let Some(problem) = &self.problem { p.problem { (problem) } }
                }
                td.number { a href=(jobs("running")) { (words::count(self.running)) } }
                td.number { a href=(jobs("waiting")) { (words::count(self.waiting)) } }
                td.number.quiet.extra { @if let Some(weight) = self.weight { (weight) } }
                @for &resource in resources {
                    @let quota = Quota {
                        used: self.usage.get(resource).unwrap_or(0.0),
                        guaranteed: self.guaranteed.get(resource),
                        limit: self.limit.get(resource),
                        capacity: capacity.get(resource).unwrap_or(0.0),
                    };
                    @let terms = [("guarantee", quota.guaranteed), ("limit", quota.limit)].into_iter()
                        .filter_map(|(term, n)| Some(format!("{term} {}", words::amount(resource, n?))));
                    td.quota {
                        p {
                            b { (words::amount(resource, quota.used)) }
                            small { (Vec::from_iter(terms).join(" · ")) }
                        }
                        (quota)
                    }
                }
            }
        }
    }
}

/// A bar that ends at the limit, or without one at all that there is.
pub(super) struct Quota {
    pub(super) used: f64,
    pub(super) guaranteed: Option<f64>,
    pub(super) limit: Option<f64>,
    pub(super) capacity: f64,
}

impl Render for Quota {
    fn render(&self) -> Markup {
        let end = self.limit.unwrap_or(self.capacity);
        let end = end.max(self.used).max(self.guaranteed.unwrap_or(0.0));
        let at = |amount: f64| percent(amount / end.max(f64::MIN_POSITIVE));
        let own = self.used.min(self.guaranteed.unwrap_or(self.used));
        html! {
            svg.meter aria-hidden="true" {
                rect.track y="3" width="100%" height="6" rx="3" {}
                rect.borrowed y="3" width=(at(self.used)) height="6" rx="3" {}
                rect.used y="3" width=(at(own)) height="6" rx="3" {}
                @if let Some(x) = self.guaranteed.map(at) { line x1=(x) x2=(x) y2="12" {} }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_follow_their_parents_and_no_queue_is_lost() {
        let queue = |(name, parent, cpu): (&str, Option<&str>, Option<f64>)| Queue {
            name: name.into(),
            parent: parent.map(Into::into),
            guaranteed: Amounts(cpu.map(|cpu| ("cpu".into(), cpu)).into_iter().collect()),
            ..Queue::default()
        };
        let queues = [
            ("a", Some("top"), Some(2.0)),
            ("b", Some("top"), Some(3.0)),
            ("kid", Some("a-stray"), None),
            ("a-stray", Some("gone"), None),
            ("loop", Some("loop"), None),
            ("top", None, None),
        ];
        let Tree(rows) = Tree::new(queues.map(queue).into());
        let order = Vec::from_iter(rows.iter().map(|(depth, it)| (*depth, it.name.as_str())));
        assert_eq!(
            order,
            [
                (0, "a-stray"),
                (1, "kid"),
                (0, "top"),
                (1, "a"),
                (1, "b"),
                (0, "loop")
            ]
        );
        assert_eq!(rows[2].1.guaranteed.get("cpu"), Some(5.0));
    }
}
