//! A service's certificate, and the TLS settings made from it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use serde::Deserialize;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::{Cause, Error, Peer, Service};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The `tls` section: paths of PEM files.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    ca: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
}

pub(crate) struct Tls {
    pub(crate) grpc: Arc<ServerConfig>,
    /// Asks for no client certificate, since an API server has none of ours.
    pub(crate) https: Arc<ServerConfig>,
    pub(crate) client: ClientTlsConfig,
}

impl Tls {
    pub(crate) fn load(service: Service, config: &TlsConfig) -> Result<Self, Error> {
        let (ca_pem, roots) = read("tls.ca", config.ca.as_deref(), certificates)?;
        let (cert_pem, chain) = read("tls.cert", config.cert.as_deref(), certificates)?;
        let (key_pem, key) = read("tls.key", config.key.as_deref(), private_key)?;
        let own = chain.first().and_then(Peer::named_in);
        if !own.is_some_and(|own| own.is_one_of(&[service])) {
            return Err(Error::ProveIdentity(service));
        }

        let server = |clients, protocols: &[&str]| -> Result<_, Cause> {
            let mut config = ServerConfig::builder_with_provider(provider().into())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(clients)
                .with_single_cert(chain.clone(), key.clone_key())?;
            config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            Ok(Arc::new(config))
        };
        let peers = verifier(service, roots).map_err(Error::SetUpTls)?;
        let anyone = WebPkiClientVerifier::no_client_auth();
        Ok(Self {
            grpc: server(peers, &["h2"]).map_err(Error::SetUpTls)?,
            https: server(anyone, &["h2", "http/1.1"]).map_err(Error::SetUpTls)?,
            client: ClientTlsConfig::new()
                .ca_certificate(Certificate::from_pem(ca_pem))
                .identity(Identity::from_pem(cert_pem, key_pem))
                .timeout(HANDSHAKE_TIMEOUT),
        })
    }

    /// As `https`, but only for clients with a certificate from the authority in `path`.
    pub(crate) fn https_to(
        &self,
        key: &'static str,
        path: &Path,
    ) -> Result<Arc<ServerConfig>, Error> {
        let (_, roots) = read(key, Some(path), certificates)?;
        let clients = verifier(Service::Controller, roots).map_err(Error::SetUpTls)?;
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::SetUpTls(error.into()))?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::clone(&self.https.cert_resolver));
        config.alpn_protocols.clone_from(&self.https.alpn_protocols);
        Ok(Arc::new(config))
    }
}

/// Kubernetes and Postgres clients use the process's provider. It may be installed already.
pub(crate) fn install_provider() {
    let _ = provider().install_default();
}

// Deprecated for its lack of post-quantum key exchange, but it is what tonic, kube and sqlx are
// built with here.
#[allow(deprecated)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn verifier(
    service: Service,
    authorities: Vec<CertificateDer<'static>>,
) -> Result<Arc<dyn ClientCertVerifier>, Cause> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority)?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into());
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
) -> Result<(String, T), Error> {
    let path = path.ok_or(Error::FindPem { key })?;
    let load = || {
        let text = fs::read_to_string(path)?;
        let pem = text.trim_start_matches('\u{feff}');
        Ok((pem.to_owned(), parse(pem.as_bytes())?))
    };
    load().map_err(|source| Error::ReadPem {
        key,
        path: path.to_owned(),
        source,
    })
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Cause> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(found)
}

fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, Cause> {
    // The parser's own errors quote the file.
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| "it holds no unencrypted PEM private key".into())
}
