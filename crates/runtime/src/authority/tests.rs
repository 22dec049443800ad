use rcgen::{BasicConstraints, date_time_ymd};

use super::*;
use crate::certificate_lives;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// The starts of 2029 and 2030.
const NOW: Time = Time(1_861_920_000_000);
const END: Time = Time(1_893_456_000_000);

fn authority() -> (Authority, String) {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = date_time_ymd(2030, 1, 1);
    let pem = params.self_signed(&key).unwrap().pem();
    let authority = Authority::new(pem.as_bytes(), key.serialize_pem().as_bytes());
    (authority.unwrap(), pem)
}

#[test]
fn a_certificate_is_good_until_a_third_is_left_or_something_is_amiss() {
    let (ours, other) = (authority().0, authority().0);
    let names = ["queue.sluice.internal", "*.a.b", "::1"].map(String::from);
    let Issued { cert, key, expires } = ours.issue(&names, NOW, 90 * DAY).unwrap();
    let judge = |by: &Authority, key: &str, names: &[String], days: u32| {
        by.judge(cert.as_bytes(), key.as_bytes(), names, NOW + days * DAY)
    };
    assert_eq!(expires, NOW + 90 * DAY);
    assert_eq!(judge(&ours, &key, &names, 59), Validity::Good { expires });
    assert_eq!(judge(&ours, &key, &names, 60), Validity::Ageing);
    assert_eq!(judge(&ours, &key, &names, 99), Validity::Ageing);
    assert_eq!(judge(&ours, &key, &["new".into()], 0), Validity::LacksName);
    assert_eq!(judge(&other, &key, &names, 0), Validity::Unverified);
    let stray = KeyPair::generate().unwrap().serialize_pem();
    assert_eq!(judge(&ours, &stray, &names, 0), Validity::Broken);
}

#[test]
fn no_certificate_outlasts_its_authority() {
    let issued = authority().0.issue(&["a".into()], NOW, Duration::MAX);
    let lives = certificate_lives(issued.unwrap().cert.as_bytes());
    assert_eq!(lives[0].end, END);
}

#[test]
fn a_bundle_trusts_each_authority_in_it() {
    let ((new, new_pem), (_, old_pem)) = (authority(), authority());
    assert!(new.is_trusted_by(format!("{old_pem}{new_pem}").as_bytes(), NOW));
    assert!(!new.is_trusted_by(old_pem.as_bytes(), NOW));
}

#[test]
fn fuzz_names_to_issue_for() {
    let (authority, _) = authority();
    sluice_fuzz::text(&["a.sluice.svc", "*.a.b", "10.0.0.1"], move |name| {
        let names = [name.to_owned()];
        let Ok(Issued { cert, key, .. }) = authority.issue(&names, NOW, DAY) else {
            return false;
        };
        let validity = authority.judge(cert.as_bytes(), key.as_bytes(), &names, NOW);
        assert_eq!(validity, Validity::Good { expires: NOW + DAY });
        true
    });
}

#[test]
fn a_name_that_could_never_be_verified_is_refused() {
    for name in ["*.ab", "*.a.", "a b", ""] {
        let issued = authority().0.issue(&[name.into()], NOW, DAY);
        assert!(issued.is_err(), "{name}");
    }
}
