//! Waiting for things to come up.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, anyhow};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

/// Far above the usual few seconds, since a busy machine is not a failure.
const PATIENCE: Duration = Duration::from_secs(180);
const ONE_TRY: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(100);

/// Repeats `attempt` until it succeeds. Giving up reports its last error.
pub(crate) async fn until<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let outcome = timeout(ONE_TRY, attempt()).await;
        match outcome.unwrap_or_else(|_| Err(anyhow!("no answer"))) {
            Err(_) if Instant::now() < deadline => sleep(PAUSE).await,
            last => return last.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

pub(crate) async fn listening(what: &str, address: SocketAddr) -> Result<()> {
    until(what, async || {
        Ok(TcpStream::connect(address).await.map(drop)?)
    })
    .await
}
