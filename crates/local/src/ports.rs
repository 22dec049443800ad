//! Free loopback ports.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result};

use crate::directory::Directory;

/// Below the ports of outgoing connections, one of which could take a port while its owner restarts.
const RANGE: Range<u16> = 20000..32000;

/// Hands out ports, and keeps other stacks off them while it lives.
#[derive(Default)]
pub(crate) struct Ports {
    /// Only one process can hold the UDP port of a number, so it serves as a lock on the TCP port.
    locks: Vec<UdpSocket>,
}

impl Ports {
    /// Prefers the last run's port, so that shells which have read `env` go on working.
    pub(crate) fn take(&mut self, directory: &Directory, name: &str) -> Result<SocketAddr> {
        let file = format!("{name}.port");
        let last = directory.read(&file)?.and_then(|text| text.parse().ok());
        let others = std::iter::repeat_with(|| rand::random_range(RANGE)).take(1000);
        let (address, lock) = last
            .into_iter()
            .chain(others)
            .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
            .find_map(|address| {
                let lock = UdpSocket::bind(address).ok()?;
                TcpListener::bind(address).ok()?;
                Some((address, lock))
            })
            .with_context(|| format!("no port of 127.0.0.1 in {RANGE:?} is free for {name}"))?;
        self.locks.push(lock);
        directory.write(&file, address.port().to_string())?;
        Ok(address)
    }
}
