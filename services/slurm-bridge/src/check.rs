//! Whether a launch would be refused, asked before its job is accepted.
//!
//! A wrong refusal turns away work that would have run, so no launch is refused because Slurm is
//! silent, full or closed.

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
    options::{SCRIPT_FILE, Site},
    record::tidy,
    slurm::{Asked, Failure, Policy, Slurm},
};

/// The least time between two `sbatch --test-only`s. Slurm's rate limit is two calls a second.
const PACE: Duration = Duration::from_secs(1);
/// Any more launches pass without Slurm's opinion.
const MOST_IN_LINE: usize = 3;
const PATIENCE: Duration = Duration::from_secs(5);
/// How long Slurm's opinion stands for like launches.
const MEMORY: Duration = Duration::from_secs(10);
/// A test also forecasts a start, and says these even if nodes are only drained or reserved for now.
/// It says the first, too, of a job that no node could ever take.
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
    /// By partition, each with when it was read.
    policies: tokio::sync::Mutex<HashMap<String, (Instant, Option<Policy>)>>,
    line: Semaphore,
    next_turn: tokio::sync::Mutex<Instant>,
}

impl Checker {
    pub(crate) fn new(site: Site) -> Self {
        Self {
            site: Arc::new(site),
            opinions: Mutex::default(),
            policies: Default::default(),
            line: Semaphore::new(MOST_IN_LINE),
            next_turn: Instant::now().into(),
        }
    }

    pub(crate) async fn refusal(
        &self,
        driver: &Arc<Driver>,
        pool: String,
        mut launch: SubmitRequest,
        starts_later: bool,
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
        if excess.is_some() {
            return excess;
        }
        let script = Path::new("/").join(SCRIPT_FILE);
        let options = plan
            .arguments
            .into_iter()
            .take_while(|it| script != Path::new(it));
        let (options, site) = (Vec::from_iter(options), Arc::clone(&self.site));
        let image_fault = move || {
            // An earlier job, or its owner, may yet make the file.
            let mut pods = plan.pods.iter().filter(|_| !starts_later);
            pods.find_map(|pod| sluice_runner::image_file_fault(pod, &site.runner))
        };
        let asked = Asked {
            account: value_of(&options, "--account")?,
            qos: value_of(&options, "--qos"),
            // With a least time too, Slurm would shorten the job instead.
            seconds: (plan.limits.seconds).filter(|_| value_of(&options, "--time-min").is_none()),
        };
        let slow_checks = async {
            let mut why = blocking(image_fault).await.map(|why| tidy(&why));
            if why.is_none() {
                why = self.against_policy(&driver.slurm, &shown.name, asked).await;
            }
            if why.is_none() {
                why = self
                    .opinion(&driver.slurm, options.clone(), shown.available)
                    .await;
            }
            why
        };
        timeout(PATIENCE, slow_checks).await.ok()?
    }

    async fn against_policy(
        &self,
        slurm: &Slurm,
        partition: &str,
        asked: Asked<'_>,
    ) -> Option<String> {
        let mut policies = self.policies.lock().await;
        policies.retain(|_, (read, _)| read.elapsed() < MEMORY);
        if !policies.contains_key(partition) {
            // If Slurm is slow, the next launches are to pass without waiting for it too.
            policies.insert(partition.to_owned(), (Instant::now(), None));
            let policy = slurm.policy(partition).await;
            policies.insert(partition.to_owned(), (Instant::now(), policy));
        }
        policies.get(partition)?.1.as_ref()?.refusal(asked)
    }

    /// `sbatch` refuses every job of a partition that is not open, so then only its nodes are judged.
    async fn opinion(&self, slurm: &Slurm, options: Vec<String>, is_open: bool) -> Option<String> {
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
        let test = match is_open {
            true => Some(slurm.test(&options).await),
            false => None,
        };
        let opinion = match test {
            None => no_node_ever(slurm, &options, false).await,
            Some(Err(Failure::Refused(why))) if why.contains(FORECASTS[0]) => {
                no_node_ever(slurm, &options, true).await
            }
            Some(outcome) => lasting(outcome),
        };
        opinions().insert(options, (Instant::now(), opinion.clone()));
        opinion
    }
}

/// The last value that an option has.
fn value_of<'a>(options: &'a [String], name: &str) -> Option<&'a str> {
    options
        .iter()
        .rev()
        .find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
}

/// Why a job will never have nodes. Absent if it may. `was_tested` says that `sbatch` found it none now.
async fn no_node_ever(slurm: &Slurm, options: &[String], was_tested: bool) -> Option<String> {
    let partition = value_of(options, "--partition")?;
    let nodes = slurm.nodes(partition).await?;
    let why = if let Some(size) = value_of(options, "--tmp").filter(|it| nodes.lack_disk(it)) {
        format!("No node of partition {partition} has the disk for --tmp={size}")
    } else if let Some(features) =
        value_of(options, "--constraint").filter(|it| nodes.lack_features(it))
    {
        format!("No node of partition {partition} meets --constraint={features}")
    } else if was_tested && nodes.are_all_in_service() {
        format!(
            "sbatch says: {}, though all of partition {partition} is in service",
            FORECASTS[0]
        )
    } else {
        return None;
    };
    Some(tidy(&why))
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
