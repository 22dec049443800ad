//! The parts of an X.509 certificate that `webpki` does not show. Nothing here verifies one.

use std::ops::Range;

use rustls::pki_types::{CertificateDer, pem::PemObject};
use sluice_model::Time;
use yasna::{ASN1Result, BERReader, Tag, models::TaggedDerValue, tags::TAG_UTCTIME};

const SUBJECT_KEY_IDENTIFIER: &[u64] = &[2, 5, 29, 14];

pub(crate) struct Certificate {
    pub(crate) starts: Time,
    pub(crate) expires: Time,
    /// Each attribute's object identifier and value.
    pub(crate) subject: Vec<(Vec<u64>, TaggedDerValue)>,
    pub(crate) public_key: Vec<u8>,
    pub(crate) key_id: Option<Vec<u8>>,
}

/// When each readable certificate in a PEM text is valid, in order.
pub fn certificate_lives(pem: &[u8]) -> Vec<Range<Time>> {
    let all = CertificateDer::pem_slice_iter(pem).map_while(Result::ok);
    let readable = all.filter_map(|der| Certificate::read(&der));
    readable.map(|it| it.starts..it.expires).collect()
}

impl Certificate {
    pub(crate) fn read(der: &[u8]) -> Option<Self> {
        let parts = yasna::parse_der(der, |whole| whole.collect_sequence_of(|it| it.read_der()));
        // As BER, since not every issuer sorts the sets in a name.
        yasna::parse_ber(parts.ok()?.first()?, Self::signed_part).ok()
    }

    /// `TBSCertificate`, of RFC 5280.
    fn signed_part(reader: BERReader<'_, '_>) -> ASN1Result<Self> {
        reader.read_sequence(|fields| {
            fields.read_optional(|version| version.read_tagged(Tag::context(0), skip))?;
            for _ in ["serial number", "algorithm", "issuer"] {
                skip(fields.next())?;
            }
            let (starts, expires) = (fields.next())
                .read_sequence(|validity| Ok((time(validity.next())?, time(validity.next())?)))?;
            let subject = (fields.next())
                .collect_sequence_of(|set| set.collect_set_of(attribute))?
                .concat();
            let (public_key, _) = fields.next().read_sequence(|key| {
                skip(key.next())?;
                key.next().read_bitvec_bytes()
            })?;
            let extensions = fields.read_optional(|extensions| {
                extensions.read_tagged(Tag::context(3), |all| all.collect_sequence_of(key_id))
            })?;
            Ok(Self {
                starts,
                expires,
                subject,
                public_key,
                key_id: extensions.into_iter().flatten().flatten().next(),
            })
        })
    }
}

fn skip(reader: BERReader<'_, '_>) -> ASN1Result<()> {
    reader.read_der().map(drop)
}

fn time(reader: BERReader<'_, '_>) -> ASN1Result<Time> {
    Ok(Time::from_seconds(match reader.lookahead_tag()? {
        TAG_UTCTIME => reader.read_utctime()?.datetime().unix_timestamp(),
        _ => reader.read_generalized_time()?.datetime().unix_timestamp(),
    }))
}

fn attribute(reader: BERReader<'_, '_>) -> ASN1Result<(Vec<u64>, TaggedDerValue)> {
    reader.read_sequence(|pair| {
        let kind = pair.next().read_oid()?;
        Ok((kind.components().clone(), pair.next().read_tagged_der()?))
    })
}

/// The value of an extension, if it is the subject's key identifier.
fn key_id(reader: BERReader<'_, '_>) -> ASN1Result<Option<Vec<u8>>> {
    reader.read_sequence(|extension| {
        // Not every extension's identifier fits in 64-bit parts.
        let kind = yasna::parse_der(&extension.next().read_der()?, |kind| kind.read_oid());
        extension.read_optional(|is_critical| is_critical.read_bool())?;
        let value = extension.next().read_bytes()?;
        let is_wanted = kind.is_ok_and(|kind| kind.components() == SUBJECT_KEY_IDENTIFIER);
        let id = || yasna::parse_der(&value, |id| id.read_bytes());
        is_wanted.then(id).transpose()
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;
    use crate::{Holder, Peer};

    fn expiring_in(year: i32) -> rcgen::Certificate {
        let mut params = CertificateParams::new(["queue.sluice.internal".into()]).unwrap();
        params.not_after = date_time_ymd(year, 1, 1);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    #[test]
    fn both_forms_of_time_are_read() {
        for (year, seconds) in [(2030, 1_893_456_000), (2100, 4_102_444_800)] {
            let lives = certificate_lives(expiring_in(year).pem().as_bytes());
            assert_eq!(lives[0].end, Time::from_seconds(seconds));
        }
    }

    #[test]
    fn fuzz_certificates() {
        let samples = [2030, 2100].map(|year| expiring_in(year).der().clone());
        sluice_fuzz::bytes(&samples, |der| {
            let der = CertificateDer::from(der);
            Holder::named_in(&der).is_some() & Peer::named_in(&der).is_some()
        });
    }
}
