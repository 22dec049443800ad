//! Whom a client certificate names, as Kubernetes reads one.

use axum::{extract::connect_info::Connected, serve::IncomingStream};
use rustls::pki_types::CertificateDer;

use crate::listener::Listener;

const COMMON_NAME: &[u8] = &[85, 4, 3];
const ORGANIZATION: &[u8] = &[85, 4, 10];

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
    fn named_in(certificate: &CertificateDer<'_>) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        let mut holder = Self::default();
        for attribute in contents(certificate.subject()).flat_map(contents) {
            let mut parts = contents(attribute);
            let (kind, text) = (parts.next()?, parts.next()?);
            match kind {
                COMMON_NAME => holder.user = str::from_utf8(text).ok()?.into(),
                ORGANIZATION => holder.groups.push(str::from_utf8(text).ok()?.into()),
                _ => {}
            }
        }
        Some(holder)
    }
}

/// The contents of each DER value in a row of them.
fn contents(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = match bytes {
            [_, length @ ..=0x7f, rest @ ..] | [_, 0x81, length, rest @ ..] => {
                (u16::from(*length), rest)
            }
            [_, 0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
            _ => return None,
        };
        let (content, rest) = rest.split_at_checked(length.into())?;
        bytes = rest;
        Some(content)
    })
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
