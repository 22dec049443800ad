//! Checks a jobspec and puts it in the form that a search reads.

use std::rc::Rc;

use smallvec::SmallVec;

use super::{
    Constraint, Count, CountStep, Error, Jobspec, MAX_ALTERNATIVES, MAX_COUNT, MAX_DEPTH,
    MAX_DURATION, MAX_RESOURCES, Resource,
    alternatives::alternatives,
    layout::{Layout, Site},
};
use crate::graph::{Amounts, Graph, ResourceId, Set};

/// Positions in [`Request::entries`].
pub(super) type Entries = SmallVec<[usize; 4]>;

#[derive(Debug)]
pub(super) struct Entry {
    /// Absent for a slot.
    pub(super) kind: Option<ResourceId>,
    pub(super) count: Count,
    /// Marked so, or inside something that is.
    pub(super) is_exclusive: bool,
    pub(super) parent: Option<usize>,
    pub(super) with: Entries,
    /// The fewest vertices or slots that could make up its minimum.
    pub(super) instances: u64,
    /// What must be free at or beneath a vertex for it to give one of those.
    pub(super) need: Amounts,
}

#[derive(Debug)]
pub(super) struct Request {
    /// Parents come before their children.
    pub(super) entries: Vec<Entry>,
    pub(super) top: Entries,
    pub(super) duration: i64,
    /// The nodes that fail the constraint.
    pub(super) barred: Option<Rc<Set>>,
}

fn invalid(path: &str, problem: impl Into<String>) -> Error {
    Error::Jobspec {
        path: path.into(),
        problem: problem.into(),
    }
}

/// Paths are put together on the way out, so that a good jobspec costs no strings.
fn within(error: Error, list: &str, index: usize) -> Error {
    match error {
        Error::Jobspec { path, problem } => invalid(&format!("{list}[{index}]{path}"), problem),
        other => other,
    }
}

impl Count {
    fn check(&self) -> Result<(), String> {
        let (least_min, least_operand, operand) = match self.step {
            CountStep::Add(operand) => (1, 1, operand),
            CountStep::Multiply(operand) => (1, 2, operand),
            CountStep::Power(operand) => (2, 2, operand),
            CountStep::Listed(_) => (1, 0, 0),
        };
        if !(1..=MAX_COUNT).contains(&self.min) {
            Err(format!("must be from 1 to {MAX_COUNT}, not {}", self.min))
        } else if self.max < self.min {
            Err(format!("max {} is less than min {}", self.max, self.min))
        } else if self.max > self.min && operand < least_operand {
            Err(format!(
                "with this operator, operand must be at least {least_operand}"
            ))
        } else if self.max > self.min && self.min < least_min {
            Err(format!(
                "with this operator, min must be at least {least_min}"
            ))
        } else {
            Ok(())
        }
    }

    /// The largest permitted count up to `available`, or else the minimum.
    pub(super) fn largest(&self, available: u64) -> u64 {
        let most = available.min(self.max);
        if most <= self.min {
            return self.min;
        }
        let (step, operand): (fn(u64, u64) -> Option<u64>, _) = match self.step {
            CountStep::Add(operand) => return most - (most - self.min) % operand,
            CountStep::Multiply(operand) => (u64::checked_mul, operand),
            CountStep::Power(operand) => (
                |count, power| count.checked_pow(power.try_into().ok()?),
                operand,
            ),
            CountStep::Listed(ref ranges) => {
                let begun = &ranges[..ranges.partition_point(|range| *range.start() <= most)];
                return begun.last().map_or(self.min, |last| most.min(*last.end()));
            }
        };
        let counts = std::iter::successors(Some(self.min), |&count| step(count, operand));
        counts
            .take_while(|&count| count <= most)
            .last()
            .unwrap_or(self.min)
    }
}

fn check_resources(
    list: &[Resource],
    name: &str,
    depth: usize,
    seen: &mut usize,
) -> Result<(), Error> {
    list.iter().enumerate().try_for_each(|(index, resource)| {
        *seen += 1;
        let checked = if depth > MAX_DEPTH {
            Err(invalid(
                "",
                format!("resources may nest at most {MAX_DEPTH} deep"),
            ))
        } else if *seen > MAX_RESOURCES {
            Err(invalid(
                "",
                format!("a jobspec may have at most {MAX_RESOURCES} resources"),
            ))
        } else if let Err(problem) = resource.count.check() {
            Err(invalid(".count", problem))
        } else if resource.is_slot() && resource.with.is_empty() {
            Err(invalid(".with", "a slot must contain a resource"))
        } else {
            check_resources(&resource.with, ".with", depth + 1, seen)
        };
        checked.map_err(|error| within(error, name, index))
    })
}

fn add(amounts: &mut Amounts, resource: ResourceId, amount: u64) {
    match amounts.iter_mut().find(|(ours, _)| *ours == resource) {
        Some((_, ours)) => *ours = ours.saturating_add(amount),
        None => amounts.push((resource, amount)),
    }
}

