//! Electing one active replica. Each times the Lease by its own clock, so clocks need not agree.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const NAME: &str = "sluice-training";
const POLL: Duration = Duration::from_secs(1);
/// A holder that has not renewed for this long stops.
const TENURE: Duration = Duration::from_secs(6);
/// A standby takes a Lease that has not changed for this long.
const EXPIRY: Duration = Duration::from_secs(8);

pub(crate) struct Candidate {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's last version, and when that was first seen.
    last_seen: (Option<String>, Instant),
    tenure_end: Instant,
}

impl Candidate {
    pub(crate) fn new(client: Client, namespace: &str) -> Self {
        Self {
            leases: Api::namespaced(client, namespace),
            identity: format!("{:016x}", rand::random::<u64>()),
            last_seen: (None, Instant::now()),
            tenure_end: Instant::now(),
        }
    }

    pub(crate) async fn until_elected(&mut self) {
        while timeout(TENURE, self.claim()).await != Ok(true) {
            sleep(POLL).await;
        }
    }

    pub(crate) async fn until_deposed(&mut self) {
        while Instant::now() < self.tenure_end {
            let end = self.tenure_end;
            let renewal = async {
                sleep(POLL).await;
                self.claim().await
            };
            timeout_at(end, renewal).await.ok();
        }
    }

    /// Lets a standby start at once.
    pub(crate) async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(NAME).await?;
            if holder(&lease) == self.identity {
                lease.spec = Some(LeaseSpec::default());
                (self.leases.replace(NAME, &PostParams::default(), &lease)).await?;
            }
            kube::Result::<()>::Ok(())
        };
        timeout(POLL, release).await.ok();
    }

    async fn claim(&mut self) -> bool {
        let began = Instant::now();
        let outcome = self.write().await;
        match &outcome {
            Ok(true) => self.tenure_end = began + TENURE,
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot take the lease"),
        }
        outcome.unwrap_or(false)
    }

    async fn write(&mut self) -> kube::Result<bool> {
        let mut lease = self.leases.get_opt(NAME).await?.unwrap_or_default();
        let version = lease.resource_version();
        if version != self.last_seen.0 {
            self.last_seen = (version.clone(), Instant::now());
        }
        let is_free = ["", &self.identity].contains(&holder(&lease));
        if !is_free && self.last_seen.1.elapsed() < EXPIRY {
            return Ok(false);
        }
        lease.metadata.name = Some(NAME.into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: EXPIRY.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let params = PostParams::default();
        match version {
            Some(_) => self.leases.replace(NAME, &params, &lease).await?,
            None => self.leases.create(&params, &lease).await?,
        };
        Ok(true)
    }
}

fn holder(lease: &Lease) -> &str {
    let holder = lease
        .spec
        .as_ref()
        .and_then(|it| it.holder_identity.as_deref());
    holder.unwrap_or_default()
}
