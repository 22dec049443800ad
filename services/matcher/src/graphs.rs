//! The `Graphs` service: Fluxion's operations, on graphs that callers load.

use std::{collections::HashMap, sync::Arc};

use sluice_flux::{GraphLimits, Jobspec, Matcher};
use sluice_proto::v1::{self, MatchPolicy, MatchStatus, graphs_server};
use sluice_runtime::{Service, require_peer};
use sluice_scheduler::{Policy, flux::Outcome};
use tokio::sync::Mutex;
use tonic::{Request, Response, Status};

use crate::blocking;

/// These keep graphs from crowding out the pools that the same process plans.
const MOST_GRAPHS: usize = 8;
const MOST_BOOKINGS: u32 = 100_000;
const LIMITS: GraphLimits = GraphLimits {
    bytes: 512 << 20,
    vertices: 2_000_000,
};
const LONGEST_NAME: usize = 253;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Default)]
pub(crate) struct Graphs {
    loaded: Mutex<HashMap<String, Arc<Mutex<Graph>>>>,
    /// Loading takes the most memory, so loads take turns.
    loading: Arc<Mutex<()>>,
}

struct Graph {
    matcher: Matcher,
    bookings: u32,
}

#[tonic::async_trait]
impl graphs_server::Graphs for Graphs {
    async fn load_graph(
        &self,
        request: Request<v1::LoadGraphRequest>,
    ) -> Reply<v1::LoadGraphResponse> {
        let v1::LoadGraphRequest { graph, jgf, policy } = admit(request)?;
        check_name(&graph)?;
        let policy = read_policy(policy)?;
        let turn = Arc::clone(&self.loading).lock_owned().await;
        self.check_room(&graph).await?;
        let (matcher, _turn) = blocking(move || {
            let loaded = Matcher::load(jgf.as_slice(), policy, LIMITS);
            Ok((loaded.map_err(|error| invalid("jgf", &error))?, turn))
        })
        .await?;
        let response = v1::LoadGraphResponse {
            vertices: matcher.vertex_count() as u64,
            nodes: matcher.node_count() as u64,
        };
        tracing::info!(?graph, response.vertices, "loaded a graph");
        let loaded = Arc::new(Mutex::new(Graph {
            matcher,
            bookings: 0,
        }));
        self.loaded.lock().await.insert(graph, loaded);
        Ok(Response::new(response))
    }

    async fn delete_graph(
        &self,
        request: Request<v1::DeleteGraphRequest>,
    ) -> Reply<v1::DeleteGraphResponse> {
        let name = admit(request)?.graph;
        check_name(&name)?;
        let removed = self.loaded.lock().await.remove(&name);
        removed.ok_or_else(|| no_graph(&name))?;
        Ok(Response::new(v1::DeleteGraphResponse {}))
    }

    async fn allocate(&self, request: Request<v1::AllocateRequest>) -> Reply<v1::AllocateResponse> {
        let v1::AllocateRequest {
            graph,
            job_id,
            jobspec,
        } = admit(request)?;
        self.on(&graph, move |graph| {
            let result = Some(graph.book(Matcher::allocate, job_id, &jobspec)?);
            Ok(v1::AllocateResponse { result })
        })
        .await
    }

    async fn allocate_or_reserve(
        &self,
        request: Request<v1::AllocateOrReserveRequest>,
    ) -> Reply<v1::AllocateOrReserveResponse> {
        let v1::AllocateOrReserveRequest {
            graph,
            job_id,
            jobspec,
        } = admit(request)?;
        self.on(&graph, move |graph| {
            let result = Some(graph.book(Matcher::reserve, job_id, &jobspec)?);
            Ok(v1::AllocateOrReserveResponse { result })
        })
        .await
    }

    async fn check_satisfiability(
        &self,
        request: Request<v1::CheckSatisfiabilityRequest>,
    ) -> Reply<v1::CheckSatisfiabilityResponse> {
        let v1::CheckSatisfiabilityRequest { graph, jobspec } = admit(request)?;
        self.on(&graph, move |graph| {
            let answer = Jobspec::parse(&jobspec).and_then(|job| graph.matcher.satisfiable(job));
            let satisfiable = answer.map_err(refusal)?;
            Ok(v1::CheckSatisfiabilityResponse { satisfiable })
        })
        .await
    }

    async fn cancel_booking(
        &self,
        request: Request<v1::CancelBookingRequest>,
    ) -> Reply<v1::CancelBookingResponse> {
        let v1::CancelBookingRequest { graph, job_id } = admit(request)?;
        self.on(&graph, move |graph| {
            graph.matcher.cancel(job_id).map_err(refusal)?;
            graph.bookings -= 1;
            Ok(v1::CancelBookingResponse {})
        })
        .await
    }

