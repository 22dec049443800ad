//! What to ask Slurm for.

use std::{collections::BTreeMap, path::Path};

use anyhow::Context;
use sluice_proto::internal::{ResolvedPod, SubmitRequest};
use sluice_runner::Settings;

use crate::{
    Config,
    flags::{Allowed, Flag},
    layout::{Component, Size, lay_out},
    record::{Cause, Ending, Limits},
    slurm::{Partition, parse_duration},
};

/// Runs its arguments. sbatch takes every `:` for its own, so srun's travel as `--and`.
pub(crate) const SCRIPT: &str = r#"#!/bin/sh
for word do shift; [ "$word" = --and ] && word=:; set -- "$@" "$word"; done
exec "$@"
"#;
pub(crate) const SCRIPT_FILE: &str = "job.sh";
pub(crate) const OUTPUT_FILE: &str = "slurm.out";
/// `$0` has the place of each task's first GPU, counting from 1.
const SHARE_GPUS: &str = "first=$(echo $0 | cut -d, -f$((SLURM_LOCALID + 1))); \
    CUDA_VISIBLE_DEVICES=$(echo $CUDA_VISIBLE_DEVICES | cut -d, -f$first-); exec \"$@\"";

/// Slurm's warning comes up to a minute early, which is too much to take from a shorter limit.
const SHORTEST_WARNED_LIMIT: u64 = 600;
/// The most that `--signal` takes.
const LONGEST_WARNING: u64 = 65_535;

/// The administrator's part in every submission.
pub(crate) struct Site {
    pub(crate) runner: Settings,
    program: String,
    accounts: BTreeMap<String, String>,
    flags: Allowed,
}

pub(crate) struct Plan {
    /// For sbatch.
    pub(crate) arguments: Vec<String>,
    /// In the order of their tasks.
    pub(crate) pods: Vec<ResolvedPod>,
    pub(crate) limits: Limits,
}

impl Site {
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        let program = config
            .program
            .clone()
            .map_or_else(std::env::current_exe, Ok);
        let program = program.context("cannot find the sluice binary: set slurm_bridge.program")?;
        Ok(Self {
            runner: config.runner(),
            program: program.display().to_string(),
            accounts: config.accounts.clone(),
            flags: config.flags.clone(),
        })
    }

    /// Slurm is left to refuse a partition that `sinfo` has not listed.
    pub(crate) fn plan(
        &self,
        request: &SubmitRequest,
        partition: Option<&Partition>,
        directory: &Path,
    ) -> Result<Plan, Cause> {
        let refused = |message| Cause::new(Ending::Refused, message);
        let account = self.account(&request.namespace).map_err(refused)?;
        for pod in &request.pods {
            let checked = sluice_runner::check(pod, &self.runner);
            checked.map_err(|problems| refused(format!("Pod {}: {problems}", pod.name)))?;
        }
        let size = |pod: &ResolvedPod| Size::of(pod.request.unwrap_or_default());
        let sizes: Vec<_> = request.pods.iter().map(size).collect();
        let layout = partition.into_iter().flat_map(Partition::node_sets);
        let layout = layout
            .chain([Vec::new()])
            .find_map(|nodes| lay_out(&sizes, &nodes));
        let layout = layout.ok_or_else(|| {
            let message = format!("Its pods do not fit on partition {}", request.partition);
            Cause::new(Ending::Unsatisfiable, message)
        })?;
        let (flags, seconds) = self
            .read_flags(request, &sizes, layout.components.len())
            .map_err(|problem| refused(format!("slurm.hpk.io/flags: {problem}")))?;
        let limits = limits(seconds, partition.and_then(Partition::usual_limit), request);

        let mut shared: Vec<_> = flags.iter().map(Flag::argument).collect();
        shared.extend(own_options(request, account, directory, limits));
        let components = layout.components.iter();
        let sbatch = components.map(|component| [shared.clone(), resources(component)].concat());
        let mut arguments = sbatch.collect::<Vec<_>>().join(&":".to_owned());
        arguments.push(directory.join(SCRIPT_FILE).display().to_string());
        let task = [&self.program, "run-pod", &directory.to_string_lossy()].map(str::to_owned);
        match request.pods.len() {
            // The batch step is task 0 already, and a step of its own would only cost time.
            1 => arguments.extend(task),
            _ => arguments.extend(srun(&layout.components, &task)),
        }
        let pods = layout.ranks.iter().map(|&pod| request.pods[pod].clone());
        Ok(Plan {
            arguments,
            pods: pods.collect(),
            limits,
        })
    }

    fn account(&self, namespace: &str) -> Result<&str, String> {
        let account = self.accounts.get(namespace).or(self.accounts.get("*"));
        let account = account.filter(|account| !account.is_empty());
        account.map(String::as_str).ok_or_else(|| {
            format!(
                "Namespace {namespace} has no Slurm account; an administrator can give it one in \
                 slurm_bridge.accounts"
            )
        })
    }

    /// The flags but `--time`, and the time limit from either source.
    fn read_flags(
        &self,
        request: &SubmitRequest,
        sizes: &[Size],
        components: usize,
    ) -> Result<(Vec<Flag>, Option<u64>), String> {
        let mut flags = self.flags.parse(&request.flags)?;
        let mut seconds = request.time_limit_seconds;
        for Flag { name, value } in &flags {
            let clash = match *name {
                "time" if request.time_limit_seconds.is_some() => "the job's own time limit",
                "gres" if sizes.iter().any(|size| size.gpus > 0) => "the pods' request for GPUs",
                "nodelist" if components > 1 => "a gang whose pods' requests differ",
                "time" => {
                    let given = value.as_deref().and_then(parse_duration).filter(|&s| s > 0);
                    seconds = Some(given.ok_or("--time must be such as 90, 1:30:00 or 2-00")?);
                    continue;
                }
                _ => continue,
            };
            return Err(format!("--{name} cannot be combined with {clash}"));
        }
        flags.retain(|flag| flag.name != "time");
        Ok((flags, seconds))
    }
}

