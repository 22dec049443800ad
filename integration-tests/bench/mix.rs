//! Work of many kinds, submitted through the API.

use std::sync::Arc;

use serde_json::json;
use sluice_proto::v1;

use crate::harness::{Scope, Stack};

pub(crate) const QUEUES: [&str; 3] = ["research", "product", "reports"];
pub(crate) const JOBS_PER_CALL: usize = 1000;
const NAMESPACES: [&str; 4] = ["vision", "speech", "search", "ads"];
const PRIORITIES: [i32; 3] = [0, 10, 20];

pub(crate) struct Mix {
    pub(crate) t: Scope,
    kinds: Vec<v1::Submission>,
}

impl Mix {
    /// Every shape in every namespace, queue and priority. Each asks for one of `scarce`, if given.
    pub(crate) async fn new(stack: Arc<Stack>, shapes: usize, scarce: Option<&str>) -> Self {
        let t = Scope::named(stack.clone(), "bench").await;
        for namespace in NAMESPACES {
            Scope::named(stack.clone(), namespace).await;
        }
        let classes = PRIORITIES.map(|it| t.priority_class(&it.to_string(), it, json!({})));
        let mut kinds = Vec::new();
        for shape in 0..shapes {
            for (class, queue) in classes
                .iter()
                .flat_map(|it| QUEUES.map(|queue| (it, queue)))
            {
                let mut pod = (t.pod("any").pod_spec(class.clone()))
                    .cpu(&format!("{}m", 500 + 10 * shape))
                    .resource("memory", ["1Gi", "4Gi"][shape % 2])
                    .key("queue", queue)
                    .key("duration", ["30m", "2h", "12h"][shape % 3]);
                if let Some(scarce) = scarce {
                    pod = pod.resource(scarce, "1");
                }
                kinds.extend(NAMESPACES.map(|namespace| v1::Submission {
                    namespace: namespace.into(),
                    ..t.submission(pod.manifest())
                }));
            }
        }
        Self { t, kinds }
    }

    pub(crate) fn kinds(&self) -> usize {
        self.kinds.len()
    }

    /// Each call is of the next kind. Half are arrays, and half are batches of separate jobs.
    pub(crate) fn call(&self, number: usize, jobs: usize) -> v1::BatchSubmitJobsRequest {
        let named = |name| v1::Submission {
            name,
            ..self.kinds[number % self.kinds.len()].clone()
        };
        let submissions = match number % 2 {
            0 => vec![v1::Submission {
                array_size: jobs.try_into().unwrap(),
                ..named(format!("array-{number}"))
            }],
            _ => Vec::from_iter((0..jobs).map(|job| named(format!("job-{number}-{job}")))),
        };
        v1::BatchSubmitJobsRequest {
            submissions,
            ..Default::default()
        }
    }

    /// Returns once the API takes work, which needs the controller that was replaced.
    pub(crate) async fn submit_first(&self, submission: v1::Submission) {
        let request = v1::SubmitJobRequest {
            submission: Some(submission),
            idempotency_key: "first".into(),
            validate_only: false,
        };
        let submit = async || self.t.queue_api().submit_job(request.clone()).await.is_ok();
        self.t.eventually("the API to take work", submit).await;
    }

    pub(crate) async fn count(&self, sql: &'static str) -> usize {
        let count = sqlx::query_scalar::<_, i64>(sql).fetch_one(&self.t.database);
        count.await.unwrap().try_into().unwrap()
    }
}
