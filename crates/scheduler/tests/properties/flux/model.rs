//! Fluxion's rules, followed slowly: no index, no summary, every booking looked at every time.

use std::collections::{BTreeMap, BTreeSet};

use sluice_scheduler::flux::{
    Allocation, Constraint, Count, CountStep, Jobspec, Outcome, Resource, Vertex,
};

/// Positions in the list of vertices. With each vertex is all that is beneath it.
type Held = BTreeSet<usize>;

pub(super) struct Model {
    vertices: Vec<Vertex>,
    /// In the order that the policy takes them.
    children: Vec<Vec<usize>>,
    root: usize,
    bookings: BTreeMap<u64, Booking>,
    pub(super) down: BTreeSet<String>,
}

pub(super) struct Booking {
    start: u64,
    end: u64,
    held: Held,
}

impl Model {
    pub(super) fn new(vertices: Vec<Vertex>, highest_first: bool) -> Self {
        let mut order = Vec::from_iter(0..vertices.len());
        order.sort_by_key(|&v| {
            if highest_first {
                -vertices[v].id
            } else {
                vertices[v].id
            }
        });
        let children_of = |parent| {
            let all = order.iter().copied();
            all.filter(|&v| vertices[v].parent == Some(parent))
                .collect()
        };
        Self {
            children: (0..vertices.len()).map(children_of).collect(),
            root: vertices.iter().position(|v| v.parent.is_none()).unwrap(),
            vertices,
            bookings: BTreeMap::new(),
            down: BTreeSet::new(),
        }
    }

    pub(super) fn satisfiable(&self, job: &Jobspec) -> bool {
        self.place(job, &Held::new()).is_some()
    }

    /// The answer, and the booking that goes with it.
    pub(super) fn find(&self, job: &Jobspec, may_wait: bool) -> (Outcome, Option<Booking>) {
        let ends = self.bookings.values().map(|booking| booking.end);
        let times = BTreeSet::from_iter(ends.filter(|_| may_wait).chain([0]));
        let Some(booking) = times.into_iter().find_map(|at| self.place_at(job, at)) else {
            let outcome = if self.satisfiable(job) {
                Outcome::Busy
            } else {
                Outcome::Unsatisfiable
            };
            return (outcome, None);
        };
        let nodes = booking.held.iter().filter_map(|&v| self.node_above(v));
        let nodes = BTreeSet::from_iter(nodes.map(|node| node.name.as_str().into()));
        let (at, nodes) = (booking.start, nodes.into_iter().collect());
        let outcome = match at {
            0 => Outcome::Allocated(Allocation { at, nodes }),
            _ => Outcome::Reserved(Allocation { at, nodes }),
        };
        (outcome, Some(booking))
    }

    pub(super) fn book(&mut self, id: u64, booking: Option<Booking>) {
        self.bookings.extend(booking.map(|booking| (id, booking)));
    }

    pub(super) fn cancel(&mut self, id: u64) -> bool {
        self.bookings.remove(&id).is_some()
    }

    fn place_at(&self, job: &Jobspec, start: u64) -> Option<Booking> {
        let end = start + job.duration;
        let mut taken = self.barred(|node| !self.down.contains(&node.name));
        taken.extend(self.in_use(start, end));
        let held = self.place(job, &taken)?;
        Some(Booking { start, end, held })
    }

    /// Like leaves of one parent stand in for each other, so only the most in use at once matters.
    fn in_use(&self, start: u64, end: u64) -> Held {
        let starts = self.bookings.values().map(|booking| booking.start);
        let mut used = Held::new();
        for at in starts.filter(|at| (start..end).contains(at)).chain([start]) {
            let active = self
                .bookings
                .values()
                .filter(|b| (b.start..b.end).contains(&at));
            let mut now = Held::new();
            for &vertex in active.flat_map(|booking| &booking.held) {
                let twin = self
                    .twins(vertex)
                    .into_iter()
                    .find(|twin| !now.contains(twin));
                now.insert(twin.expect("nothing is overbooked"));
            }
            used.extend(now);
        }
        used
    }

    fn twins(&self, vertex: usize) -> Vec<usize> {
        let Vertex { parent, kind, .. } = &self.vertices[vertex];
        match parent {
            Some(parent) if self.children[vertex].is_empty() && kind != "node" => {
                self.of_kind(&self.children[*parent], kind)
            }
            _ => vec![vertex],
        }
    }

    fn barred(&self, admits: impl Fn(&Vertex) -> bool) -> Held {
        let all = 0..self.vertices.len();
        all.filter(|&v| self.node_above(v).is_some_and(|node| !admits(node)))
            .collect()
    }