fn limits(seconds: Option<u64>, usual: Option<u64>, request: &SubmitRequest) -> Limits {
    let graces = request.pods.iter().map(|pod| pod.grace_period_seconds);
    let grace = u64::from(graces.max().unwrap_or(0));
    let warned = seconds.or(usual).filter(|&s| s >= SHORTEST_WARNED_LIMIT);
    Limits {
        seconds,
        warning: warned.map(|limit| grace.clamp(1, LONGEST_WARNING.min(limit / 10))),
    }
}

fn own_options(
    request: &SubmitRequest,
    account: &str,
    directory: &Path,
    limits: Limits,
) -> Vec<String> {
    // `--export=NONE` would run a login shell for each job. sbatch's own environment is clean.
    let fixed = ["--parsable", "--hold", "--no-requeue", "--export=ALL"];
    let mut options = fixed.map(str::to_owned).to_vec();
    options.extend([
        format!("--job-name={}", request.name),
        format!("--partition={}", request.partition),
        format!("--account={account}"),
        format!("--chdir={}", directory.display()),
        format!("--output={}", directory.join(OUTPUT_FILE).display()),
    ]);
    let minutes = limits.seconds.map(|seconds| seconds.div_ceil(60).max(1));
    options.extend(minutes.map(|minutes| format!("--time={minutes}")));
    // In a gang the batch script is srun, which answers TERM by killing its tasks.
    let target = if request.pods.len() == 1 { "B:" } else { "" };
    options.extend(limits.warning.map(|s| format!("--signal={target}TERM@{s}")));
    options
}

/// A task for each pod.
fn tasks(component: &Component) -> Vec<String> {
    match component {
        Component::Tasks { tasks, size } => vec![
            format!("--ntasks={tasks}"),
            format!("--cpus-per-task={}", size.cpus),
        ],
        Component::Nodes { nodes, each } => {
            let mut options = vec![
                format!("--nodes={nodes}"),
                format!("--ntasks={}", nodes * each.len()),
                format!("--ntasks-per-node={}", each.len()),
            ];
            if let [only] = each.as_slice() {
                options.push(format!("--cpus-per-task={}", only.cpus));
            }
            options
        }
    }
}

fn resources(component: &Component) -> Vec<String> {
    let mut options = match component {
        // Unlike pods have no one number of CPUs, so sbatch asks for a task for each CPU. Slurm 24.11
        // never starts a job whose `--mincpus` is more than its tasks use.
        Component::Nodes { nodes, each } if each.len() > 1 => {
            let cpus = each
                .iter()
                .map(|size| size.cpus)
                .fold(0, u64::saturating_add);
            vec![
                format!("--nodes={nodes}"),
                format!("--ntasks-per-node={cpus}"),
            ]
        }
        _ => tasks(component),
    };
    let mut ask = |option: &str, amount: u64, unit: &str| {
        if amount > 0 {
            options.push(format!("{option}{amount}{unit}"));
        }
    };
    match component {
        Component::Tasks { size, .. } => {
            // Rounded down, or pods that exactly fill a node would not fit on it.
            let memory = (size.mebibytes / size.cpus).max(size.mebibytes.min(1));
            ask("--mem-per-cpu=", memory, "M");
            ask("--gpus-per-task=", size.gpus, "");
        }
        Component::Nodes { each, .. } => {
            let add = |sum: Size, size: &Size| sum.merge(*size, u64::saturating_add);
            let sum = each.iter().fold(Size::default(), add);

            ask("--mem=", sum.mebibytes, "M");
            ask("--gres=gpu:", sum.gpus, "");
        }
    }
    options
}

