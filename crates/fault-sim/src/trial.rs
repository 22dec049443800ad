//! One seed, from an empty cluster to a verdict.

use std::{cell::RefCell, ops::Range, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use sluice_checker::{
    Breach, Form, History, JobRecord, SlotRecord, Tenant, Violation, WORK_LABEL, Work, check,
};
use sluice_model_store::JobRow;
use tokio::time::{sleep, timeout};

use crate::{
    PEERS, Simulation, Submission, drafts, node_of,
    plan::{Blow, NODE_CPUS, Plan, Strike, WINDOW},
    simulate,
};

/// Allows for Kubernetes' pauses before it replaces a Job's pods, and Sluice's between attempts.
const PATIENCE: Duration = Duration::from_mins(30);
const POLL: Duration = Duration::from_secs(1);
/// The node of a tenant who has nothing to do with the rest, and must never be kept waiting for long.
const BYSTANDER: &str = "bystander";

pub struct Verdict {
    pub violations: Vec<Violation>,
    pub history: History,
    /// How much virtual time it took.
    pub took: Duration,
}

pub fn trial(seed: u64) -> Verdict {
    let plan = Plan::of(seed);
    simulate(seed, &plan.settings, async |sim| {
        let diary = vec![format!("{} nodes, {:?}", plan.nodes, plan.settings)];
        let notes = RefCell::new(History {
            diary,
            work: plan.work.clone(),
            ..History::default()
        });
        Trial { sim, notes }.run(&plan).await
    })
}

struct Trial<'a> {
    sim: &'a Simulation,
    /// What neither the API server nor the store knows.
    notes: RefCell<History>,
}