    fn place(&self, job: &Jobspec, taken: &Held) -> Option<Held> {
        let all = self.subtree(self.root);
        let barred = self.barred(|node| allows(job, node));
        let after = self.take_each(&job.resources, &all, &barred, false, taken)?;
        Some(&after - taken)
    }

    /// This and the other `take` functions return `taken` with what they add to it. They count
    /// nothing that is `barred`, but may hold it as part of a larger whole.
    fn take_each(
        &self,
        requests: &[Resource],
        among: &[usize],
        barred: &Held,
        exclusive: bool,
        taken: &Held,
    ) -> Option<Held> {
        requests.iter().try_fold(taken.clone(), |taken, request| {
            let take = |count| match request.kind.as_str() {
                "slot" => self.take_slots(request, count, among, barred, &taken),
                _ => self.take_vertices(
                    request,
                    count,
                    among,
                    barred,
                    exclusive || request.exclusive,
                    &taken,
                ),
            };
            permitted(&request.count).into_iter().map_while(take).last()
        })
    }

    fn take_slots(
        &self,
        slot: &Resource,
        mut count: u64,
        among: &[usize],
        barred: &Held,
        taken: &Held,
    ) -> Option<Held> {
        let contents = self.of_kind(among, &slot.with[0].kind);
        let mut parents = Vec::from_iter(contents.iter().map(|&v| self.vertices[v].parent));
        parents.dedup();
        let mut taken = taken.clone();
        for parent in parents.into_iter().flatten() {
            while count > 0
                && let Some(more) =
                    self.take_each(&slot.with, &self.children[parent], barred, true, &taken)
            {
                (taken, count) = (more, count - 1);
            }
        }
        (count == 0).then_some(taken)
    }

    fn take_vertices(
        &self,
        request: &Resource,
        mut count: u64,
        among: &[usize],
        barred: &Held,
        exclusive: bool,
        taken: &Held,
    ) -> Option<Held> {
        let mut taken = taken.clone();
        for vertex in self.of_kind(among, &request.kind) {
            let whole = self.subtree(vertex);
            let needed = if exclusive { &whole[..] } else { &whole[..1] };
            if count > 0
                && !barred.contains(&vertex)
                && !needed.iter().any(|v| taken.contains(v))
                && let Some(more) =
                    self.take_each(&request.with, &whole[1..], barred, exclusive, &taken)
            {
                taken = more;
                taken.extend(whole.iter().filter(|_| exclusive));
                count = count.saturating_sub(self.vertices[vertex].size);
            }
        }
        (count == 0).then_some(taken)
    }

    fn of_kind(&self, among: &[usize], kind: &str) -> Vec<usize> {
        among
            .iter()
            .copied()
            .filter(|&v| self.vertices[v].kind == kind)
            .collect()
    }

    fn subtree(&self, vertex: usize) -> Vec<usize> {
        let beneath = self.children[vertex]
            .iter()
            .flat_map(|&child| self.subtree(child));
        [vertex].into_iter().chain(beneath).collect()
    }

    fn node_above(&self, vertex: usize) -> Option<&Vertex> {
        let vertex = &self.vertices[vertex];
        if vertex.kind == "node" {
            Some(vertex)
        } else {
            self.node_above(vertex.parent?)
        }
    }
}

/// Rising, and cut off beyond anything that a test's graph has.
fn permitted(count: &Count) -> Vec<u64> {
    let next = |&last: &u64| match &count.step {
        CountStep::Add(operand) => last.checked_add(*operand),
        CountStep::Multiply(operand) => last.checked_mul(*operand),
        CountStep::Power(operand) => last.checked_pow(*operand as u32),
        CountStep::Listed(ranges) => ranges.iter().cloned().flatten().find(|&n| n > last),
    };
    let counts = std::iter::successors(Some(count.min), next);
    counts.take_while(|&n| n <= count.max.min(500)).collect()
}

fn allows(job: &Jobspec, node: &Vertex) -> bool {
    job.constraint
        .iter()
        .all(|constraint| holds(constraint, node))
}

fn holds(constraint: &Constraint, node: &Vertex) -> bool {
    let has = |name: &str| node.properties.iter().any(|property| property == name);
    match constraint {
        Constraint::Properties(names) => names.iter().all(|name| match name.strip_prefix('^') {
            Some(name) => !has(name),
            None => has(name),
        }),
        Constraint::Hostlist(names) => names.contains(&node.name),
        Constraint::And(all) => all.iter().all(|one| holds(one, node)),
        Constraint::Or(all) => all.iter().any(|one| holds(one, node)),
        Constraint::Not(all) => !all.iter().all(|one| holds(one, node)),
    }
}
