//! One seed, from an empty namespace to a verdict.

use std::{cell::RefCell, ops::Range, time::Duration};

use futures::future::join_all;
use kube::api::{DeleteParams, ListParams};
use sluice_checker::{History, Object, Tenant, Violation, Work, check};
use tokio::time::{Instant, sleep, timeout};

use super::{
    application, inject,
    neighbours::Neighbours,
    plan::{DAEMON_CPUS, NODE_CPUS, NODES, Plan, Strike, WINDOW},
    recorder::Recorder,
    rig::Rig,
    users::Users,
};
use crate::harness::Scope;

/// Kubernetes waits 80 s before it replaces four pods that a Job has lost, and twice that after five.
const PATIENCE: Duration = Duration::from_secs(200);

const BYSTANDER_PODS: u32 = 4;

type Failure = (Vec<Violation>, Box<History>);

struct Trial<'a> {
    rig: &'a Rig,
    t: &'a Scope,
    recorder: &'a Recorder,
    diary: RefCell<Vec<String>>,
    neighbours: &'a Neighbours,
    began: Instant,
    faults: RefCell<Vec<Range<Duration>>>,
    bystander_waits: RefCell<Vec<Range<Duration>>>,
}

/// Returns a few words on what happened. After a success the rig is fit for another seed.
pub(super) async fn run(
    rig: &Rig,
    neighbours: &Neighbours,
    namespace: &str,
    plan: &Plan,
) -> Result<String, Failure> {
    let t = &Scope::named(rig.stack.clone(), namespace).await;
    let mut recorder = Recorder::start(t).await;
    let users = Users::new(rig, t);
    neighbours.start_daemons(t).await;
    let cpus = (NODE_CPUS + DAEMON_CPUS).to_string();
    join_all((0..NODES).map(|it| t.node(&format!("n{it}")).cpu(&cpus).create())).await;
    let trial = Trial {
        rig,
        t,
        recorder: &recorder,
        diary: RefCell::default(),
        neighbours,
        began: Instant::now(),
        faults: RefCell::default(),
        bystander_waits: RefCell::default(),
    };
    let all_work = [plan.work.clone(), fillers()].concat();
    let story = async {
        let arrivals = plan.work.iter().map(async |work| {
            sleep(work.at).await;
            users.submit(work).await;
        });
        let strikes = plan.strikes.iter().enumerate();
        let strikes = strikes.map(|(number, strike)| trial.strike(strike, number));
        let bystanders = (0..BYSTANDER_PODS).map(async |number| {
            sleep(Duration::from_secs_f64(WINDOW) * number / (BYSTANDER_PODS - 1)).await;
            trial.stand_by(number).await;
        });
        tokio::join!(join_all(arrivals), join_all(strikes), join_all(bystanders));
        trial.verdict(&plan.work).await?;
        join_all(fillers().iter().map(|work| users.submit(work))).await;
        trial.verdict(&all_work).await
    };
    let verdict = tokio::select! {
        verdict = story => verdict,
        never = application::play(t, &recorder, &all_work) => match never {},
    };
    recorder.assert_gapless();
    assert_eq!(rig.dead(), [], "a replica has ended by itself");
    let history = verdict?;
    neighbours.stop_daemons(t);
    clear(t).await;
    Ok(summary(&history))
}

/// Room or quota that has leaked in a service's memory shows in no table, but keeps these waiting.
fn fillers() -> Vec<Work> {
    let filler = |tenant: Tenant| {
        let pods = tenant.cpu_limit().map_or(NODES, |it| it / NODE_CPUS);
        Work::job(&format!("fill-{}", tenant.name()), tenant, pods, NODE_CPUS)
    };
    Tenant::ALL.map(filler).into()
}

impl Trial<'_> {
    async fn strike(&self, strike: &Strike, number: usize) {
        sleep(strike.at).await;
        // Faults do most harm while something is under way.
        let mut events = self.recorder.events.subscribe();
        let _ = timeout(Duration::from_secs(1), events.changed()).await;
        let note = |what| {
            let line = format!("{:.3} {what} {strike:?}", jiff::Timestamp::now());
            self.diary.borrow_mut().push(line);
        };
        note("begins");
        let began = self.began.elapsed();
        inject::strike(self.rig, self.t, strike, number).await;
        self.faults.borrow_mut().push(began..self.began.elapsed());
        note("ends");
    }

    async fn stand_by(&self, number: u32) {
        let name = format!("{}-{number}", self.t.namespace);
        self.neighbours.create_bystander(&name).await;
        let created = self.began.elapsed();
        let _ = timeout(PATIENCE, self.neighbours.until_bystander_is_bound(&name)).await;
        self.bystander_waits
            .borrow_mut()
            .push(created..self.began.elapsed());
    }

    /// Waits until the checker has no complaint. What went wrong once stays in the history.
    async fn verdict(&self, work: &[Work]) -> Result<History, Failure> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            sleep(Duration::from_millis(250)).await;
            let is_late = Instant::now() > deadline;
            if !is_late && !Recorder::is_quiet(self.t, work.len()).await {
                continue;
            }
            let daemon_nodes = self.neighbours.daemon_nodes(self.t).await;
            let history = match self.recorder.read(self.rig, self.t).await {
                Err(_) if !is_late => continue,
                history => History {
                    work: work.to_vec(),
                    diary: self.diary.borrow().clone(),
                    faults: self.faults.borrow().clone(),
                    bystander_waits: self.bystander_waits.borrow().clone(),
                    daemon_cpus: DAEMON_CPUS,
                    daemon_nodes,
                    ..history.unwrap()
                },
            };
            match check(&history) {
                violations if violations.is_empty() => return Ok(history),
                violations if is_late => return Err((violations, history.into())),
                _ => sleep(Duration::from_millis(500)).await,
            }
        }
    }
}

/// The namespace itself stays, since deleting one costs the control plane more than a seed does.
async fn clear(t: &Scope) {
    let (how, all) = (DeleteParams::background(), ListParams::default());
    t.jobs().delete_collection(&how, &all).await.unwrap();
    t.pods().delete_collection(&how, &all).await.unwrap();
    let ours = all.labels(&format!("test={}", t.namespace));
    t.nodes().delete_collection(&how, &ours).await.unwrap();
    t.kubectl(&["delete", "queues.sluice.dev", "--all", "--wait=false"])
        .ok();
}

fn summary(history: &History) -> String {
    let steps = || history.jobs.iter().flat_map(|job| &job.steps);
    let count = |reason| steps().filter(|step| step.contains(reason)).count();
    let is_pod = |object: &Object| matches!(object, Object::Pod(_));
    let events = history.events.values();
    format!(
        "{} of {} jobs succeeded, {} changes to pods, {} preempted, {} timed out, {} lost a node, the bystander waited {:.1?} at most",
        (history.jobs.iter().filter(|it| it.state == "succeeded")).count(),
        history.jobs.len(),
        events.filter(|it| is_pod(&it.object)).count(),
        count("Preempted"),
        count("StartTimeout"),
        count("NodeLost"),
        (history
            .bystander_waits
            .iter()
            .map(|it| it.end - it.start)
            .max())
        .unwrap_or_default(),
    )
}
