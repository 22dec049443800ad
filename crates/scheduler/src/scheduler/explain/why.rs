//! Why a job that waits for room cannot have it, and the sentence and figures that say so.

use std::fmt::{self, Write};

use sluice_model::{Figure, Figures, JobId, Measure, Reason, ReasonCode, ResourceName, Time};

use super::{
    numa_nodes::NumaShortage,
    phrases::{Clock, Counted, join, node_affinity},
};
use crate::{
    backlog::Prospect,
    fleet::Fleet,
    graph::{Filter, Horizon, ResourceId, VertexId, When},
    place::{Ask, Kind, MOST_PODS, Rule},
    scheduler::placeholder_owners::Kept,
};

/// How many roles, or causes of refusal, a sentence lists.
const LISTED: usize = 3;
/// The resource of a figure that counts whole nodes.
const NODES: &str = "nodes";

/// All that goes into one job's reason.
pub(super) struct Why<'a> {
    pub(super) need: Need<'a>,
    pub(super) cause: Cause<'a>,
    pub(super) prospect: Prospect,
    pub(super) reserved_for: Option<Time>,
    pub(super) is_growing: bool,
    pub(super) now: Time,
}

/// What the job asks for, which the sentence begins with.
pub(super) struct Need<'a> {
    fleet: &'a Fleet,
    ask: &'a Ask,
    required: &'a [String],
    /// No node could take two of its pods, so it can be told in nodes.
    is_whole_nodes: bool,
}

/// What keeps the job from having it.
pub(super) enum Cause<'a> {
    NoNodes,
    TooManyPods,
    /// Every node refuses pods of this kind.
    Refused(&'a Kind),
    /// No node that accepts this kind has that much of one resource.
    Lacks(&'a Kind, &'a ResourceName, u64),
    /// No node has the NUMA nodes for one pod of this kind.
    NumaNodes(&'a Kind, NumaShortage),
    Kept(Kept),
    /// Only so many pods fit; with a required topology, in the domain of this node.
    Room(u32, Option<VertexId>),
    /// Resources suffice, but with this rule only so many pods fit.
    Rule(Rule<'a>, u32),
    Promised {
        owner: JobId,
        start: Time,
        refusal: Option<Refusal>,
    },
    Behind(Option<JobId>),
}

/// Why a job may not borrow reserved room.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Limit,
    NoLimit,
    /// A forecast would do, but it has none.
    Unknown,
    Forecast,
    /// Like jobs that still run speak against its forecast.
    Doubted,
    Overruns,
}

/// Whether some node that accepts `kind` has `amounts` free.
fn any_node_has(fleet: &Fleet, kind: &Kind, amounts: &[(ResourceId, u64)], when: When) -> bool {
    let nodes = Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes);
    let mut nodes = (nodes.and(fleet.graph.with_room(amounts, when.horizon()))).into_iter();
    nodes.any(|node| {
        (amounts.iter()).all(|&(id, amount)| fleet.graph.free(node, id, when) >= amount)
    })
}

impl<'a> Need<'a> {
    pub(super) fn new(fleet: &'a Fleet, ask: &'a Ask, required: &'a [String]) -> Self {
        let is_whole_nodes = match &ask.kinds[..] {
            [kind] if ask.minimum > 1 => {
                let two = kind
                    .pod
                    .request
                    .iter()
                    .map(|&(id, n)| (id, n.saturating_mul(2)));
                !any_node_has(fleet, kind, &two.collect::<Vec<_>>(), When::Empty)
            }
            _ => false,
        };
        Self {
            fleet,
            ask,
            required,
            is_whole_nodes,
        }
    }
}

impl<'a> Cause<'a> {
    pub(super) fn shortage(
        fleet: &'a Fleet,
        ask: &'a Ask,
        when: When,
        (fit, place): (u32, Option<VertexId>),
    ) -> Self {
        if ask.minimum > MOST_PODS {
            return Self::TooManyPods;
        }
        if fleet.node_count() == 0 {
            return Self::NoNodes;
        }
        let is_needed = |kind: &&Kind| {
            ask.kinds.len() == 1 || ask.total.saturating_sub(kind.count) < ask.minimum
        };
        let particular = ask.kinds.iter().filter(is_needed).find_map(|kind| {
            if fleet.eligibility(&kind.eligibility_id).nodes.is_empty() {
                return Some(Self::Refused(kind));
            }
            let mut named = kind.pod.shape.request.iter().zip(&kind.pod.request);
            match named.find(|(_, one)| !any_node_has(fleet, kind, &[**one], when)) {
                Some(((name, amount), _)) => Some(Self::Lacks(kind, name, amount)),
                None => Some(Self::NumaNodes(
                    kind,
                    NumaShortage::of(fleet, ask, kind, when)?,
                )),
            }
        });
        particular.unwrap_or(Self::Room(fit, place))
    }
}