fn srun(components: &[Component], task: &[String]) -> Vec<String> {
    // One pod's end must not end the others.
    let fixed = ["--kill-on-bad-exit=0", "--wait=0", "--mpi=none"];
    let step = |(group, component): (usize, &Component)| {
        let mut words = fixed.map(str::to_owned).to_vec();
        words.push("--distribution=block".into());
        words.extend((components.len() > 1).then(|| format!("--het-group={group}")));
        words.extend(tasks(component));
        if let Component::Nodes { each, .. } = component
            && each.len() > 1
        {
            words.push("--cpu-bind=none".into());
            words.extend(share_gpus(each));
        }
        [&words, task].concat()
    };
    let steps: Vec<_> = components.iter().enumerate().map(step).collect();
    [vec!["srun".into()], steps.join(&"--and".to_owned())].concat()
}

/// Shares a node's GPUs among unlike pods, by a command that leaves each task's own first in
/// `CUDA_VISIBLE_DEVICES`. Slurm's `--gpu-bind` cannot: at a site without `ConstrainDevices`, its
/// masks are of the node's GPUs, not the job's.
fn share_gpus(pods: &[Size]) -> Vec<String> {
    let mut taken = 0u64;
    let mut firsts = Vec::new();
    for pod in pods {
        firsts.push(taken.saturating_add(1).to_string());
        taken = taken.saturating_add(pod.gpus);
    }
    match taken {
        0 => Vec::new(),
        _ => ["/bin/sh", "-c", SHARE_GPUS, &firsts.join(",")]
            .map(str::to_owned)
            .into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sluice_proto::internal::{PodContainer, PodRequest};

    use super::*;

    fn request(seconds: Option<u64>, flags: &str) -> SubmitRequest {
        let pod = ResolvedPod {
            uid: "u".into(),
            namespace: "lab".into(),
            name: "p".into(),
            grace_period_seconds: 30,
            containers: vec![PodContainer {
                name: "main".into(),
                image: "busybox".into(),
                ..PodContainer::default()
            }],
            request: Some(PodRequest {
                cpu_millis: 1500,
                memory_bytes: 1_000_000_000,
                gpus: 1,
            }),
            ..ResolvedPod::default()
        };
        SubmitRequest {
            name: "l".into(),
            partition: "batch".into(),
            namespace: "lab".into(),
            time_limit_seconds: seconds,
            flags: flags.into(),
            pods: vec![pod],
            ..SubmitRequest::default()
        }
    }

    fn plan(request: &SubmitRequest) -> Result<String, String> {
        let config = json!({"accounts": {"lab": "physics"}, "program": "/bin/sluice"});
        let site = Site::new(&serde_json::from_value(config).unwrap()).unwrap();
        let plan = site.plan(request, None, "/d".as_ref());
        Ok(plan.map_err(|cause| cause.message)?.arguments.join(" "))
    }

    #[test]
    fn requests_round_up_and_our_options_come_after_the_users() {
        assert_eq!(
            plan(&request(Some(3601), "-C fast")).unwrap(),
            "--constraint=fast --parsable --hold --no-requeue --export=ALL --job-name=l \
             --partition=batch --account=physics --chdir=/d --output=/d/slurm.out --time=61 \
             --signal=B:TERM@30 --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=2 \
             --mem=954M --gres=gpu:1 /d/job.sh /bin/sluice run-pod /d"
        );
    }

    #[test]
    fn a_short_limit_gets_no_early_term() {
        let arguments = plan(&request(Some(90), "")).unwrap();
        assert!(arguments.contains("--time=2 ") && !arguments.contains("--signal"));
    }

    #[test]
    fn the_time_flag_serves_only_a_job_without_a_limit() {
        let arguments = plan(&request(None, "--time 10")).unwrap();
        assert!(arguments.contains(" --time=10 --signal=B:TERM@30 "));
        let error = plan(&request(Some(60), "-t 10")).unwrap_err();
        assert!(error.contains("--time cannot be combined"), "{error}");
    }

    #[test]
    fn a_namespace_without_an_account_is_refused() {
        let mut request = request(None, "");
        request.namespace = "other".into();
        assert!(plan(&request).unwrap_err().contains("no Slurm account"));
    }

    #[test]
    fn unlike_pods_on_one_node_get_gpus_of_their_own() {
        let gpus = |gpus| Size {
            gpus,
            ..Size::default()
        };
        let words = share_gpus(&[gpus(2), gpus(0), gpus(1)]);
        let seen_by = |task: &str| {
            let mut shell = std::process::Command::new(&words[0]);
            shell
                .args(&words[1..])
                .args(["printenv", "CUDA_VISIBLE_DEVICES"]);
            shell.envs([("SLURM_LOCALID", task), ("CUDA_VISIBLE_DEVICES", "1,4,6")]);
            String::from_utf8(shell.output().unwrap().stdout).unwrap()
        };
        assert_eq!(["0", "2"].map(seen_by), ["1,4,6\n", "6\n"]);
        assert!(share_gpus(&[gpus(0), gpus(0)]).is_empty());
    }
}
