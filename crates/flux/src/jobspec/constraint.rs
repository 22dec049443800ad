//! Constraints on nodes (Flux's RFC 31).

use serde::Deserialize;
use sluice_scheduler::flux;

use super::lists;
use crate::{Error, jgf::Node};

/// How many names one jobspec's `hostlist` and `ranks` may stand for, together.
const MOST_NAMES: u64 = 1 << 19;
/// Flux refuses these. Taken as part of a name, the `|` of `ssd|ib` would match no node.
const NOT_IN_PROPERTIES: &str = "!&'\"^`|()";

/// Every operator that is present must hold.
#[derive(Debug, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a constraint such as {"properties": ["ssd"]}"#
)]
pub(super) struct Constraint {
    properties: Option<Vec<String>>,
    hostlist: Option<Vec<String>>,
    ranks: Option<Vec<String>>,
    and: Option<Vec<Constraint>>,
    or: Option<Vec<Constraint>>,
    not: Option<Vec<Constraint>>,
}

/// The names of a graph's nodes, in order of rank.
pub(crate) struct Ranks(Vec<(u64, String)>);

impl Ranks {
    pub(crate) fn new(nodes: &[Node]) -> Self {
        let ranked = |node: &Node| Some((node.rank?, node.name.clone()));
        let mut ranks: Vec<_> = nodes.iter().filter_map(ranked).collect();
        ranks.sort_unstable();
        Self(ranks)
    }

    fn between(&self, first: u64, last: u64) -> &[(u64, String)] {
        let rest = &self.0[self.0.partition_point(|&(rank, _)| rank < first)..];
        &rest[..rest.partition_point(|&(rank, _)| rank <= last)]
    }
}

impl Constraint {
    pub(super) fn resolve(self, ranks: &Ranks) -> Result<flux::Constraint, Error> {
        let mut resolver = Resolver {
            ranks,
            names_left: MOST_NAMES,
        };
        resolver.constraint(self, "attributes.system.constraints")
    }
}

struct Resolver<'a> {
    ranks: &'a Ranks,
    names_left: u64,
}

impl Resolver<'_> {
    fn constraint(&mut self, given: Constraint, path: &str) -> Result<flux::Constraint, Error> {
        use flux::Constraint::{And, Not, Or, Properties};
        for (at, property) in given.properties.iter().flatten().enumerate() {
            let name = property.strip_prefix('^').unwrap_or(property);
            if let Some(mark) = name.chars().find(|&c| NOT_IN_PROPERTIES.contains(c)) {
                return Err(Error::at(
                    format_args!("{path}.properties[{at}]: {property:?}"),
                    format_args!(
                        "a name may not have {mark:?}; combine names with and, or and not"
                    ),
                ));
            }
        }
        let mut all = Vec::from_iter(given.properties.map(Properties));
        if let Some(lists) = given.hostlist {
            all.push(self.names(&lists, path, "hostlist", Self::add_hosts)?);
        }
        if let Some(lists) = given.ranks {
            all.push(self.names(&lists, path, "ranks", Self::add_ranks)?);
        }
        if let Some(operands) = given.and {
            all.push(And(self.operands(operands, path, "and")?));
        }
        if let Some(operands) = given.or {
            all.push(Or(self.operands(operands, path, "or")?));
        }
        if let Some(operands) = given.not {
            all.push(Not(self.operands(operands, path, "not")?));
        }
        Ok(<[_; 1]>::try_from(all).map_or_else(And, |[only]| only))
    }

    fn operands(
        &mut self,
        operands: Vec<Constraint>,
        path: &str,
        operator: &str,
    ) -> Result<Vec<flux::Constraint>, Error> {
        let operands = operands.into_iter().enumerate();
        operands
            .map(|(at, operand)| self.constraint(operand, &format!("{path}.{operator}[{at}]")))
            .collect()
    }

    fn names(
        &mut self,
        lists: &[String],
        path: &str,
        operator: &str,
        add: fn(&mut Self, &str, &mut Vec<String>) -> Result<(), String>,
    ) -> Result<flux::Constraint, Error> {
        let mut names = Vec::new();
        for (at, list) in lists.iter().enumerate() {
            add(self, list, &mut names).map_err(|problem| {
                Error::at(format_args!("{path}.{operator}[{at}]: {list:?}"), problem)
            })?;
        }
        Ok(flux::Constraint::Hostlist(names))
    }

    fn add_hosts(&mut self, list: &str, names: &mut Vec<String>) -> Result<(), String> {
        for hosts in lists::hostlist(list)? {
            self.spend(hosts.count())?;
            hosts.expand_into(names);
        }
        Ok(())
    }

    fn add_ranks(&mut self, list: &str, names: &mut Vec<String>) -> Result<(), String> {
        for range in lists::idset(list)? {
            let nodes = self.ranks.between(*range.start(), *range.end());
            self.spend(nodes.len() as u64)?;
            names.extend(nodes.iter().map(|(_, name)| name.clone()));
        }
        Ok(())
    }

    fn spend(&mut self, names: u64) -> Result<(), String> {
        let left = self.names_left.checked_sub(names);
        let refusal = || format!("the constraints name more than {MOST_NAMES} nodes");
        self.names_left = left.ok_or_else(refusal)?;
        Ok(())
    }
}
