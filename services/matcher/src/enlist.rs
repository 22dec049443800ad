//! Tells the queue that this matcher is alive, so that it is assigned pools.

use std::time::Duration;

use sluice_proto::internal::{EnlistRequest, pools_client::PoolsClient};
use sluice_runtime::{Channel, Context, Service};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Config;

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) async fn if_configured(config: &Config, context: &Context) -> anyhow::Result<()> {
    let Some(queue) = &config.queue else {
        return Ok(());
    };
    anyhow::ensure!(
        config.address.is_some() || !config.listen.ip().is_unspecified(),
        "set matcher.address to the host:port at which queues reach this process"
    );
    let address = (config.address.clone()).unwrap_or_else(|| config.listen.to_string());
    // Only to check the address, since a channel connects when it is first used.
    context.dial(&address, Service::Matcher)?;
    let queue = context.dial(queue, Service::Queue)?;
    until_shutdown(queue, address, context.shutdown()).await;
    Ok(())
}

async fn until_shutdown(queue: Channel, address: String, shutdown: &CancellationToken) {
    let enlist = async |leaving| {
        let request = EnlistRequest {
            address: address.clone(),
            leaving,
        };
        match timeout(2 * PERIOD, PoolsClient::new(queue.clone()).enlist(request)).await {
            Ok(answer) => answer
                .map(drop)
                .map_err(|status| status.message().to_owned()),
            Err(elapsed) => Err(elapsed.to_string()),
        }
    };
    let stay = async {
        let mut has_complained = false;
        loop {
            let error = enlist(false).await.err();
            if let Some(error) = error.as_ref().filter(|_| !has_complained) {
                tracing::warn!(error, "cannot enlist with the queue");
            }
            has_complained = error.is_some();
            sleep(if has_complained { PERIOD / 4 } else { PERIOD }).await;
        }
    };
    shutdown.run_until_cancelled(stay).await;
    // Failing this costs its pools only the wait for expiry.
    enlist(true).await.ok();
}
