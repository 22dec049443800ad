//! Certificate authorities, one for each party, so that no certificate opens another's door.

use std::path::PathBuf;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

use crate::directory::Directory;

pub(crate) struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub(crate) path: PathBuf,
}

/// The files of a certificate, its key and its authority.
pub(crate) struct Identity {
    pub(crate) ca: PathBuf,
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

impl Authority {
    pub(crate) fn open(directory: &Directory, name: &str) -> Result<Self> {
        let key = kept_key(directory, &format!("{name}-ca.key"))?;
        let mut params = CertificateParams::default();
        let subject = format!("sluice up {name} authority");
        params.distinguished_name.push(DnType::CommonName, subject);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(params, key)?;
        let path = directory.write(&format!("{name}-ca.crt"), issuer.pem())?;
        Ok(Self { issuer, path })
    }

    pub(crate) fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// A certificate for both serving and dialling, which names loopback as well as `hosts`.
    pub(crate) fn issue(
        &self,
        directory: &Directory,
        name: &str,
        mut hosts: Vec<String>,
    ) -> Result<Identity> {
        hosts.extend(["localhost".into(), "127.0.0.1".into()]);
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = new_key()?;
        let cert = params.signed_by(&key, &self.issuer)?;
        Ok(Identity {
            ca: self.path.clone(),
            cert: directory.write(&format!("{name}.crt"), cert.pem())?,
            key: directory.write(&format!("{name}.key"), key.serialize_pem())?,
        })
    }
}

pub(crate) fn kept_key(directory: &Directory, file: &str) -> Result<KeyPair> {
    let pem = directory.keep(file, || Ok(new_key()?.serialize_pem()))?;
    Ok(KeyPair::from_pem(&pem)?)
}

/// On the curve P-256. With rcgen's default, P-384, the API server's handshakes with etcd take a
/// third of all the CPU that a start needs.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}
