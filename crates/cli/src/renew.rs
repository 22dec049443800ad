//! `sluice renew`: reissues the certificates in Secrets, from an authority in another.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use sluice_model::Time;
use sluice_runtime::{Authority, Validity, now};

use crate::terminal::{Problems, confirm, warn};

const DNS_NAMES: &str = "sluice.dev/dns-names";
const CA: &str = "ca.crt";
const CERT: &str = "tls.crt";
const KEY: &str = "tls.key";

const SHORTEST_LIFETIME: Duration = Duration::from_hours(1);
/// Time enough to plan a change of authority.
const SHORTEST_NOTICE: Duration = Duration::from_hours(90 * 24);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sluice renew --namespace sluice-system --authority sluice-ca sluice-queue sluice-matcher")]
pub(crate) struct Args {
    /// The Secrets whose certificates to reissue, each once under a third of its life is left
    #[arg(value_name = "SECRET", required = true)]
    secrets: Vec<String>,
    /// The namespace of all the Secrets
    #[arg(short, long)]
    namespace: String,
    /// The Secret that holds the authority's certificate and key
    #[arg(long, value_name = "SECRET")]
    authority: String,
    /// How long a new certificate lasts
    #[arg(long, value_name = "DURATION", default_value = "90d", value_parser = lifetime)]
    lifetime: Duration,
    /// The cluster and credentials to use, in place of the pod's own
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let lifetime = humantime::parse_duration(text).ok();
    (lifetime.filter(|&lifetime| lifetime >= SHORTEST_LIFETIME))
        .ok_or("must be an hour or more, such as 90d")
}

pub(crate) async fn run(args: &Args) -> Result<()> {
    let api = Api::namespaced(connect(args.kubeconfig.as_deref()).await?, &args.namespace);
    ensure!(
        !args.secrets.contains(&args.authority),
        "{} is the authority: leave it out of the Secrets to renew",
        args.authority
    );
    let authority = authority(&api, args).await?;

    let mut problems = Problems::default();
    let mut secrets = Vec::new();
    for name in &args.secrets {
        secrets.extend(problems.check(get(&api, name).await));
    }
    // A certificate that even one peer would refuse is worse than an ageing one.
    let distrusts = |secret: &&Secret| !authority.is_trusted_by(field(secret, CA), now());
    let doubters = Vec::from_iter(secrets.iter().filter(distrusts).map(Secret::name_any));
    if doubters.is_empty() {
        for secret in &secrets {
            let outcome = renew(&api, &authority, secret, args.lifetime).await;
            problems.check(outcome.with_context(|| format!("cannot renew {}", secret.name_any())));
        }
    } else {
        problems.add(format!(
            "nothing was renewed: add the {CERT} of {} to the {CA} of {}",
            args.authority,
            doubters.join(", ")
        ));
    }
    problems.finish()
}

async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let mut config = sluice_runtime::kubeconfig("--kubeconfig", kubeconfig).await?;
    config.read_timeout = Some(PATIENCE);
    Client::try_from(config).context("cannot make a Kubernetes client")
}

async fn authority(api: &Api<Secret>, args: &Args) -> Result<Authority> {
    let name = &args.authority;
    let secret = get(api, name).await?;
    let authority = Authority::new(field(&secret, CERT), field(&secret, KEY))
        .map_err(|why| anyhow!("cannot use the {CERT} and {KEY} of the authority {name}: {why}"))?;
    let (left, end) = (authority.expires().since(now()), date(authority.expires()));
    ensure!(
        !left.is_zero(),
        "the authority {name} expired at {end}: replace it"
    );
    if left < args.lifetime.max(SHORTEST_NOTICE) {
        warn(&format!(
            "the authority {name} expires at {end}, and no certificate can outlast it: replace it"
        ));
    }
    Ok(authority)
}

async fn renew(
    api: &Api<Secret>,
    authority: &Authority,
    secret: &Secret,
    lifetime: Duration,
) -> Result<()> {
    let name = secret.name_any();
    let listed = secret
        .annotations()
        .get(DNS_NAMES)
        .map_or("", String::as_str);
    let names = listed.split(',').map(str::trim).filter(|it| !it.is_empty());
    let names: Vec<_> = names.map(String::from).collect();
    if names.is_empty() {
        bail!("list its certificate's names in the annotation {DNS_NAMES}");
    }
    let why = match authority.judge(field(secret, CERT), field(secret, KEY), &names, now()) {
        Validity::Good { expires } => {
            confirm(&format!("{name}: kept, good until {}", date(expires)));
            return Ok(());
        }
        Validity::Ageing => "under a third of its life was left",
        Validity::LacksName => "it lacked one of its names",
        Validity::Unverified => "it was not valid under this authority",
        Validity::Broken => "it had no usable certificate and key",
    };
    let issued = authority.issue(&names, now(), lifetime);
    let issued = issued.map_err(|why| anyhow!("check its annotation {DNS_NAMES}: {why}"))?;
    let change = Patch::Merge(json!({
        "metadata": { "resourceVersion": secret.resource_version() },
        "data": { CERT: ByteString(issued.cert.into()), KEY: ByteString(issued.key.into()) },
    }));
    let params = PatchParams {
        field_manager: Some("sluice-renew".into()),
        ..PatchParams::default()
    };
    api.patch(&name, &params, &change).await.map_err(explain)?;
    let end = date(issued.expires);
    confirm(&format!("{name}: renewed until {end}, since {why}"));
    Ok(())
}

async fn get(api: &Api<Secret>, name: &str) -> Result<Secret> {
    let secret = api.get(name).await.map_err(explain);
    secret.with_context(|| format!("cannot read the Secret {name}"))
}

fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}

fn field<'a>(secret: &'a Secret, key: &str) -> &'a [u8] {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value.map(|value| &*value.0).unwrap_or_default()
}

fn date(time: Time) -> String {
    let time = jiff::Timestamp::from_millisecond(time.0);
    format!("{:.0}", time.unwrap_or(jiff::Timestamp::MAX))
}
