//! A service's certificate, and the TLS settings made from it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use prometheus_client::metrics::gauge::Gauge;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{
        ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier, danger::ClientCertVerifier,
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use serde::Deserialize;
use sluice_model::Time;

use crate::{
    Cause, Error, Peer, Service, certificate::Certificate, metrics, now, rotating::Rotating,
};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const GRPC: &[&str] = &["h2"];
const HTTPS: &[&str] = &["h2", "http/1.1"];

/// The `tls` section: paths of PEM files.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    ca: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// Gives a server's settings for its next connection.
pub(crate) type Serving = Arc<dyn Fn() -> Result<Arc<ServerConfig>, Cause> + Send + Sync>;

/// Follows the files. A connection keeps the settings that it began with.
#[derive(Clone)]
pub(crate) struct Tls {
    settings: Rotating<Settings>,
    expiry: Gauge,
}

impl Tls {
    pub(crate) fn start(service: Service, config: &TlsConfig) -> Result<Self, Error> {
        let paths = [&config.ca, &config.cert, &config.key];
        let paths = paths.into_iter().flatten().cloned().collect();
        let expiry: Gauge = Gauge::default();
        let (config, gauge) = (config.clone(), expiry.clone());
        let settings = Rotating::start(paths, move |old| {
            let new = Settings::load(service, &config, old)?;
            gauge.set(new.expires.0 / 1000);
            Ok(new)
        })?;
        Ok(Self { settings, expiry })
    }

    pub(crate) fn export_metrics(&self) {
        metrics::register(
            "sluice_certificate_expiry_timestamp_seconds",
            "When the certificate in use expires",
            self.expiry.clone(),
        );
    }

    pub(crate) fn client(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.settings.current().client)
    }

    pub(crate) fn grpc(&self) -> Serving {
        let settings = self.settings.clone();
        Arc::new(move || Ok(Arc::clone(&settings.current().grpc)))
    }

    /// Asks for no client certificate, since an API server has none of ours.
    pub(crate) fn https(&self) -> Serving {
        let settings = self.settings.clone();
        Arc::new(move || Ok(Arc::clone(&settings.current().https)))
    }

    /// As `https`, but only for clients with a certificate from the authority in `path`.
    pub(crate) fn https_to(&self, key: &'static str, path: &Path) -> Result<Serving, Error> {
        let path = path.to_owned();
        let clients = Rotating::start(vec![path.clone()], move |_| {
            let authorities = read(key, Some(&path), certificates)?;
            verifier(Service::Controller, &authorities).map_err(Error::SetUpTls)
        })?;
        let settings = self.settings.clone();
        Ok(Arc::new(move || {
            let own = Arc::clone(&settings.current().https.cert_resolver);
            server(Arc::clone(&*clients.current()), own, HTTPS)
        }))
    }
}

/// What is made from one reading of the three files.
struct Settings {
    grpc: Arc<ServerConfig>,
    https: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
    expires: Time,
    /// Whether `tls.ca` vouched for `tls.cert`. It need not: it is for judging peers.
    trusts_itself: bool,
}

impl Settings {
    fn load(service: Service, config: &TlsConfig, old: Option<&Self>) -> Result<Self, Error> {
        let authorities = read("tls.ca", config.ca.as_deref(), certificates)?;
        let chain = read("tls.cert", config.cert.as_deref(), certificates)?;
        let key = read("tls.key", config.key.as_deref(), private_key)?;
        let own = chain.first().and_then(Peer::named_in);
        if !own.is_some_and(|own| own.is_one_of(&[service])) {
            return Err(Error::ProveIdentity(service));
        }
        let trusts_itself = match vouch(&authorities, &chain, now()) {
            Err(why) if old.is_some_and(|old| old.trusts_itself) => {
                return Err(Error::VerifyOwn(why));
            }
            outcome => outcome.is_ok(),
        };

        let build = || -> Result<_, Cause> {
            let pair = CertifiedKey::from_der(chain, key, &provider())?;
            let read = Certificate::read(pair.end_entity_cert()?).ok_or("tls.cert is malformed")?;
            let own = Arc::new(SingleCertAndKey::from(pair));
            let mut client = ClientConfig::builder_with_provider(provider().into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots(&authorities)?)
                .with_client_cert_resolver(own.clone());
            client.alpn_protocols = protocols(GRPC);
            Ok(Self {
                grpc: server(verifier(service, &authorities)?, own.clone(), GRPC)?,
                https: server(WebPkiClientVerifier::no_client_auth(), own, HTTPS)?,
                client: Arc::new(client),
                expires: read.expires,
                trusts_itself,
            })
        };
        build().map_err(Error::SetUpTls)
    }
}

fn server(
    clients: Arc<dyn ClientCertVerifier>,
    own: Arc<dyn ResolvesServerCert>,
    speaks: &[&str],
) -> Result<Arc<ServerConfig>, Cause> {
    let mut config = ServerConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(own);
    config.alpn_protocols = protocols(speaks);
    Ok(Arc::new(config))
}

fn protocols(names: &[&str]) -> Vec<Vec<u8>> {
    names.iter().map(|&name| name.into()).collect()
}

/// Fails unless one of `authorities` vouches for a server that presents `chain`.
pub(crate) fn vouch(
    authorities: &[CertificateDer<'_>],
    chain: &[CertificateDer<'_>],
    now: Time,
) -> Result<(), Cause> {
    let (leaf, between) = chain.split_first().ok_or("there is no certificate")?;
    Ok(rustls::client::verify_server_cert_signed_by_trust_anchor(
        &ParsedCertificate::try_from(leaf)?,
        roots(authorities)?.as_ref(),
        between,
        UnixTime::since_unix_epoch(now.since(Time(0))),
        provider().signature_verification_algorithms.all,
    )?)
}

/// Kubernetes and Postgres clients use the process's provider. It may be installed already.
pub(crate) fn install_provider() {
    let _ = provider().install_default();
}

// Deprecated for its lack of post-quantum key exchange, but it is what tonic, kube and sqlx are
// built with here.
#[allow(deprecated)]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn roots(authorities: &[CertificateDer<'_>]) -> Result<Arc<RootCertStore>, Cause> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority.clone())?;
    }
    Ok(roots.into())
}

fn verifier(
    service: Service,
    authorities: &[CertificateDer<'_>],
) -> Result<Arc<dyn ClientCertVerifier>, Cause> {
    let roots = roots(authorities)?;
    let builder = WebPkiClientVerifier::builder_with_provider(roots, provider().into());
    Ok(match service {
        // Callers of the public API present a token instead.
        Service::Queue => builder.allow_unauthenticated().build()?,
        _ => builder.build()?,
    })
}

fn read<T>(
    key: &'static str,
    path: Option<&Path>,
    parse: fn(&[u8]) -> Result<T, Cause>,
) -> Result<T, Error> {
    let path = path.ok_or(Error::FindPem { key })?;
    let load = || {
        let text = fs::read_to_string(path)?;
        parse(text.trim_start_matches('\u{feff}').as_bytes())
    };
    load().map_err(|source| Error::ReadPem {
        key,
        path: path.to_owned(),
        source,
    })
}

pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Cause> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(found)
}

pub(crate) fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, Cause> {
    // The parser's own errors quote the file.
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| "it holds no unencrypted PEM private key".into())
}

#[cfg(test)]
mod tests;