impl Request {
    /// One for each way of choosing its `xor_slot`s, the preferred first. Those that name a type
    /// which the graph lacks are left out.
    pub(super) fn alternatives(
        jobspec: &Jobspec,
        layout: &Layout,
        graph: &Graph,
    ) -> Result<Vec<Self>, Error> {
        if jobspec.resources.is_empty() {
            return Err(invalid("resources", "must list at least one resource"));
        }
        let mut entries = 0;
        check_resources(&jobspec.resources, "resources", 1, &mut entries)?;
        let duration = match jobspec.duration {
            0 => MAX_DURATION,
            seconds @ ..=MAX_DURATION => seconds,
            _ => {
                let problem = format!("must be at most {MAX_DURATION} seconds");
                return Err(invalid("attributes.system.duration", problem));
            }
        };
        let barred = jobspec.constraint.as_ref().map(|rule| barred(rule, layout));
        let barred = barred.transpose()?.map(Rc::new);
        let alternatives = alternatives(&jobspec.resources).ok_or_else(|| {
            let problem = format!(
                "its xor_slots can be chosen in more than {MAX_ALTERNATIVES} ways; use fewer"
            );
            invalid("resources", problem)
        })?;
        let request = |resources: &[Resource]| {
            let mut request = Self {
                entries: Vec::with_capacity(entries),
                top: Entries::new(),
                duration: duration as i64,
                barred: barred.clone(),
            };
            let top = (resources.iter())
                .map(|resource| request.push(resource, None, &mut Amounts::new(), layout, graph));
            let top = top.collect::<Option<_>>()?;
            Some(Self { top, ..request })
        };
        Ok(alternatives.iter().filter_map(|it| request(it)).collect())
    }

    /// Adds what the entry's minimum holds to `held`.
    fn push(
        &mut self,
        resource: &Resource,
        parent: Option<usize>,
        held: &mut Amounts,
        layout: &Layout,
        graph: &Graph,
    ) -> Option<usize> {
        let (at, count) = (self.entries.len(), &resource.count);
        let (kind, instances) = match resource.kind.as_str() {
            _ if resource.is_slot() => (None, count.min),
            name => {
                let kind = graph.find_resource(name)?;
                (
                    Some(kind),
                    count.min.div_ceil(layout.kinds.get(&kind)?.largest),
                )
            }
        };
        let is_exclusive = resource.exclusive
            || kind.is_none()
            || parent.is_some_and(|parent| self.entries[parent].is_exclusive);
        self.entries.push(Entry {
            kind,
            count: count.clone(),
            is_exclusive,
            parent,
            with: Entries::new(),
            instances,
            need: Amounts::new(),
        });
        let mut need = Amounts::new();
        for inner in &resource.with {
            let inner = self.push(inner, Some(at), &mut need, layout, graph)?;
            self.entries[at].with.push(inner);
        }
        for &(resource, amount) in &need {
            add(held, resource, amount.saturating_mul(instances));
        }
        if let Some(kind) = kind {
            add(&mut need, kind, 1);
            if is_exclusive {
                add(held, kind, count.min);
            }
        }
        self.entries[at].need = need;
        Some(at)
    }

    pub(super) fn bars(&self, site: &Site) -> bool {
        (self.barred.as_ref().zip(site.node)).is_some_and(|(barred, node)| barred.contains(node))
    }

    /// The types that a slot's parent must have children of.
    pub(super) fn contents(&self, slot: usize, visit: &mut impl FnMut(ResourceId)) {
        for &inner in &self.entries[slot].with {
            match self.entries[inner].kind {
                Some(kind) => visit(kind),
                None => self.contents(inner, visit),
            }
        }
    }
}

fn barred(constraint: &Constraint, layout: &Layout) -> Result<Set, Error> {
    let none = Set::default();
    let all = layout
        .kinds
        .get(&layout.node_kind)
        .map_or(&none, |nodes| &nodes.sources);
    Ok(
        all.combine(&matching(constraint, all, layout, 1)?, |all, good| {
            all & !good
        }),
    )
}

fn matching(
    constraint: &Constraint,
    all: &Set,
    layout: &Layout,
    depth: usize,
) -> Result<Set, Error> {
    if depth > MAX_DEPTH {
        let problem = format!("may nest at most {MAX_DEPTH} deep");
        return Err(invalid("attributes.system.constraints", problem));
    }
    let fold = |parts: &[Constraint], start: Set, operation| {
        parts.iter().try_fold(start, |nodes, part| {
            Ok(nodes.combine(&matching(part, all, layout, depth + 1)?, operation))
        })
    };
    let (both, but_not): (fn(u64, u64) -> u64, _) = (|a, b| a & b, |a: u64, b: u64| a & !b);
    let having =
        |name: &str| Set::from_iter(layout.properties.get(name).into_iter().flatten().copied());
    match constraint {
        Constraint::Properties(names) => {
            Ok(names
                .iter()
                .fold(all.clone(), |nodes, name| match name.strip_prefix('^') {
                    Some(name) => nodes.combine(&having(name), but_not),
                    None => nodes.combine(&having(name), both),
                }))
        }
        Constraint::Hostlist(names) => {
            let named = names
                .iter()
                .filter_map(|name| layout.nodes.get(name.as_str()));
            Ok(named.copied().collect())
        }
        Constraint::Or(parts) if !parts.is_empty() => fold(parts, Set::default(), |a, b| a | b),
        Constraint::And(parts) | Constraint::Or(parts) => fold(parts, all.clone(), both),
        Constraint::Not(parts) => Ok(all.combine(&fold(parts, all.clone(), both)?, but_not)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_gives_its_largest_permitted_count_without_overflow() {
        let largest = |min, step, available| {
            let max = u64::MAX;
            Count { min, max, step }.largest(available)
        };
        assert_eq!(largest(3, CountStep::Add(2), 8), 7);
        assert_eq!(largest(3, CountStep::Multiply(2), 23), 12);
        assert_eq!(largest(2, CountStep::Power(2), u64::MAX), 1 << 32);
        assert_eq!(largest(2, CountStep::Power(u64::MAX), u64::MAX), 2);
    }

    #[test]
    fn a_list_gives_its_largest_count_that_is_available() {
        let count = Count::among(vec![16..=16, 4..=9, 5..=6]).unwrap();
        let largest = [0, 4, 7, 15, 16, u64::MAX].map(|available| count.largest(available));
        assert_eq!(largest, [4, 4, 7, 9, 16, 16]);
    }
}
