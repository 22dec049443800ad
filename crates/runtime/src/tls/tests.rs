use std::os::unix::fs::symlink;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::*;
use crate::{Authority, Issued};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn authority() -> (Authority, String) {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let pem = params.self_signed(&key).unwrap().pem();
    let authority = Authority::new(pem.as_bytes(), key.serialize_pem().as_bytes());
    (authority.unwrap(), pem)
}

fn issue(authority: &Authority, days: u32) -> Issued {
    let names = [Service::Matcher.dns_name()];
    authority.issue(&names, now(), days * DAY).unwrap()
}

/// Laid out as a kubelet mounts a Secret.
struct Mount(TempDir);

impl Mount {
    fn new(ca: &str, own: &Issued) -> Self {
        let mount = Self(tempfile::tempdir().unwrap());
        for name in ["ca", "cert", "key"] {
            symlink(format!("..data/{name}"), mount.path(name)).unwrap();
        }
        mount.swap(ca, &own.cert, &own.key);
        mount
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn swap(&self, ca: &str, cert: &str, key: &str) {
        let version = tempfile::tempdir_in(&self.0).unwrap().keep();
        for (name, pem) in [("ca", ca), ("cert", cert), ("key", key)] {
            fs::write(version.join(name), pem).unwrap();
        }
        symlink(version, self.path("..next")).unwrap();
        fs::rename(self.path("..next"), self.path("..data")).unwrap();
    }

    fn config(&self) -> TlsConfig {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| Some(self.path(name)));
        TlsConfig { ca, cert, key }
    }

    fn start(&self) -> Tls {
        Tls::start(Service::Matcher, &self.config()).unwrap()
    }
}

async fn shake_hands(client: &Tls, server: &Serving) -> bool {
    let (near, far) = tokio::io::duplex(1 << 16);
    let name = Service::Matcher.dns_name().try_into().unwrap();
    let (client, server) = tokio::join!(
        TlsConnector::from(client.client()).connect(name, near),
        TlsAcceptor::from(server().unwrap()).accept(far),
    );
    client.is_ok() && server.is_ok()
}

async fn until(condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let patience = Duration::from_secs(30);
    tokio::time::timeout(patience, waiting).await.unwrap();
}

#[tokio::test]
async fn an_authority_is_rolled_through_a_bundle() {
    let ((old, old_pem), (new, new_pem)) = (authority(), authority());
    let (first, second) = (issue(&old, 1), issue(&new, 2));
    let bundle = format!("{old_pem}{new_pem}");
    let mount = Mount::new(&old_pem, &first);
    let tls = mount.start();
    let servers = [tls.grpc(), tls.https_to("ca", &mount.path("ca")).unwrap()];
    let behind = Mount::new(&bundle, &first).start();
    let ahead = Mount::new(&bundle, &second).start();
    let done = Mount::new(&new_pem, &second).start();
    let reaches = async |client: &Tls| {
        [
            shake_hands(client, &servers[0]).await,
            shake_hands(client, &servers[1]).await,
            shake_hands(&tls, &client.grpc()).await,
        ]
    };
    assert_eq!(reaches(&ahead).await, [false; 3]);

    mount.swap(&bundle, &first.cert, &first.key);
    until(async || reaches(&ahead).await == [true; 3]).await;
    assert_eq!(reaches(&behind).await, [true; 3]);
    assert_eq!(reaches(&done).await, [false; 3]);
    assert_eq!(tls.expiry.get(), first.expires.0 / 1000);

    mount.swap(&new_pem, &second.cert, &second.key);
    until(async || reaches(&done).await == [true; 3]).await;
    until(async || reaches(&behind).await == [false; 3]).await;
    assert!(shake_hands(&done, &tls.https()).await);
    assert_eq!(tls.expiry.get(), second.expires.0 / 1000);
}

#[test]
fn a_half_written_or_mismatched_set_replaces_nothing() {
    let ((ours, ca), (other, _)) = (authority(), authority());
    let (good, next, foreign) = (issue(&ours, 1), issue(&ours, 2), issue(&other, 1));
    let expired = ours.issue(&[Service::Matcher.dns_name()], Time(0) + DAY, DAY);
    let misnamed = ours.issue(&[Service::Queue.dns_name()], now(), DAY);
    let (expired, misnamed) = (expired.unwrap(), misnamed.unwrap());
    let mount = Mount::new(&ca, &good);
    let load = |old| Settings::load(Service::Matcher, &mount.config(), old);
    let old = load(None).unwrap();
    let cut_bundle = format!("{ca}{}", &ca[..99]);
    for (ca, cert, key, told) in [
        (&*cut_bundle, &*good.cert, &*good.key, "cannot read tls.ca"),
        (&ca, &next.cert[..99], &next.key, "cannot read tls.cert"),
        (&ca, &next.cert, "", "cannot read tls.key"),
        (&ca, &next.cert, &good.key, "cannot set up TLS"),
        (&ca, &foreign.cert, &foreign.key, "not valid under tls.ca"),
        (&ca, &expired.cert, &expired.key, "not valid under tls.ca"),
        (&ca, &misnamed.cert, &misnamed.key, "must have the DNS name"),
    ] {
        mount.swap(ca, cert, key);
        let refusal = load(Some(&old)).err().unwrap().to_string();
        assert!(refusal.contains(told), "{refusal}");
    }
}
