//! A process that the test itself starts, and that stays down until it is started again.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use nix::sys::signal::Signal;

use crate::harness::{Stack, signal};

/// A port that stays free while its listener is down: `sluice up` too takes the UDP port as a lock.
pub(super) struct Port(UdpSocket);

impl Port {
    pub(super) fn free() -> Self {
        loop {
            let address = (Ipv4Addr::LOCALHOST, rand::random_range(20000..32000));
            if let (Ok(lock), Ok(_)) = (UdpSocket::bind(address), TcpListener::bind(address)) {
                return Self(lock);
            }
        }
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

pub(super) struct Replica {
    pub(super) port: Port,
    log: PathBuf,
    command: Mutex<Command>,
    child: Mutex<Option<Child>>,
}

impl Replica {
    /// Its log is `name`'s among the stack's. It dies with the calling thread.
    pub(super) fn start(
        stack: &Stack,
        name: &str,
        port: Port,
        complete: impl FnOnce(&mut Command),
    ) -> Self {
        let path = stack.dir().join(format!("logs/{name}.log"));
        let log = File::options().create(true).append(true).open(&path);
        let log = log.unwrap();
        let mut command = stack.command("sluice");
        command
            .args(["tether", "--parent", &std::process::id().to_string()])
            .args(["--signal", "SIGKILL", "--"])
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        complete(&mut command);
        Self {
            port,
            log: path,
            child: Mutex::new(Some(command.spawn().unwrap())),
            command: Mutex::new(command),
        }
    }

    pub(super) fn signal(&self, which: Signal) {
        if let Some(child) = &mut *self.child.lock().unwrap()
            && child.try_wait().unwrap().is_none()
        {
            signal(child.id(), which);
        }
    }

    pub(super) fn is_running(&self) -> bool {
        let mut child = self.child.lock().unwrap();
        (child.as_mut()).is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    fn stop(&self) {
        if let Some(mut child) = self.child.lock().unwrap().take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub(super) fn restart(&self) {
        self.stop();
        let child = self.command.lock().unwrap().spawn().unwrap();
        *self.child.lock().unwrap() = Some(child);
    }

    /// The time of the last line that has `text` in it, in a form that sorts.
    pub(super) fn last_said(&self, text: &str) -> Option<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        let line = log.lines().rfind(|line| line.contains(text))?;
        let line: serde_json::Value = serde_json::from_str(line).ok()?;
        line["timestamp"].as_str().map(str::to_owned)
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.stop();
    }
}
