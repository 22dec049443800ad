//! Issues services' certificates from an authority that something else made.

use std::time::{Duration, UNIX_EPOCH};

use rcgen::{
    CertificateParams, DistinguishedName, DnType, DnValue, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm, SigningKey,
};
use rustls::{
    SignatureScheme,
    pki_types::{CertificateDer, ServerName},
    sign::{CertifiedKey, Signer},
};
use sluice_model::Time;
use yasna::tags::{TAG_IA5STRING, TAG_PRINTABLESTRING};

use crate::{
    Cause,
    certificate::Certificate,
    tls::{certificates, private_key, provider, vouch},
};

/// A new certificate starts this long ago, for the sake of clocks that are behind.
const BACKDATING: Duration = Duration::from_secs(5 * 60);
const LONGEST_COMMON_NAME: usize = 64;

pub struct Authority {
    issuer: Issuer<'static, Key>,
    certificate: CertificateDer<'static>,
    has_key_id: bool,
    expires: Time,
}

/// A certificate for both serving and dialling, and its key, as PEM.
pub struct Issued {
    pub cert: String,
    pub key: String,
    pub expires: Time,
}

/// Whether a certificate needs replacing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    Good {
        expires: Time,
    },
    /// Under a third of its life is left.
    Ageing,
    LacksName,
    /// Another authority signed it, or it has not started yet.
    Unverified,
    /// It or its key is unreadable, or they are not a pair.
    Broken,
}

impl Authority {
    /// From PEM. The key is RSA, ECDSA or Ed25519, in any of PKCS #1, SEC 1 and PKCS #8.
    pub fn new(cert: &[u8], key: &[u8]) -> Result<Self, Cause> {
        let (pair, read) = pair(cert, key)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = subject(&read)?;
        if let Some(id) = &read.key_id {
            params.key_identifier_method = KeyIdMethod::PreSpecified(id.clone());
        }
        Ok(Self {
            issuer: Issuer::new(params, Key::new(&pair, read.public_key)?),
            certificate: pair.end_entity_cert()?.clone().into_owned(),
            has_key_id: read.key_id.is_some(),
            expires: read.expires,
        })
    }

    pub fn expires(&self) -> Time {
        self.expires
    }

    /// With a new key. `names` are DNS names or IP addresses. It does not outlast the authority.
    pub fn issue(&self, names: &[String], now: Time, lifetime: Duration) -> Result<Issued, Cause> {
        let first = names.first().ok_or("there are no names")?;
        let common_name = &first[..first.floor_char_boundary(LONGEST_COMMON_NAME)];
        let expires = self.expires.min(now + lifetime);
        let instant = |time: Time| UNIX_EPOCH + time.since(Time(0));

        let mut params = CertificateParams::new(names)?;
        (params.distinguished_name).push(DnType::CommonName, common_name);
        params.not_before = (instant(now) - BACKDATING).into();
        params.not_after = instant(expires).into();
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = self.has_key_id;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = KeyPair::generate()?;
        let cert = params.signed_by(&key, &self.issuer)?;
        if let Some(name) = names.iter().find(|name| !is_valid_for(cert.der(), name)) {
            return Err(format!("{name:?} is neither a DNS name nor an IP address").into());
        }
        Ok(Issued {
            cert: cert.pem(),
            key: key.serialize_pem(),
            expires,
        })
    }

    /// Whether the holder of a PEM bundle of authorities would accept what this one issues.
    pub fn is_trusted_by(&self, bundle: &[u8], now: Time) -> bool {
        let trial = || -> Result<(), Cause> {
            let issued = self.issue(&["trial".into()], now, BACKDATING)?;
            let chain = certificates(issued.cert.as_bytes())?;
            vouch(&certificates(bundle)?, &chain, now)
        };
        trial().is_ok()
    }

    /// Judges a PEM certificate and key that should be from this authority, and have `names`.
    pub fn judge(&self, cert: &[u8], key: &[u8], names: &[String], now: Time) -> Validity {
        let Ok((pair, read)) = pair(cert, key) else {
            return Validity::Broken;
        };
        let has = |name: &String| pair.cert.first().is_some_and(|der| is_valid_for(der, name));
        let expires = read.expires;
        if expires.since(now) <= expires.since(read.starts) / 3 {
            Validity::Ageing
        } else if vouch(std::slice::from_ref(&self.certificate), &pair.cert, now).is_err() {
            Validity::Unverified
        } else if !names.iter().all(has) {
            Validity::LacksName
        } else {
            Validity::Good { expires }
        }
    }
}

/// `name` may be a wildcard.
fn is_valid_for(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let example = (name.strip_prefix("*.")).map_or(name.into(), |domain| format!("any.{domain}"));
    let leaf = webpki::EndEntityCert::try_from(certificate).ok();
    let both = leaf.zip(ServerName::try_from(example).ok());
    both.is_some_and(|(leaf, name)| leaf.verify_is_valid_for_subject_name(&name).is_ok())
}

fn pair(cert: &[u8], key: &[u8]) -> Result<(CertifiedKey, Certificate), Cause> {
    let pair = CertifiedKey::from_der(certificates(cert)?, private_key(key)?, &provider())?;
    let read = Certificate::read(pair.end_entity_cert()?).ok_or("its certificate is malformed")?;
    Ok((pair, read))
}

/// Verifiers compare names byte for byte, so each value keeps its type of string.
fn subject(certificate: &Certificate) -> Result<DistinguishedName, Cause> {
    let mut name = DistinguishedName::new();
    for (kind, value) in &certificate.subject {
        let text = str::from_utf8(value.value())?;
        let value = match value.tag() {
            TAG_PRINTABLESTRING => DnValue::PrintableString(text.try_into()?),
            TAG_IA5STRING => DnValue::Ia5String(text.try_into()?),
            _ => text.into(),
        };
        name.push(DnType::from_oid(kind), value);
    }
    if name.iter().count() < certificate.subject.len() {
        return Err("its subject repeats an attribute, which is not supported".into());
    }
    Ok(name)
}

/// Signs through `rustls`, which reads the forms of key that Helm writes. `rcgen` does not.
struct Key {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
    public: Vec<u8>,
}

impl Key {
    fn new(pair: &CertifiedKey, public: Vec<u8>) -> Result<Self, Cause> {
        use SignatureScheme as Scheme;
        let known = [
            (Scheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
            (
                Scheme::ECDSA_NISTP256_SHA256,
                &rcgen::PKCS_ECDSA_P256_SHA256,
            ),
            (
                Scheme::ECDSA_NISTP384_SHA384,
                &rcgen::PKCS_ECDSA_P384_SHA384,
            ),
            (Scheme::ED25519, &rcgen::PKCS_ED25519),
        ];
        let (signer, algorithm) = (known.into_iter())
            .find_map(|(scheme, algorithm)| Some((pair.key.choose_scheme(&[scheme])?, algorithm)))
            .ok_or("its key is not RSA, ECDSA or Ed25519")?;
        Ok(Self {
            signer,
            algorithm,
            public,
        })
    }
}

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        (self.signer.sign(message)).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}

#[cfg(test)]
mod tests;
