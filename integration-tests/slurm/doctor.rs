//! `sluice doctor --slurm`, at a site that is broken in one way after another.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::Value;

use super::Site;
use crate::harness::{Output, SLUICE, assert_says};

const DOCTOR: [&str; 4] = ["doctor", "--slurm", "-o", "json"];

/// The command must fail for this check alone, with these words in its message and its fix.
#[track_caller]
fn assert_finds(command: &mut Command, [check, message, fix]: [&str; 3]) {
    let output = Output::of(command);
    assert!(!output.success, "{output:#?}");
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let findings = report["findings"].as_array().unwrap().iter();
    let failed = Vec::from_iter(findings.filter(|it| it["status"] == "failed"));
    assert!(
        failed.len() == 1 && failed[0]["check"] == check,
        "{report:#}"
    );
    assert_says(failed[0]["message"].as_str().unwrap(), message);
    assert_says(failed[0]["fix"].as_str().unwrap(), fix);
}

/// Returns its path.
fn script(site: &Site, name: &str, text: &str) -> String {
    let path = site.disk.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path.display().to_string()
}

pub(super) fn run(site: &Site) {
    let stack = &site.t.stack;
    let well = site.t.sluice(&DOCTOR[..2]).ok();
    println!("{well}");
    assert_says(&well, "0 failures, 0 warnings, 0 skipped");
    assert_says(&well, "on the partition slurm ran");

    let doctor = |arguments: &[&str]| {
        let mut command = stack.command("sluice");
        command.args(DOCTOR).args(arguments);
        command
    };
    let with = |key: &str, value: &str| doctor(&["--set", &format!("slurm_bridge.{key}={value}")]);
    let old_apptainer = script(site, "old/apptainer", "echo apptainer version 1.1.9");
    script(site, "old/unsquashfs", "");
    let other = format!("[ $1 = --version ] && echo sluice 0.0.1 || exec '{SLUICE}' \"$@\"");
    let other = script(site, "other", &other);
    // The limit is that of a namespace of the job's own, so nothing else feels it.
    let closed = "echo 0 >/proc/sys/user/max_user_namespaces && exec \"$0\" \"$@\"";
    let closed = format!("exec unshare -Ur sh -c '{closed}' '{SLUICE}' \"$@\"");
    let closed = script(site, "closed", &closed);
    let real_path = stack.var("PATH");
    let disguised = |name: &str, text: &str| {
        let path = script(
            site,
            name,
            &format!("{text}\nPATH='{real_path}' exec \"${{0##*/}}\" \"$@\""),
        );
        let directory = path.rsplit_once('/').unwrap().0;
        with("environment.PATH", &format!("{directory}:{real_path}"))
    };
    let old_slurm = disguised(
        "aged/sinfo",
        "[ $1 = --version ] && echo slurm 21.08.8 && exit",
    );
    // What Slurm says where it has a database of accounts.
    let unknown = "allocation failure: Invalid account or account/partition combination specified";
    let unknown = disguised("strict/sbatch", &format!("echo '{unknown}' >&2; exit 1"));
    // A file system that only the doctor has.
    let local = site.disk.path().join("local");
    fs::create_dir(&local).unwrap();
    let mut unshared = stack.command("unshare");
    let mount =
        "mount -t tmpfs none \"$0\" && exec sluice \"$@\" --set slurm_bridge.directory=\"$0\"";
    unshared.args([
        "--map-current-user",
        "--keep-caps",
        "--mount",
        "sh",
        "-c",
        mount,
    ]);
    unshared.arg(&local).args(DOCTOR);

    for (mut command, fault) in [
        (
            doctor(&["--config", "/no/such.yaml"]),
            ["config", "cannot be read", "login node"],
        ),
        (
            with("environment.PATH", "/nowhere"),
            ["slurm", "not on PATH", "login node"],
        ),
        (
            with("command_timeout", "1ms"),
            ["slurm", "no answer", "slurmctld"],
        ),
        (old_slurm, ["slurm", "21.08.8 is too old", "22.05"]),
        (
            doctor(&["--pool", "gpu"]),
            ["partitions", "no pool gpu", "slurm"],
        ),
        (
            with("accounts.default", ""),
            ["accounts", "no namespace", "slurm_bridge.accounts"],
        ),
        (
            unknown,
            ["accounts", "Invalid account", "the account default"],
        ),
        (
            with("directory", "/no/such"),
            ["directory", "cannot write", "Create it"],
        ),
        (
            unshared,
            ["directory", "the job could not write", "every compute node"],
        ),
        (
            with("program", "/no/such"),
            ["program", "/no/such", "slurm_bridge.program"],
        ),
        (
            with("program", &other),
            ["program", "sluice 0.0.1", "this version"],
        ),
        (
            with("apptainer", "/no/such"),
            ["apptainer", "/no/such", "Install Apptainer"],
        ),
        (
            with("apptainer", &old_apptainer),
            ["apptainer", "1.1.9 is too old", "1.2 or later"],
        ),
        (
            with("program", &closed),
            ["user-namespaces", "", "max_user_namespaces"],
        ),
        (
            doctor(&["--timeout", "1ms"]),
            ["job", "was cancelled", "--timeout"],
        ),
    ] {
        assert_finds(&mut command, fault);
    }
    let update = |setting| site.slurm("scontrol", &["update", "PartitionName=slurm", setting]);
    for (harm, repair, fault) in [
        (
            "AllowAccounts=lab",
            "AllowAccounts=ALL",
            ["accounts", "account", "partition slurm"],
        ),
        (
            "State=DRAIN",
            "State=UP",
            ["partitions", "no partition", "sinfo"],
        ),
    ] {
        // With no database of accounts, 24.11 runs the job whatever `AllowAccounts` says.
        if harm.starts_with("AllowAccounts") && well.contains("24.11") {
            continue;
        }
        update(harm);
        assert_finds(&mut doctor(&[]), fault);
        update(repair);
    }
    let left = fs::read_dir(stack.dir().join("slurm/bridge")).unwrap();
    let left = Vec::from_iter(left.map(|it| it.unwrap().file_name()));
    assert!(!format!("{left:?}").contains("doctor"), "{left:?}");
    assert_eq!(site.slurm("squeue", &["-h", "--states=pending"]), "");
}
