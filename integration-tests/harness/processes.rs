//! Looking at and signalling a stack's processes.

use std::fs;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::Stack;

impl Stack {
    /// The process id in `pids/NAME.pid`.
    pub(crate) fn pid(&self, name: &str) -> u32 {
        let text = fs::read_to_string(self.dir().join(format!("pids/{name}.pid")));
        text.unwrap().trim().parse().unwrap()
    }

    /// SIGKILLs a child, frozen or not, and waits until its successor has been started.
    pub(crate) async fn kill(&self, name: &str) {
        let old = self.pid(name);
        signal(old, Signal::SIGKILL);
        let what = format!("a successor to {name}");
        self.eventually(&what, async || self.pid(name) != old).await;
    }

    /// Stops a child in its tracks. Unlike a killed one, it stays down until [`Self::thaw`] or [`Self::kill`].
    pub(crate) fn freeze(&self, name: &str) {
        signal(self.pid(name), Signal::SIGSTOP);
    }

    pub(crate) fn thaw(&self, name: &str) {
        signal(self.pid(name), Signal::SIGCONT);
    }
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

/// The fields of `/proc/PID/stat` that follow the name: state, parent and so on.
pub(crate) fn stat(pid: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = text.rsplit_once(") ")?.1.split(' ');
    Some(fields.map(str::to_owned).collect())
}

/// A zombie that nobody has reaped yet is not alive.
pub(crate) fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields[0] != "Z")
}

/// A process and everything below it.
pub(crate) fn descendants(root: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let parents: Vec<(u32, u32)> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter_map(|pid| Some((pid, stat(pid)?[1].parse().ok()?)))
        .collect();
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(parents.iter().filter(|p| p.1 == parent).map(|p| p.0));
        next += 1;
    }
    found
}
