//! Whether a launch would be refused, asked before its job is accepted.
//!
//! A wrong refusal turns away work that would have run, so a launch passes while Slurm is silent,
//! full or closed.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use sluice_model::Resources;
use sluice_proto::internal::{self, ResolvedPod, SubmitRequest};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    driver::{Driver, blocking},
    options::{Plan, SCRIPT_FILE, Site},
    record::tidy,
    slurm::{Failure, Slurm},
};

/// The least time between two `sbatch --test-only`s. Slurm's rate limit is two calls a second.
const PACE: Duration = Duration::from_secs(1);
/// Any more launches pass without Slurm's opinion.
const MOST_IN_LINE: usize = 3;
const PATIENCE: Duration = Duration::from_secs(5);
/// How long Slurm's opinion stands for like launches.
const MEMORY: Duration = Duration::from_secs(10);
/// A test also forecasts a start, and says these if nodes are only drained or reserved for now.
const FORECASTS: [&str; 4] = [
    "Requested node configuration is not available",
    "Requested partition configuration not available now",
    "Required node not available",
    "Requested nodes are busy",
];

type Opinions = HashMap<Vec<String>, (Instant, Option<String>)>;

pub(crate) struct Checker {
    site: Arc<Site>,
    opinions: Mutex<Opinions>,
    line: Semaphore,
    next_turn: tokio::sync::Mutex<Instant>,
}

impl Checker {
    pub(crate) fn new(site: Site) -> Self {
        Self {
            site: Arc::new(site),
            opinions: Mutex::default(),
            line: Semaphore::new(MOST_IN_LINE),
            next_turn: Instant::now().into(),
        }
    }

    pub(crate) async fn refusal(
        &self,
        driver: &Arc<Driver>,
        pool: String,
        mut launch: SubmitRequest,
    ) -> Option<String> {
        let partition = driver.with(move |ledger| ledger.partition_of(&pool)).await;
        let shown = partition.as_ref().map(internal::Partition::from);
        launch.partition = shown.iter().map(|it| it.name.as_str()).collect();
        let site = Arc::clone(&self.site);
        let plan = blocking(move || site.plan(&launch, partition.as_ref(), Path::new("/")));
        let plan = match plan.await {
            Ok(plan) => plan,
            Err(cause) => return Some(cause.message),
        };
        let shown = shown?;
        let excess = plan.pods.iter().find_map(|pod| too_large(pod, &shown));
        let excess = excess.or_else(|| too_long(&plan, &shown));
        if excess.is_some() || !shown.available {
            return excess;
        }
        let script = Path::new("/").join(SCRIPT_FILE);
        let options = plan
            .arguments
            .into_iter()
            .take_while(|it| script != Path::new(it));
        let opinion = self.opinion(&driver.slurm, options.collect());
        timeout(PATIENCE, opinion).await.ok()?
    }

    async fn opinion(&self, slurm: &Slurm, options: Vec<String>) -> Option<String> {
        let opinions = || self.opinions.lock().unwrap_or_else(PoisonError::into_inner);
        let recall = || {
            let mut opinions = opinions();
            opinions.retain(|_, (given, _)| given.elapsed() < MEMORY);
            opinions.get(&options).map(|(_, opinion)| opinion.clone())
        };
        if let Some(opinion) = recall() {
            return opinion;
        }
        let _place = self.line.try_acquire().ok()?;
        let mut next_turn = self.next_turn.lock().await;
        if let Some(opinion) = recall() {
            return opinion;
        }
        sleep_until(*next_turn).await;
        *next_turn = Instant::now() + PACE;
        let opinion = lasting(slurm.test(&options).await);
        opinions().insert(options, (Instant::now(), opinion.clone()));
        opinion
    }
}

/// What `sbatch --test-only` said, unless waiting is known to help.
pub(crate) fn lasting(outcome: Result<(), Failure>) -> Option<String> {
    let Err(Failure::Refused(why) | Failure::Unknown(why)) = outcome else {
        return None;
    };
    let why = tidy(&why.replace("allocation failure: ", ""));
    (!FORECASTS.iter().any(|it| why.contains(it))).then(|| format!("sbatch says: {why}"))
}

fn too_large(pod: &ResolvedPod, partition: &internal::Partition) -> Option<String> {
    let (request, largest) = (pod.request?, &partition.largest_node.as_ref()?.amounts);
    let asked = Resources::from_iter([
        ("cpu", request.cpu_millis),
        ("memory", request.memory_bytes),
        ("nvidia.com/gpu", request.gpus.into()),
    ]);
    asked.iter().find_map(|(name, amount)| {
        let most = largest.get(name.as_str()).copied().unwrap_or(0);
        (amount > most).then(|| {
            let (amount, most) = (name.show(amount), name.show(most));
            format!(
                "Pod {} requests {amount} {name}, but no node of partition {} has more than {most}",
                pod.name, partition.name
            )
        })
    })
}

/// `sbatch` takes such a job, and Slurm never starts it, unless a QOS lifts the limit.
fn too_long(plan: &Plan, partition: &internal::Partition) -> Option<String> {
    let (asked, most) = (plan.limits.seconds?, partition.time_limit_seconds?);
    let has_qos = plan.arguments.iter().any(|it| it.starts_with("--qos="));
    (asked > most && !has_qos).then(|| {
        format!(
            "Its time limit is {} minutes, but partition {} allows {}; ask for less, or for a \
             --qos that allows more",
            asked.div_ceil(60),
            partition.name,
            most / 60
        )
    })
}
