//! The queue's real leader and the real matcher, with this store and a scripted controller.

use std::{
    future,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use sluice_matcher::Planner;
use sluice_model::{InventoryChange, Phase, ReasonCode, Report, State};
use sluice_proto::internal::{Hello, PlanRequest, SyncRequest, SyncResponse};
use sluice_queue::term::{Dial, Error, LEASE_LIFE, Plans, Replica};
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, async_trait};

use super::Model;
use crate::{
    Control, Hook,
    contract::samples::{SECOND, node, report, submission},
};

/// No test waits longer, in virtual time.
const PATIENCE: Duration = Duration::from_secs(60);

/// What goes wrong around one replica, and the calls that it has made to the store.
#[derive(Default)]
struct Faults {
    calls: Mutex<Vec<(Instant, &'static str)>>,
    failing: Mutex<Option<&'static str>>,
    unanswered: Mutex<Option<&'static str>>,
    /// The addresses of matchers that cannot be reached.
    unreachable: Mutex<Vec<Option<&'static str>>>,
}

fn fail_if(fault: &Mutex<Option<&'static str>>, call: &str) -> Result<(), Error> {
    match *fault.lock().unwrap() == Some(call) {
        true => Err(Error::Unavailable(format!("{call} was made to fail"))),
        false => Ok(()),
    }
}

#[async_trait]
impl Hook for Faults {
    async fn before(&self, call: &'static str) -> Result<(), Error> {
        self.calls.lock().unwrap().push((Instant::now(), call));
        fail_if(&self.failing, call)
    }

    async fn after(&self, call: &'static str) -> Result<(), Error> {
        fail_if(&self.unanswered, call)
    }
}

#[async_trait]
impl Dial for Faults {
    async fn open(
        &self,
        address: Option<&str>,
        requests: BoxStream<'static, PlanRequest>,
    ) -> Result<Plans, Status> {
        if self.unreachable.lock().unwrap().contains(&address) {
            return Err(Status::unavailable("the matcher is down"));
        }
        let mut planner = Planner::new(&sluice_matcher::Config::default());
        Ok(requests
            .filter_map(move |it| future::ready(planner.handle(it).transpose()))
            .boxed())
    }
}

/// The controller's end of a term.
struct Controller {
    faults: Arc<Faults>,
    requests: mpsc::UnboundedSender<Result<SyncRequest, Status>>,
    responses: mpsc::Receiver<Result<SyncResponse, Status>>,
    sequence: u64,
    term: JoinHandle<()>,
}

impl Controller {
    async fn attach(model: &Model, instance: &str) -> Result<Self, Status> {
        let faults = Arc::new(Faults::default());
        let replica = Replica {
            config: Arc::default(),
            store: Arc::new(model.store.with_hook(faults.clone())),
            clock: model.clock.clone(),
            matchers: faults.clone(),
            wakes: model.store.wakes(),
        };
        let hello = Hello {
            cluster: "home".into(),
            pools: vec!["default".into()],
            instance: instance.into(),
            ..Default::default()
        };
        let term = replica.begin_term(hello).await?;
        let ((requests, inbound), (outbound, responses)) =
            (mpsc::unbounded_channel(), mpsc::channel(1024));
        let inbound = UnboundedReceiverStream::new(inbound).boxed();
        let term = tokio::spawn(term.run(inbound, outbound, future::pending()));
        Ok(Self {
            faults,
            requests,
            responses,
            sequence: 0,
            term,
        })
    }

    /// Attaches, and sends a snapshot with one node that has room for one pod.
    async fn start(model: &Model, reports: &[Report]) -> Self {
        let mut controller = Self::attach(model, "first").await.unwrap();
        controller.send(reports, true);
        controller
    }

    fn send(&mut self, reports: &[Report], synced: bool) {
        self.sequence += 1;
        let request = SyncRequest {
            inventory: vec![(&InventoryChange::PutNode(node("n"))).into()],
            reports: reports.iter().map(Into::into).collect(),
            synced,
            sequence: self.sequence,
            ..Default::default()
        };
        self.requests.send(Ok(request)).unwrap();
    }

    /// The first response that passes a test, or else why the term ended.
    async fn until(
        &mut self,
        test: impl Fn(&SyncResponse) -> bool,
    ) -> Result<SyncResponse, Status> {
        let found = async {
            loop {
                let response = self.responses.recv().await.unwrap()?;
                if test(&response) {
                    return Ok(response);
                }
            }
        };
        timeout(PATIENCE, found).await.unwrap()
    }

