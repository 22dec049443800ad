//! Who is at the other end of a connection.

use std::{fmt, sync::Arc};

use rustls::pki_types::CertificateDer;
use sluice_model::ClusterName;
use tonic::{Request, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Webhook,
    Controller,
    Queue,
    Matcher,
    SlurmBridge,
    Training,
    Dashboard,
}

impl Service {
    pub const ALL: &[Self] = &[
        Self::Webhook,
        Self::Controller,
        Self::Queue,
        Self::Matcher,
        Self::SlurmBridge,
        Self::Training,
        Self::Dashboard,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Webhook => "webhook",
            Self::Controller => "controller",
            Self::Queue => "queue",
            Self::Matcher => "matcher",
            Self::SlurmBridge => "slurm-bridge",
            Self::Training => "training",
            Self::Dashboard => "dashboard",
        }
    }

    /// The name that its certificate must have.
    pub fn dns_name(self) -> String {
        format!("{self}.sluice.internal")
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The holder of a certificate that names one of Sluice's services.
#[derive(Clone, Debug)]
pub struct Peer {
    names: Arc<[String]>,
}

impl Peer {
    /// Reads the names only: verifying the certificate is the handshake's job.
    pub(crate) fn named_in(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        let names = certificate.valid_dns_names().map(str::to_owned).collect();
        let peer = Self { names };
        peer.service().map(|_| peer)
    }

    pub fn speaks_for(&self, cluster: &ClusterName) -> bool {
        self.is_named(&format!("{cluster}.{}", Service::Controller.dns_name()))
    }

    /// The first that its certificate names.
    pub(crate) fn service(&self) -> Option<Service> {
        let mut services = Service::ALL.iter().copied();
        services.find(|service| self.is_named(&service.dns_name()))
    }

    pub(crate) fn is_one_of(&self, services: &[Service]) -> bool {
        let mut services = services.iter();
        services.any(|service| self.is_named(&service.dns_name()))
    }

    /// Wildcards match nothing, so that no certificate is every service by accident.
    fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|our| our.eq_ignore_ascii_case(name))
    }
}

/// An extension of every request that [`crate::Context::serve`] passes on.
#[derive(Clone)]
pub(crate) struct Caller(pub(crate) Option<Peer>);

/// Refuses a request unless it came from one of the `allowed` services.
pub fn require_peer<T>(request: &Request<T>, allowed: &[Service]) -> Result<Peer, Status> {
    let Some(Caller(Some(peer))) = request.extensions().get() else {
        return Err(Status::unauthenticated(
            "this method needs the client certificate of a Sluice service",
        ));
    };
    if peer.is_one_of(allowed) {
        return Ok(peer.clone());
    }
    let allowed: Vec<_> = allowed.iter().map(|service| service.as_str()).collect();
    Err(Status::permission_denied(format!(
        "only the {} may call this method",
        allowed.join(" or ")
    )))
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn request_from(names: &[&str]) -> Request<()> {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        let issued = rcgen::generate_simple_self_signed(names).unwrap();
        let mut request = Request::new(());
        let caller = Caller(Peer::named_in(issued.cert.der()));
        request.extensions_mut().insert(caller);
        request
    }

    #[test]
    fn a_controller_speaks_only_for_the_cluster_in_its_certificate() {
        let request = request_from(&[
            "controller.sluice.internal",
            "home.controller.sluice.internal",
        ]);
        let peer = require_peer(&request, &[Service::Controller]).unwrap();
        assert!(peer.speaks_for(&"home".into()));
        assert!(!peer.speaks_for(&"away".into()));
    }

    #[test]
    fn other_services_wildcards_and_strangers_are_refused() {
        let code = |request| {
            let refusal = require_peer(&request, &[Service::Queue]).unwrap_err();
            refusal.code()
        };
        let matcher = request_from(&["matcher.sluice.internal"]);
        assert_eq!(code(matcher), Code::PermissionDenied);
        let wildcard = request_from(&["*.sluice.internal"]);
        assert_eq!(code(wildcard), Code::Unauthenticated);
        assert_eq!(code(Request::new(())), Code::Unauthenticated);
    }
}
