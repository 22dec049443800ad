//! The jobs that come after others, and the cycles among them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use sluice_model::JobId;

use super::Cluster;
use crate::job::{Dependencies, Dependency};

impl Cluster {
    /// The jobs that wait for others.
    pub(crate) fn dependents(&self) -> &BTreeSet<JobId> {
        &self.dependents
    }

    pub(crate) fn set_dependencies(
        &mut self,
        mut all: HashMap<JobId, BTreeMap<String, Dependency>>,
    ) {
        let mut cycles = cycles(&all);
        for id in &self.dependents {
            let dependencies = Dependencies {
                resolved: all.remove(id).unwrap_or_default(),
                cycle: cycles.remove(id),
            };
            if let Some(entry) = self.jobs.get_mut(id)
                && entry.job.set_dependencies(dependencies)
            {
                self.unsettled.insert(*id);
            }
        }
    }
}

/// Describes a cycle for each job that is on one that a depth-first walk finds.
fn cycles(all: &HashMap<JobId, BTreeMap<String, Dependency>>) -> HashMap<JobId, String> {
    let edges = |id: &JobId| {
        all.get(id)
            .into_iter()
            .flatten()
            .filter(|it| it.1.outcome.is_none())
    };
    let mut starts: Vec<_> = all.keys().copied().collect();
    starts.sort_unstable();
    let (mut cycles, mut visited) = (HashMap::new(), HashSet::new());
    for start in starts {
        // Each job on the path, the name by which it was reached, and its edges still to follow.
        let mut path = Vec::from_iter(visited.insert(start).then(|| (start, "", edges(&start))));
        let mut depths = HashMap::from([(start, 0)]);
        while let Some((id, _, ahead)) = path.last_mut() {
            let Some((name, next)) = ahead.next() else {
                depths.remove(id);
                path.pop();
                continue;
            };
            if let Some(around) = depths.get(&next.on).and_then(|&depth| path.get(depth..)) {
                let between = around.iter().skip(1).take(16).map(|step| step.1);
                let names: Vec<_> = [&**name]
                    .into_iter()
                    .chain(between)
                    .chain([&**name])
                    .collect();
                let words = names.join(" comes after ");
                for step in around {
                    cycles.entry(step.0).or_insert_with(|| words.clone());
                }
            } else if visited.insert(next.on) {
                depths.insert(next.on, path.len());
                path.push((next.on, name, edges(&next.on)));
            }
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_named_to_its_members_and_a_diamond_is_none() {
        let after = |jobs: &[i64]| {
            let on = |&id: &i64| {
                (
                    format!("j{id}"),
                    Dependency {
                        on: JobId(id),
                        outcome: None,
                    },
                )
            };
            jobs.iter().map(on).collect()
        };
        let edges: [&[i64]; 7] = [&[1], &[2], &[1], &[4, 5], &[6], &[6], &[]];
        let found = cycles(&(0..).map(JobId).zip(edges.map(after)).collect());
        let words = "j1 comes after j2 comes after j1".to_owned();
        assert_eq!(found, [(JobId(1), words.clone()), (JobId(2), words)].into());
    }
}