    /// All that it hears until this much time has passed.
    async fn hear_for(&mut self, time: Duration) -> Vec<SyncResponse> {
        sleep(time).await;
        std::iter::from_fn(|| self.responses.try_recv().ok())
            .map(Result::unwrap)
            .collect()
    }
}

fn binds(response: &SyncResponse) -> bool {
    response.orders.iter().any(|order| !order.bind.is_empty())
}

fn waiting(name: &str) -> [Report; 1] {
    [report(name, Phase::Waiting)]
}

fn states(model: &Model) -> Vec<State> {
    assert_eq!(model.store.refusals(), [""; 0]);
    model
        .store
        .jobs()
        .iter()
        .map(|it| it.record.status.state)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn one_commit_stores_a_pod_and_places_it_before_its_bind_is_ordered() {
    let model = Model::new();
    let mut controller = Controller::start(&model, &[]).await;
    controller.hear_for(SECOND + SECOND / 2).await;
    controller.faults.calls.lock().unwrap().clear();
    controller.send(&waiting("a"), false);
    let response = controller.until(binds).await.unwrap();
    assert_eq!(response.committed, controller.sequence);
    assert_eq!(states(&model), [State::Assumed]);
    assert_eq!(model.store.holdings()[0].amount, 1000);
    let calls = controller.faults.calls.lock().unwrap();
    assert_eq!(calls.iter().filter(|it| it.1 == "commit").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_placed_until_the_snapshot_is_whole() {
    let model = Model::new();
    let mut controller = Controller::attach(&model, "first").await.unwrap();
    controller.send(&waiting("a"), false);
    let heard = controller.hear_for(5 * SECOND).await;
    assert!(
        heard.len() >= 5
            && heard
                .iter()
                .all(|it| it.lease_millis == 6000 && it.committed == 0)
    );
    assert_eq!(states(&model), []);

    // The last of the snapshot shows that the node is full.
    controller.send(&[report("b", Phase::Bound("n".into()))], true);
    assert!(!controller.hear_for(5 * SECOND).await.iter().any(binds));
    assert_eq!(states(&model), [State::Dispatched, State::Running]);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_fails_or_loses_its_answer_orders_nothing_and_a_successor_carries_on() {
    for is_answer_lost in [false, true] {
        let model = Model::new();
        let mut controller = Controller::start(&model, &[]).await;
        controller.hear_for(SECOND).await;
        let faults = &controller.faults;
        let fault = if is_answer_lost {
            &faults.unanswered
        } else {
            &faults.failing
        };
        *fault.lock().unwrap() = Some("commit");
        controller.send(&waiting("a"), false);
        let ended = controller.until(|it| binds(it) || it.committed > 1).await;
        assert_eq!(ended.unwrap_err().code(), Code::Unavailable);
        assert_eq!(states(&model).len(), usize::from(is_answer_lost));

        let mut successor = Controller::start(&model, &waiting("a")).await;
        successor.until(binds).await.unwrap();
        assert_eq!(states(&model), [State::Assumed]);
        assert_eq!(model.store.jobs()[0].assignments.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_waits_for_a_killed_leader_but_not_for_one_that_left() {
    let model = Model::new();
    let mut first = Controller::start(&model, &[]).await;
    first.hear_for(3 * LEASE_LIFE).await;
    first.term.abort();
    let lease_millis = Duration::from_millis(6000);
    sleep(lease_millis).await;
    let refusal = Controller::attach(&model, "second").await.err().unwrap();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    sleep(LEASE_LIFE - lease_millis).await;
    // Nothing of a killed term goes on.
    let calls = first.faults.calls.lock().unwrap().clone();
    assert!(calls.iter().all(|(at, _)| at.elapsed() >= LEASE_LIFE));

    let second = Controller::attach(&model, "second").await.unwrap();
    drop(second.responses);
    second.term.await.unwrap();
    assert!(Controller::attach(&model, "third").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_orders_nothing() {
    let model = Model::new();
    let mut old = Controller::start(&model, &[]).await;
    old.hear_for(SECOND + SECOND / 2).await;
    let _new = Controller::attach(&model, "first").await.unwrap();
    old.send(&waiting("a"), false);
    assert!(
        old.until(binds)
            .await
            .unwrap_err()
            .message()
            .contains("taken over")
    );
    assert_eq!(states(&model), []);
}

#[tokio::test(start_paused = true)]
async fn notifications_bring_submissions_controls_and_dry_runs_before_the_next_poll() {
    let model = Model::new();
    let mut controller = Controller::start(&model, &[]).await;
    controller.hear_for(SECOND + SECOND / 10).await;
    let moment = SECOND / 10;

    let dry_run = model
        .store
        .ask_dry_run("home".into(), waiting("dry").into());
    sleep(moment).await;
    assert_eq!(model.store.dry_run_answer(dry_run).unwrap()[0].nodes, ["n"]);

    let job = model.store.submit(submission("a", &["home"]));
    let heard = controller.hear_for(moment).await;
    assert_eq!(
        heard
            .iter()
            .flat_map(|it| &it.creations)
            .next()
            .unwrap()
            .job_id,
        job.0
    );

    assert!(model.store.control(job, Control::Cancel));
    sleep(moment).await;
    assert_eq!(states(&model), [State::Cancelled]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_leaves_a_matcher_that_cannot_be_reached() {
    let model = Model::new();
    let mut controller = Controller::attach(&model, "first").await.unwrap();
    *controller.faults.unreachable.lock().unwrap() = vec![None, Some("m1")];
    controller.send(&waiting("a"), true);
    let mut run_with = async |matchers: &[&str]| {
        let mut heard = Vec::new();
        for _ in 0..7 {
            matchers.iter().for_each(|it| model.store.enlist(it, false));
            heard.extend(controller.hear_for(SECOND).await);
        }
        heard.iter().any(binds)
    };
    assert!(!run_with(&["m1"]).await);
    let reason = model.store.jobs().remove(0).record.status.reason;
    assert_eq!(reason.unwrap().code, ReasonCode::NoMatcher);
    assert!(run_with(&["m1", "m2"]).await);
}

#[tokio::test(start_paused = true)]
async fn the_same_inputs_give_the_same_history() {
    let history = async || {
        let (model, began) = (Model::new(), Instant::now());
        let reports = ["a", "b", "c", "d"].map(|name| report(name, Phase::Waiting));
        let mut controller = Controller::start(&model, &reports).await;
        model.store.submit(submission("e", &["home"]));
        let heard = controller.hear_for(90 * SECOND).await;
        let calls = controller.faults.calls.lock().unwrap();
        let calls = Vec::from_iter(calls.iter().map(|(at, call)| (*at - began, *call)));
        controller.term.abort();
        assert!(heard.iter().any(binds));
        format!("{heard:?} {calls:?} {:?}", model.store.jobs())
    };
    assert!(history().await == history().await);
}