impl Trial<'_> {
    async fn run(&self, plan: &Plan) -> Verdict {
        let sim = self.sim;
        for tenant in Tenant::ALL {
            let limit = tenant
                .cpu_limit()
                .map(|cpus| json!({"limit": {"cpu": cpus}}));
            sim.create(&drafts::queue(
                &tenant.name(),
                &limit.unwrap_or_else(|| json!({})),
            ));
        }
        (0..plan.nodes).for_each(|it| sim.create(&drafts::node(&format!("n{it}"), NODE_CPUS)));
        let mut own = drafts::node(BYSTANDER, 1);
        own["spec"]["taints"] = json!([{"key": BYSTANDER, "effect": "NoSchedule"}]);
        sim.create(&own);

        let arrivals = plan.work.iter().map(|work| self.submit(work));
        let strikes = plan.strikes.iter().enumerate();
        let strikes = strikes.map(|(number, strike)| self.strike(strike, number));
        futures::future::join3(join_all(arrivals), join_all(strikes), self.stand_by()).await;
        let verdict = self.verdict().await;
        if !verdict.violations.is_empty() {
            return verdict;
        }
        // Room or quota that has leaked in a service's memory shows in no table, but keeps these waiting.
        let fillers = Tenant::ALL.map(|tenant| {
            let pods = tenant
                .cpu_limit()
                .map_or(plan.nodes, |it| plan.nodes.min(it / NODE_CPUS));
            Work::job(&format!("fill-{}", tenant.name()), tenant, pods, NODE_CPUS)
        });
        join_all(fillers.iter().map(|work| self.submit(work))).await;
        self.notes.borrow_mut().work.extend(fillers);
        self.verdict().await
    }

    async fn submit(&self, work: &Work) {
        sleep(work.at).await;
        let (sim, pod) = (self.sim, pod(work));
        let mut job = drafts::job(&pod, work.pods);
        // A Job that has spent its retries on lost nodes fails, and rightly.
        job["spec"]["backoffLimit"] = 1000.into();
        match (work.form, work.by_grpc) {
            (Form::Pod, false) => sim.create(&pod),
            (Form::Job, false) => sim.create(&job),
            (Form::Group, false) => {
                for index in 0..work.pods {
                    let mut pod = pod.clone();
                    let meta = &mut pod["metadata"];
                    meta["name"] = format!("{}-{index}", work.name).into();
                    meta["annotations"]["sluice.dev/group"] = work.name.as_str().into();
                    meta["annotations"]["sluice.dev/group-size"] = work.pods.to_string().into();
                    sim.create(&pod);
                    sleep(sim.dice.millis(0..50)).await;
                }
            }
            (Form::Pod, true) => drop(sim.submit(&Submission::One(pod)).await),
            (Form::Job, true) => drop(sim.submit(&Submission::One(job)).await),
            (Form::Group, true) => drop(sim.submit(&Submission::Gang(pod, work.pods)).await),
        }
    }

    fn note(&self, line: &str) {
        tracing::info!("{line}");
        let line = format!("{:.3} {line}", self.sim.clock.timestamp());
        self.notes.borrow_mut().diary.push(line);
    }

    async fn strike(&self, strike: &Strike, number: usize) {
        let (sim, api) = (self.sim, &self.sim.kubernetes.api);
        sleep(strike.at).await;
        // Faults do most harm while something is under way.
        for _ in 0..sim.dice.number(1..5) {
            timeout(Duration::from_millis(500), api.changed())
                .await
                .ok();
        }
        self.note(&format!("begins {strike:?}"));
        let began = sim.clock.elapsed();
        match strike.blow {
            Blow::Fault(fault) => sim.strike(fault, strike.lasts).await,
            Blow::RemoveNode => {
                let nodes = api.list(|it: &Node| it.metadata.name.as_deref() != Some(BYSTANDER));
                if !nodes.is_empty() {
                    api.remove(&*sim.dice.pick(&nodes), None);
                    sleep(strike.lasts).await;
                    sim.create(&drafts::node(&format!("new{number}"), NODE_CPUS));
                }
            }
        }
        self.notes
            .borrow_mut()
            .faults
            .push(began..sim.clock.elapsed());
        self.note(&format!("ends {strike:?}"));
    }

    async fn stand_by(&self) {
        let sim = self.sim;
        sleep(sim.dice.millis(0..2 * WINDOW)).await;
        let mut pod = drafts::pod(BYSTANDER, 1, Some(0.1));
        pod["spec"]["tolerations"] = json!([{"key": BYSTANDER, "operator": "Exists"}]);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": BYSTANDER});
        sim.create(&pod);
        let (created, api) = (sim.clock.elapsed(), &sim.kubernetes.api);
        let is_bound = || sim.pods().iter().any(|it| node_of(it) == Some(BYSTANDER));
        let bound = async {
            while !is_bound() {
                api.changed().await;
            }
        };
        timeout(PATIENCE, bound).await.ok();
        let wait: Range<Duration> = created..sim.clock.elapsed();
        self.notes.borrow_mut().bystander_waits.push(wait);
    }

    /// Waits until the checker has no complaint. What went wrong once stays in the history.
    async fn verdict(&self) -> Verdict {
        let (sim, began) = (self.sim, self.sim.clock.elapsed());
        loop {
            let waited = sim.clock.elapsed() - began;
            sleep(POLL.max(waited / 8)).await;
            let (rows, is_late) = (sim.store().jobs(), waited > PATIENCE);
            if !is_late && !rows.iter().all(|it| it.record.status.closed) {
                continue;
            }
            let history = self.history(&rows);
            let mut violations = check(&history);
            // Postgres would have refused these rows too, and left their jobs out.
            violations.extend(
                sim.store()
                    .refusals()
                    .into_iter()
                    .map(|it| (Breach::Lost, it)),
            );
            if violations.is_empty() || is_late {
                return Verdict {
                    violations,
                    history,
                    took: sim.clock.elapsed(),
                };
            }
        }
    }

    fn history(&self, rows: &[JobRow]) -> History {
        let holdings = self.sim.store().holdings().into_iter();
        let charged = holdings.filter(|it| it.amount > 0);
        History {
            events: self.sim.kubernetes.api.history(),
            jobs: rows.iter().map(job_record).collect(),
            slots: rows.iter().flat_map(slot_records).collect(),
            charged_queues: charged.map(|it| it.account.queue.to_string()).collect(),
            ..self.notes.borrow().clone()
        }
    }
}

fn pod(work: &Work) -> Value {
    let mut pod = drafts::pod(&work.name, work.cpus, Some(work.lasts.as_secs_f64()));
    let meta = &mut pod["metadata"];
    meta["labels"][WORK_LABEL] = work.name.as_str().into();
    meta["annotations"]["sluice.dev/queue"] = work.tenant.name().into();
    meta["annotations"][PEERS] = work.pods.to_string().into();
    pod["spec"]["priority"] = if work.urgent { 100 } else { 0 }.into();
    pod
}

fn job_record(row: &JobRow) -> JobRecord {
    let status = &row.record.status;
    let steps = row.transitions.iter().map(|it| {
        let at = jiff::Timestamp::from_millisecond(it.at.0).unwrap_or_default();
        let reason = it
            .reason
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        format!("{at:.3} {} {} {reason}", it.to, it.attempt.0)
    });
    JobRecord {
        name: row.record.name.to_string(),
        state: status.state.to_string(),
        closed: status.closed,
        reason: status.reason.as_ref().map(ToString::to_string),
        steps: steps.collect(),
    }
}

fn slot_records(row: &JobRow) -> impl Iterator<Item = SlotRecord> {
    row.assignments.iter().map(|it| SlotRecord {
        work: row.record.name.to_string(),
        node: it.node.to_string(),
        pod_uid: it.pod.as_ref().map(|pod| pod.uid.to_string()),
        slurm_id: None,
        is_released: it.released_at.is_some(),
    })
}
