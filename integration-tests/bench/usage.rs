//! Processor time and memory, from `/proc`.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    time::Duration,
};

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

/// What they keep resident between them, when all run one program: a page of it counts once, and in
/// full, however many other processes share it.
pub(crate) fn together_mib(stack: &Stack, names: &[&str]) -> f64 {
    let (mut private_kib, mut file_pages) = (0, HashSet::new());
    for pid in processes(stack, names) {
        let own = ["RssAnon:", "RssShmem:"].map(|field| kib(pid, "status", field).unwrap());
        private_kib += own.iter().sum::<u64>();
        file_pages.extend(resident_file_pages(pid));
    }
    (private_kib * 1024 + file_pages.len() as u64 * page_size()) as f64 / f64::from(1 << 20)
}

fn page_size() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).unwrap().unwrap() as u64
}

/// Each as its file's inode, and its number in that file.
fn resident_file_pages(pid: u32) -> Vec<(u64, u64)> {
    const PRESENT_AND_OF_A_FILE: u64 = 1 << 63 | 1 << 61;
    let pagemap = File::open(format!("/proc/{pid}/pagemap")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let page_of = |hex: &str| u64::from_str_radix(hex, 16).unwrap() / page_size();
    let mut pages = Vec::new();
    for line in maps.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (inode, (start, end)) = (
            fields[4].parse().unwrap(),
            fields[0].split_once('-').unwrap(),
        );
        if inode == 0 {
            continue;
        }
        let mut entries = vec![0; (page_of(end) - page_of(start)) as usize * 8];
        pagemap
            .read_exact_at(&mut entries, page_of(start) * 8)
            .unwrap();
        for (entry, page) in entries.as_chunks().0.iter().zip(page_of(fields[2])..) {
            if u64::from_ne_bytes(*entry) & PRESENT_AND_OF_A_FILE == PRESENT_AND_OF_A_FILE {
                pages.push((inode, page));
            }
        }
    }
    pages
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
