//! Whom a client certificate names, as Kubernetes reads one.

use axum::{extract::connect_info::Connected, serve::IncomingStream};
use rustls::pki_types::CertificateDer;

use crate::{certificate::Certificate, listener::Listener};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION: &[u64] = &[2, 5, 4, 10];

/// The `ConnectInfo` of [`crate::Context::serve_https_to`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    /// The subject's common name.
    pub user: String,
    /// The subject's organizations.
    pub groups: Vec<String>,
}

impl Holder {
    /// Reads the subject only: verifying the certificate is the handshake's job.
    pub(crate) fn named_in(certificate: &CertificateDer<'_>) -> Option<Self> {
        let mut holder = Self::default();
        for (kind, value) in Certificate::read(certificate)?.subject {
            let text = || str::from_utf8(value.value()).ok().map(str::to_owned);
            match &*kind {
                COMMON_NAME => holder.user = text()?,
                ORGANIZATION => holder.groups.push(text()?),
                _ => {}
            }
        }
        Some(holder)
    }
}

impl Connected<IncomingStream<'_, Listener>> for Holder {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        let holder = stream.io().certificate().and_then(Self::named_in);
        holder.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;

    #[test]
    fn the_common_name_is_the_user_and_the_organization_a_group() {
        let (user, mut params) = ("u".repeat(300), CertificateParams::default());
        let subject = &mut params.distinguished_name;
        subject.push(DnType::CommonName, &*user);
        subject.push(DnType::OrganizationName, "system:masters");
        subject.push(DnType::OrganizationalUnitName, "neither");
        let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
        let groups = vec!["system:masters".into()];
        assert_eq!(
            Holder::named_in(certificate.der()),
            Some(Holder { user, groups })
        );
    }
}
