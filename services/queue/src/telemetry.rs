//! The queue's metrics and spans.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};
use sluice_model::{Attempt, JobId, Reason, ReasonCode, State, Time, Trace};
use sluice_runtime::{
    metrics::{self, Counters},
    root_span,
    spans::{self, KeyValue, Past},
};

use crate::job::{Job, Stored, Transition};

/// From a tenth of a second to a week.
const WAIT_BUCKETS: [f64; 14] = [
    0.1, 0.5, 1.0, 2.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0,
    604_800.0,
];

struct Metrics {
    leading: Gauge,
    avoided_nodes: Gauge,
    jobs_set_aside: Gauge,
    submitted: Counter,
    transitions: Counters<2>,
    failures: Counters<1>,
    commits: Histogram,
    waits: Histogram,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let all = Metrics {
        leading: metrics::register(
            "sluice_queue_leading",
            "Clusters that this replica leads",
            Gauge::default(),
        ),
        avoided_nodes: metrics::register(
            "sluice_queue_avoided_nodes",
            "Nodes that are used last because jobs keep failing on them",
            Gauge::default(),
        ),
        jobs_set_aside: metrics::register(
            "sluice_queue_jobs_set_aside",
            "Jobs whose rows Postgres refuses",
            Gauge::default(),
        ),
        submitted: metrics::register(
            "sluice_queue_submitted_jobs",
            "Jobs stored through the API",
            Counter::default(),
        ),
        transitions: metrics::counters("sluice_queue_transitions", "Changes of state committed"),
        failures: metrics::counters("sluice_queue_failures", "Jobs that have failed"),
        commits: metrics::register(
            "sluice_queue_commit_duration_seconds",
            "Time to commit a leader's turn",
            metrics::latency(),
        ),
        waits: metrics::register(
            "sluice_queue_wait_seconds",
            "Time that a job waited for each start",
            Histogram::new(WAIT_BUCKETS),
        ),
    };
    // Alerts look for a rise in these, which a series that begins at one does not show.
    (all.failures).get_or_create_owned(&[("reason", ReasonCode::OutcomeUnknown.as_str())]);
    (all.transitions).get_or_create_owned(&step_labels(Some(State::Assumed), State::Pending));
    all
});

fn step_labels(from: Option<State>, to: State) -> metrics::Labels<2> {
    [
        ("from", from.map_or("none", State::as_str)),
        ("to", to.as_str()),
    ]
}

/// When each traced job entered its state, which a job's row does not always say.
fn entered() -> MutexGuard<'static, HashMap<JobId, Time>> {
    static ENTERED: LazyLock<Mutex<HashMap<JobId, Time>>> = LazyLock::new(Mutex::default);
    ENTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call once a turn's changes to these jobs are durable.
pub(crate) fn committed(jobs: &[&Job], took: Duration) {
    METRICS.commits.observe(took.as_secs_f64());
    for job in jobs {
        for step in &job.journal.transitions {
            count(job, step);
        }
        if let Some(trace) = job.record.spec.trace.filter(|_| spans::are_exported()) {
            for stay in stays(job, &mut entered()) {
                stay.span(job).export(trace);
            }
        }
    }
}

fn count(job: &Job, step: &Transition) {
    let labels = step_labels(step.from, step.to);
    METRICS.transitions.get_or_create(&labels).inc();
    match (step.to, &step.reason) {
        (State::Running, _) if !is_excluded_from_waits(job) => {
            if let Some(since) = job.waiting_since() {
                METRICS.waits.observe(step.at.since(since).as_secs_f64());
            }
        }
        (State::Failed, Some(reason)) => {
            let labels = [("reason", reason.code.as_str())];
            METRICS.failures.get_or_create(&labels).inc();
        }
        _ => {}
    }
}

fn is_excluded_from_waits(job: &Job) -> bool {
    let value = job.record.labels.get("godel.bytedance.com/e2e-excluded");
    value.is_some_and(|value| value == "true")
}

