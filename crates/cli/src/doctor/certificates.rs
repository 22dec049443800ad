//! Whether certificates are being renewed in time.

use std::ops::Range;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, api::ListParams};
use sluice_model::Time;
use sluice_runtime::certificate_lives;

use super::finding::{Check, Finding, Findings};
use crate::{
    cluster::Cluster,
    show::words::{count, span},
};

/// Renewal is due with a third of a life left, so at a quarter it is late. An authority lasts for
/// years, and a month's notice is enough.
const MOST_NOTICE_SECONDS: i64 = 30 * 24 * 3600;

pub(super) async fn check(cluster: &Cluster) -> Findings {
    let none =
        || Check::Certificates.skipped("Sluice has no TLS Secret here, as under `sluice up`");
    let Some(home) = cluster.home().await? else {
        return Ok(vec![none()]);
    };
    let api = Api::<Secret>::namespaced(cluster.client.clone(), &home);
    let tls = ListParams::default().fields("type=kubernetes.io/tls");
    let mut secrets = api.list(&tls).await?.items;
    // Those that cert-manager makes need not have the chart's labels.
    secrets.retain(|secret| secret.name_any().starts_with("sluice-"));
    if secrets.is_empty() {
        return Ok(vec![none()]);
    }
    let faults = secrets.iter().filter_map(|secret| {
        let name = secret.name_any();
        let kubectl = format!("kubectl -n {home}");
        let fix = match secret.annotations().get("cert-manager.io/certificate-name") {
            Some(certificate) => format!("See `{kubectl} describe certificate {certificate}`."),
            None if name == "sluice-authority" => "Replace the authority, as docs/install.md says.".into(),
            None => format!(
                "Run `{kubectl} create job --from cronjob/sluice-renew renew-now`, and read its log."
            ),
        };
        let pem = secret.data.as_ref().and_then(|data| data.get("tls.crt"));
        let lives = certificate_lives(pem.map(|pem| pem.0.as_slice()).unwrap_or_default());
        let what = format!("the certificate in the Secret {name}");
        fault(Check::Certificates, &what, lives.first(), &fix)
    });
    let well = format!("{} in date", count(secrets.len(), "certificate"));
    Ok(Check::Certificates.unless(faults.collect(), well))
}

pub(super) fn fault(
    check: Check,
    what: &str,
    life: Option<&Range<Time>>,
    fix: &str,
) -> Option<Finding> {
    let Some(life) = life else {
        return Some(check.failed(format!("{what} is missing or unreadable"), fix));
    };
    let (from, until) = (life.start.0 / 1000, life.end.0 / 1000);
    let now = Timestamp::now().as_second();
    let left = until - now;
    if left < 0 {
        Some(check.failed(format!("{what} expired {} ago", span(-left)), fix))
    } else if now < from {
        let message = format!("{what} is not valid for another {}", span(from - now));
        Some(check.failed(message, "Set this machine's clock, or its issuer's."))
    } else {
        let is_late = left < MOST_NOTICE_SECONDS.min((until - from) / 4);
        is_late.then(|| check.warning(format!("{what} expires in {}", span(left)), fix))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::finding::Status, *};

    #[test]
    fn only_a_certificate_whose_renewal_is_late_is_a_fault() {
        let status = |from: i64, until: i64| {
            let day = |day| Time::from_seconds(Timestamp::now().as_second() + day * 86_400);
            let life = day(from)..day(until);
            fault(Check::Certificates, "it", Some(&life), "").map(|it| it.status)
        };
        assert_eq!(status(-62, 28), None);
        assert_eq!(status(-1, 1), None);
        assert_eq!(status(-3600, 50), None);
        assert_eq!(status(-70, 20), Some(Status::Warning));
        assert_eq!(status(-91, -1), Some(Status::Failed));
        assert_eq!(status(1, 91), Some(Status::Failed));
    }
}
