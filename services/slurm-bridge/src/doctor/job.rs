//! The doctor's one real job, which checks the compute node that it lands on.

use std::{fs, path::Path, time::Duration};

use sluice_runner::Finding;
use tokio::time::{Instant, sleep};

use super::{Notes, Place, Subject};
use crate::{
    Config,
    options::SCRIPT_FILE,
    slurm::{Job, JobId, Outcome, Phase, Slurm},
};

/// Without the shared directory it can tell only by its exit code, which Slurm passes on.
const SCRIPT: &str = r#"#!/bin/sh
cd "$1" && touch output || exit 71
exec >output 2>&1
"$2" --version >version || exit 72
"$2" check-node --apptainer="$3" "$1" >findings || exit 72
"#;
const NOT_SHARED: u32 = 71;
const NO_PROGRAM: u32 = 72;
const POLL: Duration = Duration::from_millis(500);
const INSTALL: &str = "Install this version of sluice at the same path on every compute node, or \
                       give its path there in slurm_bridge.program.";
const SHARE: &str = "Mount slurm_bridge.directory at the same path on every compute node, \
                     writable by the bridge's user.";

pub(super) async fn run(
    config: &Config,
    slurm: &Slurm,
    place: &Place,
    folder: &Path,
    patience: Duration,
    notes: &mut Notes,
) {
    let id = match submit(config, slurm, place, folder).await {
        Ok(id) => id,
        Err(error) => {
            let fix = "Mend what sbatch names. Slurm's administrators can say what this site requires of a job.";
            return notes.fail(
                Subject::Job,
                format!("it was not submitted: {error:#}"),
                fix,
            );
        }
    };
    let mut job = Job::default();
    tokio::select! {
        () = follow(slurm, id, folder, &mut job) => {}
        () = sleep(patience) => {}
        Ok(()) = tokio::signal::ctrl_c() => {}
    }
    let title = format!("job {id} on the partition {}", place.partition);
    if job.phase != Phase::Over {
        slurm.cancel(&[id]).await;
        let message = format!(
            "{title} had not run, and was cancelled; Slurm's reason was {:?}",
            job.reason
        );
        if blames_account(&job) {
            notes.0.retain(|it| {
                it.subject != Subject::Accounts || it.verdict != super::Verdict::Passed
            });
            return notes.fail(Subject::Accounts, message, place.grant());
        }
        let fix = "If Slurm is only busy, allow longer with --timeout, or choose another --pool.";
        return notes.fail(Subject::Job, message, fix);
    }
    let code = job.wait_status >> 8;
    let has_run = job.wait_status == 0 || [NOT_SHARED, NO_PROGRAM].contains(&code);
    if !has_run || job.outcome != Some(Outcome::Exited) {
        let fix =
            format!("`scontrol show job {id}` says how it ended, and its node's slurmd log why.");
        return notes.fail(
            Subject::Job,
            format!("{title} ended before it had checked its node"),
            fix,
        );
    }
    notes.pass(Subject::Job, format!("{title} ran"));
    let read = async |name| read(folder, name, config.storage_delay).await;
    match code {
        NOT_SHARED => notes.fail(Subject::Directory, "the job could not write in it", SHARE),
        NO_PROGRAM => {
            let output = read("output").await.unwrap_or_default();
            notes.fail(
                Subject::Program,
                format!("the job could not run it: {}", output.trim()),
                INSTALL,
            );
        }
        _ => match read("findings").await {
            Some(findings) => report(&read("version").await.unwrap_or_default(), &findings, notes),
            None => notes.fail(
                Subject::Directory,
                "what the job wrote there did not appear here within slurm_bridge.storage_delay",
                SHARE,
            ),
        },
    }
}

async fn submit(
    config: &Config,
    slurm: &Slurm,
    place: &Place,
    folder: &Path,
) -> anyhow::Result<JobId> {
    let program = config
        .program
        .clone()
        .map_or_else(std::env::current_exe, Ok)?;
    let script = folder.join(SCRIPT_FILE);
    fs::write(&script, SCRIPT)?;
    let mut arguments = place.options();
    let fixed = [
        "--parsable",
        "--no-requeue",
        "--export=ALL",
        "--output=/dev/null",
    ];
    arguments.extend(fixed.map(str::to_owned));
    arguments.push(format!("--job-name={}", name_of(folder)));
    arguments.push(format!("--chdir={}", folder.display()));
    let paths =
        [&script, folder, &program, &config.runner().apptainer].map(|it| it.display().to_string());
    arguments.extend(paths);
    Ok(slurm.submit(&arguments).await?)
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().display().to_string()
}

fn blames_account(job: &Job) -> bool {
    let reason = job.reason.to_lowercase();
    ["accountnotallowed", "invalidaccount", "job's account"]
        .iter()
        .any(|it| reason.starts_with(it))
}

/// Keeps `job` current until it is over, or will never start.
async fn follow(slurm: &Slurm, id: JobId, folder: &Path, job: &mut Job) {
    let (parent, name) = (folder.parent().unwrap_or(folder), name_of(folder));
    while job.phase != Phase::Over && !job.is_hopeless() && !blames_account(job) {
        sleep(POLL).await;
        let jobs = slurm.jobs(parent).await.unwrap_or_default();
        if let Some(seen) = jobs.get(&name).and_then(|it| it.get(&id)) {
            job.clone_from(seen);
        }
    }
}

/// Waits for a file of the job's to show here, with something in it.
async fn read(folder: &Path, name: &str, delay: Duration) -> Option<String> {
    let deadline = Instant::now() + delay;
    loop {
        let text = fs::read(folder.join(name)).unwrap_or_default();
        if !text.is_empty() {
            return Some(String::from_utf8_lossy(&text).into_owned());
        }
        if Instant::now() >= deadline {
            return None;
        }
        sleep(POLL).await;
    }
}

fn report(version: &str, findings: &str, notes: &mut Notes) {
    let (version, own) = (
        version.trim(),
        concat!("sluice ", env!("CARGO_PKG_VERSION")),
    );
    let Ok(findings) = serde_json::from_str::<Vec<Finding>>(findings) else {
        return notes.fail(
            Subject::Program,
            format!("{version} on the compute node made no report"),
            INSTALL,
        );
    };
    match version == own {
        true => notes.pass(
            Subject::Program,
            format!("{version} runs on the compute node"),
        ),
        false => notes.fail(
            Subject::Program,
            format!("the compute node has {version}, but this is {own}"),
            INSTALL,
        ),
    }
    for Finding {
        subject,
        found,
        fix,
    } in findings
    {
        let (subject, message) = match subject.as_str() {
            "Apptainer" => (Subject::Apptainer, found),
            "unsquashfs" => (Subject::Apptainer, format!("{subject}: {found}")),
            "user namespaces" => (Subject::UserNamespaces, found),
            "shared directory" if fix.is_none() => (
                Subject::Directory,
                "the job wrote in it, and that was read here".into(),
            ),
            "shared directory" => (Subject::Directory, found),
            _ => (Subject::ComputeNode, format!("{subject}: {found}")),
        };
        match fix {
            Some(fix) => notes.fail(subject, message, format!("{}.", fix.trim_end_matches('.'))),
            None => notes.pass(subject, message),
        }
    }
}