/// A job's time in one state, with the last reason that it had there.
struct Stay<'a> {
    state: State,
    attempt: Attempt,
    reason: Option<&'a Reason>,
    from: Time,
    to: Time,
}

/// The stays that this turn has ended. A final state lasts no time.
fn stays<'a>(job: &'a Job, entered: &mut HashMap<JobId, Time>) -> Vec<Stay<'a>> {
    let (record, journal) = (&job.record, &job.journal);
    let Some(last) = journal.transitions.last() else {
        return Vec::new();
    };
    let known = match last.to.is_finished() {
        true => entered.remove(&record.id),
        false => entered.insert(record.id, last.at),
    };
    let stored = |status: &'a Stored| {
        let from = known.or(status.since).unwrap_or(record.submitted_at);
        (status.state, status.attempt, status.reason.as_ref(), from)
    };
    let steps = journal.transitions.iter();
    let begun = steps.map(|step| (step.to, step.attempt, step.reason.as_ref(), step.at));
    let begun: Vec<_> = journal.stored.iter().map(stored).chain(begun).collect();
    let ends = begun.iter().skip(1).map(|&(.., at)| at);
    let ends = ends.chain(last.to.is_finished().then_some(last.at));
    let stay = |(&(state, attempt, reason, from), to)| Stay {
        state,
        attempt,
        reason,
        from,
        to,
    };
    begun.iter().zip(ends).map(stay).collect()
}

impl Stay<'_> {
    fn span(&self, job: &Job) -> Past {
        let record = &job.record;
        let mut attributes = vec![
            KeyValue::new("sluice.job.id", record.id.0),
            KeyValue::new("sluice.job.name", record.name.clone()),
            KeyValue::new("k8s.namespace.name", record.key.namespace.to_string()),
            KeyValue::new("sluice.queue", record.spec.queue.to_string()),
            KeyValue::new("sluice.attempt", i64::from(self.attempt.0)),
        ];
        let reason = self.reason.map(ToString::to_string);
        attributes.extend(reason.map(|reason| KeyValue::new("sluice.reason", reason)));
        Past {
            name: self.state.as_str(),
            from: self.from,
            to: self.to,
            failed: self.state == State::Failed,
            attributes,
        }
    }
}

/// Call once submitted jobs are durable.
pub(crate) fn submitted(jobs: usize) {
    METRICS.submitted.inc_by(jobs as u64);
}

/// Counts this replica as a leader while it lives.
pub(crate) struct Leading {
    /// Its cluster's part of the gauges, since a replica may lead several.
    shown: [i64; 2],
}

impl Leading {
    pub(crate) fn begin() -> Self {
        METRICS.leading.inc();
        Self { shown: [0; 2] }
    }

    pub(crate) fn show(&mut self, avoided_nodes: usize, jobs_set_aside: usize) {
        let counts = [avoided_nodes, jobs_set_aside].map(|it| i64::try_from(it).unwrap_or(0));
        METRICS.avoided_nodes.inc_by(counts[0] - self.shown[0]);
        METRICS.jobs_set_aside.inc_by(counts[1] - self.shown[1]);
        self.shown = counts;
    }
}

impl Drop for Leading {
    fn drop(&mut self) {
        METRICS.leading.dec();
        self.show(0, 0);
        // Its jobs may now move on, and finish, under another replica.
        *entered() = HashMap::new();
    }
}

/// Records the span of one submission, under the caller's `traceparent` if it sent one, and
/// returns its jobs' trace.
pub(crate) fn trace_submission(
    parent: Option<Trace>,
    namespace: &str,
    name: &str,
) -> Option<Trace> {
    let span = root_span!(
        parent,
        "submit",
        otel.kind = "server",
        sluice.job.name = name,
        k8s.namespace.name = namespace,
    );
    spans::trace_of(&span)
}
