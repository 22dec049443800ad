//! Processor time and memory, from `/proc`.

use std::{fs, time::Duration};

use nix::unistd::{SysconfVar, sysconf};

use crate::harness::{Stack, descendants, stat};

/// What the named children, and all their own, have used since they started.
pub(crate) fn cpu(stack: &Stack, names: &[&str]) -> Duration {
    cpu_of(processes(stack, names))
}

pub(crate) fn cpu_of(pids: impl IntoIterator<Item = u32>) -> Duration {
    // utime, stime, and the same for children that have ended.
    let ticks = |fields: Vec<String>| {
        fields[11..15]
            .iter()
            .map(|f| f.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let total: u64 = pids.into_iter().filter_map(stat).map(ticks).sum();
    let per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap();
    Duration::from_secs_f64(total as f64 / per_second as f64)
}

/// The sum of their resident sets. A page that they share counts in each.
pub(crate) fn rss_mib(stack: &Stack, names: &[&str]) -> u64 {
    processes(stack, names)
        .filter_map(|pid| kib(pid, "status", "VmRSS:"))
        .sum::<u64>()
        / 1024
}

/// Counts shared pages once, which matters for the many processes of Postgres.
pub(crate) fn pss_mib(stack: &Stack, names: &[&str]) -> u64 {
    processes(stack, names)
        .filter_map(|pid| kib(pid, "smaps_rollup", "Pss:"))
        .sum::<u64>()
        / 1024
}

fn processes(stack: &Stack, names: &[&str]) -> impl Iterator<Item = u32> {
    names.iter().flat_map(|name| descendants(stack.pid(name)))
}

fn kib(pid: u32, file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    value.split_whitespace().next()?.parse().ok()
}
