//! The matcher's metrics and spans.

use std::{collections::HashMap, sync::LazyLock, time::Instant};

use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use sluice_model::{Change, JobId, Namespace, Plan, Time, Trace};
use sluice_runtime::{
    metrics,
    spans::{self, KeyValue, Past},
};

use crate::planner::Observer;

struct Metrics {
    passes: Histogram,
    starts: Counter,
    backfills: Counter,
    preemptions: Counter,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let proposals = metrics::counters("sluice_matcher_proposals", "Proposals sent to the queue");
    let of = |kind| proposals.get_or_create_owned(&[("kind", kind)]);
    Metrics {
        passes: metrics::register(
            "sluice_matcher_pass_duration_seconds",
            "Time to take in a pool's changes, plan and explain",
            metrics::latency(),
        ),
        starts: of("start"),
        backfills: of("backfill"),
        preemptions: of("preemption"),
    }
});

pub(crate) fn start() {
    LazyLock::force(&METRICS);
}

/// Times one pool's passes, and adds what they propose to the traces of its jobs.
pub(crate) struct Passes {
    traced: HashMap<JobId, (Trace, Namespace)>,
    began: Instant,
}

impl Passes {
    pub(crate) fn new() -> Self {
        Self {
            traced: HashMap::new(),
            began: Instant::now(),
        }
    }

    pub(crate) fn begin(&mut self) {
        self.began = Instant::now();
    }
}

impl Observer for Passes {
    fn changed(&mut self, change: &Change) {
        match change {
            _ if !spans::are_exported() => {}
            Change::PutJob(job) => {
                let traced = job.spec.trace.map(|trace| (trace, job.namespace.clone()));
                self.traced.extend(traced.map(|traced| (job.id, traced)));
            }
            Change::RemoveJob(id) => drop(self.traced.remove(id)),
            _ => {}
        }
    }

    /// Each proposal's span lasts as long as the pass that made it.
    fn planned(&mut self, plan: &Plan) {
        let (to, took) = (sluice_runtime::now(), self.began.elapsed());
        METRICS.passes.observe(took.as_secs_f64());
        let from = Time(to.0.saturating_sub_unsigned(took.as_millis() as u64));
        let span = |name, job: JobId, details: &[KeyValue]| {
            let Some((trace, namespace)) = self.traced.get(&job) else {
                return;
            };
            let about = [
                KeyValue::new("sluice.job.id", job.0),
                KeyValue::new("k8s.namespace.name", namespace.to_string()),
            ];
            let span = Past {
                name,
                from,
                to,
                failed: false,
                attributes: [&about, details].concat(),
            };
            span.export(*trace);
        };
        for start in &plan.starts {
            match start.backfill {
                true => METRICS.backfills.inc(),
                false => METRICS.starts.inc(),
            };
            let slots = KeyValue::new("sluice.slots", start.placements.len() as i64);
            let backfill = KeyValue::new("sluice.backfill", start.backfill);
            span("place", start.job, &[slots, backfill]);
        }
        for preemption in &plan.preemptions {
            METRICS.preemptions.inc();
            let victims = KeyValue::new("sluice.victims", preemption.victims.len() as i64);
            span("preempt", preemption.job, &[victims]);
        }
    }
}