    async fn mark_node_down(
        &self,
        request: Request<v1::MarkNodeDownRequest>,
    ) -> Reply<v1::MarkNodeDownResponse> {
        let v1::MarkNodeDownRequest { graph, node } = admit(request)?;
        self.on(&graph, move |graph| {
            graph.matcher.down(&node).map_err(refusal)?;
            Ok(v1::MarkNodeDownResponse {})
        })
        .await
    }

    async fn mark_node_up(
        &self,
        request: Request<v1::MarkNodeUpRequest>,
    ) -> Reply<v1::MarkNodeUpResponse> {
        let v1::MarkNodeUpRequest { graph, node } = admit(request)?;
        self.on(&graph, move |graph| {
            graph.matcher.up(&node).map_err(refusal)?;
            Ok(v1::MarkNodeUpResponse {})
        })
        .await
    }
}

impl Graphs {
    async fn check_room(&self, name: &str) -> Result<(), Status> {
        let loaded = self.loaded.lock().await;
        if loaded.contains_key(name) {
            let problem =
                format!("a graph is already named {name:?}; delete it or use another name");
            Err(Status::already_exists(problem))
        } else if loaded.len() >= MOST_GRAPHS {
            let names = Vec::from_iter(loaded.keys());
            let problem = format!("{MOST_GRAPHS} graphs are loaded; delete one of {names:?}");
            Err(Status::resource_exhausted(problem))
        } else {
            Ok(())
        }
    }

    async fn on<T: Send + 'static>(
        &self,
        name: &str,
        operation: impl FnOnce(&mut Graph) -> Result<T, Status> + Send + 'static,
    ) -> Reply<T> {
        check_name(name)?;
        let graph = self.loaded.lock().await.get(name).cloned();
        let mut graph = graph.ok_or_else(|| no_graph(name))?.lock_owned().await;
        blocking(move || operation(&mut graph))
            .await
            .map(Response::new)
    }
}

impl Graph {
    fn book(
        &mut self,
        how: fn(&mut Matcher, u64, Jobspec) -> Result<Outcome, sluice_flux::Error>,
        id: u64,
        jobspec: &str,
    ) -> Result<v1::MatchResult, Status> {
        if self.bookings >= MOST_BOOKINGS {
            let problem = format!("the graph has {MOST_BOOKINGS} bookings; cancel some");
            return Err(Status::resource_exhausted(problem));
        }
        let outcome = Jobspec::parse(jobspec).and_then(|job| how(&mut self.matcher, id, job));
        let (status, allocation) = match outcome.map_err(refusal)? {
            Outcome::Allocated(allocation) => (MatchStatus::Allocated, Some(allocation)),
            Outcome::Reserved(allocation) => (MatchStatus::Reserved, Some(allocation)),
            Outcome::Busy => (MatchStatus::Busy, None),
            Outcome::Unsatisfiable => (MatchStatus::Unsatisfiable, None),
        };
        self.bookings += u32::from(allocation.is_some());
        let (at_seconds, nodes) = allocation
            .map(|held| (held.at, held.nodes))
            .unwrap_or_default();
        Ok(v1::MatchResult {
            status: status.into(),
            at_seconds,
            nodes: nodes.iter().map(ToString::to_string).collect(),
        })
    }
}

fn admit<T>(request: Request<T>) -> Result<T, Status> {
    require_peer(&request, Service::ALL)?;
    Ok(request.into_inner())
}

fn check_name(name: &str) -> Result<(), Status> {
    match name.len() {
        1..=LONGEST_NAME => Ok(()),
        _ => Err(invalid(
            "graph",
            &format_args!("must be a name of 1 to {LONGEST_NAME} bytes"),
        )),
    }
}

fn read_policy(number: i32) -> Result<Policy, Status> {
    Ok(
        match MatchPolicy::try_from(number).map_err(|error| invalid("policy", &error))? {
            MatchPolicy::Unspecified | MatchPolicy::First => Policy::First,
            MatchPolicy::Lonode => Policy::LoNode,
            MatchPolicy::Hinode => Policy::HiNode,
            MatchPolicy::Low => Policy::Low,
            MatchPolicy::High => Policy::High,
        },
    )
}

fn no_graph(name: &str) -> Status {
    Status::not_found(format!(
        "no graph is named {name:?}; load it, again if the matcher has restarted"
    ))
}

fn invalid(field: &str, problem: &dyn std::fmt::Display) -> Status {
    Status::invalid_argument(format!("{field}: {problem}"))
}

fn refusal(error: sluice_flux::Error) -> Status {
    match error {
        sluice_flux::Error::Invalid(problem) => invalid("jobspec", &problem),
        sluice_flux::Error::NotFound(problem) => Status::not_found(problem),
        sluice_flux::Error::AlreadyBooked(problem) => Status::already_exists(problem),
    }
}