impl Why<'_> {
    pub(super) fn reason(&self) -> Reason {
        let (mut message, mut figures) = (String::new(), Figures::default());
        // Writing to a string cannot fail.
        let _ = self.write(&mut message, &mut figures);
        figures.into_reason(self.code(), message)
    }

    fn code(&self) -> ReasonCode {
        let is_closed = |kind: &Kind| {
            let refusals = self
                .need
                .fleet
                .refusals(&kind.eligibility_id, &kind.pod.shape);
            refusals.iter().any(|it| it.is_closed)
        };
        match (self.prospect, &self.cause) {
            (_, Cause::Refused(kind)) if is_closed(kind) => ReasonCode::PoolClosed,
            (Prospect::Unsatisfiable, _) => ReasonCode::Unsatisfiable,
            (_, Cause::Rule(..)) => ReasonCode::PodConstraints,
            (_, Cause::Kept(kept)) if !kept.is_own => ReasonCode::Reserved,
            (_, Cause::Promised { .. }) => ReasonCode::Reserved,
            (_, Cause::Behind(_)) => ReasonCode::Behind,
            _ => ReasonCode::Resources,
        }
    }

    fn write_need(&self, f: &mut String, figures: &mut Figures) -> fmt::Result {
        let Need { ask, required, .. } = self.need;
        let more = if self.is_growing { " more" } else { "" };
        let pods = |figures: &mut Figures| {
            figures
                .state(Measure::Needed, ResourceName::PODS, ask.minimum)
                .named()
        };
        let at_least = if ask.total > ask.minimum {
            "at least "
        } else {
            ""
        };
        match &ask.kinds[..] {
            [kind] => {
                let request = &kind.pod.shape.request;
                match ask.minimum {
                    1 if !self.is_growing => write!(f, "needs ")?,
                    _ if self.need.is_whole_nodes => {
                        let nodes = figures.state(Measure::Needed, NODES, ask.minimum);
                        write!(f, "needs {nodes}{more} nodes with ")?
                    }
                    _ => write!(f, "needs room for {at_least}{}{more} of ", pods(figures))?,
                }
                write!(f, "{}", figures.state_all(Measure::Needed, request))?;
            }
            kinds => {
                let listed = kinds.iter().take(LISTED);
                let listed =
                    listed.map(|kind| format!("{} of {}", kind.count, kind.pod.shape.request));
                let rest = if kinds.len() > LISTED {
                    " and others"
                } else {
                    ""
                };
                write!(
                    f,
                    "needs room for {}{more} ({}{rest})",
                    pods(figures),
                    join(listed, " and ")
                )?;
            }
        }
        match (required, self.is_growing) {
            ([], _) => Ok(()),
            (_, true) => write!(f, " in its own {}", required.join(" and ")),
            (_, false) => write!(f, " in one {}", required.join(" and ")),
        }
    }

    fn write_cause(&self, f: &mut String, figures: &mut Figures) -> fmt::Result {
        let fleet = self.need.fleet;
        let is_idle = self.prospect == Prospect::Unsatisfiable;
        match self.cause {
            Cause::NoNodes => f.write_str("the pool has no nodes"),
            Cause::TooManyPods => {
                let most = figures.state(Measure::Limit, ResourceName::PODS, MOST_PODS);
                write!(f, "at most {most} pods can start together")
            }
            Cause::Refused(_) => f.write_str("no node accepts it"),
            Cause::Lacks(kind, name, amount) => {
                let nodes = &fleet.eligibility(&kind.eligibility_id).nodes;
                let which = if nodes.len() < fleet.node_count() {
                    " that accepts it"
                } else {
                    ""
                };
                // No figure is added: it would repeat the need, or be true of only some pods.
                let needed = Figures::default().state(Measure::Needed, name.clone(), amount);
                write!(f, "no node{which} has {}", needed.named())?;
                let id = fleet.graph.find_resource(name.as_str());
                let size = |node| Some(fleet.graph.room(node, id?, Horizon::Empty));
                match is_idle.then(|| nodes.iter().filter_map(size).max().unwrap_or(0)) {
                    None => f.write_str(" free"),
                    Some(0) => Ok(()),
                    Some(most) => {
                        let most = figures.state(Measure::Limit, name.clone(), most as u64);
                        write!(f, " (the most is {most})")
                    }
                }
            }
            Cause::NumaNodes(_, ref shortage) => shortage.write(f, figures),
            Cause::Kept(Kept { node, is_own }) => {
                let node = fleet.name(node).map_or("", |name| name.as_str());
                if is_own {
                    write!(
                        f,
                        "room is kept for it on node {node}, but not all that it needs is free"
                    )
                } else {
                    write!(
                        f,
                        "the room on node {node} is kept for a deleted pod's successor"
                    )
                }
            }
            Cause::Room(fit, place) => {
                self.write_room(f, figures, fit, place)?;
                f.write_str(if is_idle {
                    ", even with every node empty"
                } else {
                    ""
                })
            }
            Cause::Rule(rule, 0) => write!(f, "{rule} rules out the nodes with room"),
            Cause::Rule(rule, fit) => {
                write!(f, "{rule} leaves room for {}", self.fit(figures, fit))
            }
            Cause::Promised {
                owner,
                start,
                refusal,
            } => {
                let start = Clock(start, self.now);
                write!(f, "the room is reserved for job {owner} from {start}")?;
                f.write_str(match refusal {
                    None => "",
                    Some(Refusal::Limit) => ", before this job's limit would end",
                    Some(Refusal::NoLimit) => ", and only a job with a time limit may borrow it",
                    Some(Refusal::Unknown) => {
                        ", and only a job with a time limit may borrow it, or one like earlier runs"
                    }
                    Some(Refusal::Forecast) => ", before this job is expected to end",
                    Some(Refusal::Doubted) => {
                        ", and jobs like this one are still running, with no end in sight"
                    }
                    Some(Refusal::Overruns) => ", and jobs that borrowed it have run late",
                })
            }
            Cause::Behind(Some(job)) => write!(f, "job {job} goes first"),
            Cause::Behind(None) => f.write_str("jobs ahead of it go first"),
        }
    }

    /// How many of its pods fit, in the unit in which its need was stated.
    fn fit(&self, figures: &mut Figures, pods: u32) -> Figure {
        let unit = if self.need.is_whole_nodes {
            NODES
        } else {
            ResourceName::PODS
        };
        let measure = match self.prospect {
            Prospect::Unsatisfiable => Measure::Limit,
            _ => Measure::Available,
        };
        figures.state(measure, unit, pods)
    }

    fn write_room(
        &self,
        f: &mut String,
        figures: &mut Figures,
        fit: u32,
        place: Option<VertexId>,
    ) -> fmt::Result {
        let Need {
            fleet,
            ask,
            required,
            ..
        } = self.need;
        match place.and_then(|node| fleet.node(node)) {
            Some(node) => {
                let names = required.iter().filter_map(|key| {
                    Some(format!(
                        "{} {}",
                        key.rsplit('/').next()?,
                        node.labels.get(key)?
                    ))
                });
                f.write_str(&join(names, ", "))?;
            }
            None if !required.is_empty() && self.is_growing => {
                return f.write_str("it has no room");
            }
            None if !required.is_empty() => {
                let labels = required.join(" and ");
                return write!(f, "no node with room for it has the label {labels}");
            }
            None if ask.minimum == 1 => return f.write_str("no one node has all of that free"),
            None => f.write_str("the pool")?,
        }
        let fit = self.fit(figures, fit);
        if self.need.is_whole_nodes && self.prospect != Prospect::Unsatisfiable {
            write!(f, " has {fit} free")
        } else {
            write!(f, " has room for {fit}")
        }
    }

    fn write_refusals(&self, f: &mut String) -> fmt::Result {
        let kind = match (&self.cause, &self.need.ask.kinds[..]) {
            (Cause::Refused(kind) | Cause::Lacks(kind, ..) | Cause::NumaNodes(kind, _), _) => *kind,
            (Cause::Room(..), [kind]) => kind,
            _ => return Ok(()),
        };
        let shape = &kind.pod.shape;
        let refusals = self.need.fleet.refusals(&kind.eligibility_id, shape);
        for refusers in refusals.iter().take(LISTED) {
            let verb = if refusers.nodes == 1 { "is" } else { "are" };
            let nodes = Counted(refusers.nodes, "node");
            write!(f, "; {nodes} {verb} {}", refusers.cause)?;
            if refusers.is_node_affinity {
                write!(f, " ({})", node_affinity(shape))?;
            }
        }
        Ok(())
    }

    fn write(&self, f: &mut String, figures: &mut Figures) -> fmt::Result {
        self.write_need(f, figures)?;
        f.write_str("; ")?;
        self.write_cause(f, figures)?;
        self.write_refusals(f)?;
        match (self.reserved_for, self.prospect, self.code()) {
            (Some(start), ..) => write!(f, "; reserved for {}", Clock(start, self.now)),
            _ if matches!(self.cause, Cause::Kept(_)) => Ok(()),
            (None, Prospect::Blocked, ReasonCode::Resources) => {
                let own = if self.is_growing {
                    "its own pods, "
                } else {
                    ""
                };
                write!(
                    f,
                    "; nothing is reserved, because the room is held by {own}services or other \
                     schedulers' pods, which have no end"
                )
            }
            _ => Ok(()),
        }
    }
}
