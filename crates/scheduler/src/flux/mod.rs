//! Fluxion's operations, on a graph whose time is always 0.

mod alternatives;
mod earliest;
mod input;
mod layout;
mod request;
mod search;

use rustc_hash::FxHashMap;
use sluice_model::Time;

use crate::{
    Policy,
    graph::{Amounts, Graph, Horizon, Set, When, Window},
};
pub use input::{
    Allocation, Constraint, Count, CountStep, Error, Jobspec, MAX_ALTERNATIVES, MAX_COUNT,
    MAX_DEPTH, MAX_DURATION, MAX_RESOURCES, Outcome, Resource, Vertex,
};
use layout::Layout;
use request::Request;
use search::{Context, Search, Taking};

/// A resource graph and the jobs booked on it. A booking never moves.
#[derive(Debug)]
pub struct Cluster {
    /// Its times count seconds.
    graph: Graph,
    layout: Layout,
    policy: Policy,
    /// Everything at or beneath a vertex that is down.
    down: Set,
    bookings: FxHashMap<u64, Booking>,
}

#[derive(Debug)]
struct Booking {
    window: Window,
    /// Sorted, with each resource of a vertex once.
    takings: Vec<Taking>,
}

impl Booking {
    fn by_vertex(&self) -> impl Iterator<Item = &[Taking]> {
        self.takings.chunk_by(|a, b| a.0 == b.0)
    }

    fn enter(&self, graph: &mut Graph, sign: i64) {
        for takings in self.by_vertex() {
            let amounts: Amounts = takings
                .iter()
                .map(|&(_, id, amount)| (id, amount))
                .collect();
            graph.book(takings[0].0, &amounts, sign, self.window);
        }
    }
}

impl Cluster {
    /// Every node starts idle.
    pub fn new(vertices: impl IntoIterator<Item = Vertex>, policy: Policy) -> Result<Self, Error> {
        let (mut graph, mut down) = (Graph::default(), Set::default());
        let highest_first = matches!(policy, Policy::HiNode | Policy::High);
        Ok(Self {
            layout: Layout::new(vertices.into_iter(), highest_first, &mut graph, &mut down)?,
            graph,
            policy,
            down,
            bookings: FxHashMap::default(),
        })
    }

    /// Books the job at time 0, if it fits then.
    pub fn allocate(&mut self, id: u64, jobspec: &Jobspec) -> Result<Outcome, Error> {
        self.submit(id, jobspec, false)
    }

    /// Books the job at the earliest time that it fits.
    pub fn reserve(&mut self, id: u64, jobspec: &Jobspec) -> Result<Outcome, Error> {
        self.submit(id, jobspec, true)
    }

    /// Whether the job would fit with every node idle and up.
    pub fn satisfiable(&mut self, jobspec: &Jobspec) -> Result<bool, Error> {
        let requests = Request::alternatives(jobspec, &self.layout, &self.graph)?;
        Ok(requests.iter().any(|request| self.could_fit(request)))
    }

    pub fn cancel(&mut self, id: u64) -> Result<(), Error> {
        let booking = self.bookings.remove(&id).ok_or(Error::UnknownJob(id))?;
        booking.enter(&mut self.graph, -1);
        Ok(())
    }

    /// The node keeps its jobs, and accepts none at any time.
    pub fn down(&mut self, node: &str) -> Result<(), Error> {
        self.set_down(node, true)
    }

    pub fn up(&mut self, node: &str) -> Result<(), Error> {
        self.set_down(node, false)
    }

    fn set_down(&mut self, name: &str, is_down: bool) -> Result<(), Error> {
        let node = self.layout.nodes.get(name);
        let node = *node.ok_or_else(|| Error::UnknownNode(name.into()))?;
        for vertex in self.layout.subtree(node) {
            let is_broken = self.layout.broken.contains(vertex);
            self.down.set(vertex, is_down || is_broken);
        }
        Ok(())
    }

    fn submit(&mut self, id: u64, jobspec: &Jobspec, may_wait: bool) -> Result<Outcome, Error> {
        if self.bookings.contains_key(&id) {
            return Err(Error::DuplicateJob(id));
        }
        let mut requests = Request::alternatives(jobspec, &self.layout, &self.graph)?;
        for request in &requests {
            let window = Window::until(Time(request.duration));
            let context = self.context(request, Horizon::Now);
            if let Some(takings) = Search::new(context, When::During(window)).find() {
                return Ok(Outcome::Allocated(self.book(id, window, takings)));
            }
        }
        requests.retain(|request| self.could_fit(request));
        if requests.is_empty() {
            return Ok(Outcome::Unsatisfiable);
        }
        if may_wait
            && let starts = requests.iter().filter_map(|request| self.earliest(request))
            // Of those that tie, this gives the first.
            && let Some((window, takings)) = starts.min_by_key(|(window, _)| window.start)
        {
            return Ok(Outcome::Reserved(self.book(id, window, takings)));
        }
        Ok(Outcome::Busy)
    }

    fn earliest(&mut self, request: &Request) -> Option<(Window, Vec<Taking>)> {
        let context = self.context(request, Horizon::Eventually);
        let ever_fits = Search::new(context, When::Eventually).fits();
        ever_fits.then(|| earliest::earliest(context))?
    }

    fn could_fit(&mut self, request: &Request) -> bool {
        let context = self.context(request, Horizon::Empty);
        Search::new(
            Context {
                down: None,
                ..context
            },
            When::Empty,
        )
        .fits()
    }

    fn context<'a>(&'a mut self, request: &'a Request, horizon: Horizon) -> Context<'a> {
        for entry in &request.entries {
            self.graph.watch(&entry.need, horizon);
        }
        Context {
            graph: &self.graph,
            layout: &self.layout,
            request,
            policy: self.policy,
            down: Some(&self.down).filter(|down| !down.is_empty()),
        }
    }

    fn book(&mut self, id: u64, window: Window, mut takings: Vec<Taking>) -> Allocation {
        takings.sort_unstable();
        takings.dedup_by(|next, kept| {
            let is_same = (next.0, next.1) == (kept.0, kept.1);
            kept.2 += if is_same { next.2 } else { 0 };
            is_same
        });
        let booking = Booking { window, takings };
        booking.enter(&mut self.graph, 1);
        let sites = &self.layout.sites;
        let mut nodes: Vec<_> = booking
            .by_vertex()
            .filter_map(|t| sites[t[0].0].node)
            .collect();
        nodes.dedup();
        let mut nodes: Vec<_> = nodes
            .iter()
            .filter_map(|&node| sites[node].name.clone())
            .collect();
        nodes.sort_unstable();
        self.bookings.insert(id, booking);
        let at = window.start.0.try_into().unwrap_or(0);
        Allocation { at, nodes }
    }
}
