//! The terms of a batch that is a joint reservation.

use std::time::Duration;

use sluice_proto::v1;
use tonic::Status;

use super::Path;
use crate::{
    api::{errors::invalid, filter::span},
    store::JointTerms,
};

const MOST_PARTIES: usize = 64;

pub(super) fn read(
    terms: v1::JointTerms,
    parties: &[v1::Submission],
) -> Result<JointTerms, Status> {
    let count = i32::try_from(parties.len())
        .ok()
        .filter(|_| parties.len() <= MOST_PARTIES);
    let too_many = || {
        invalid(
            "submissions",
            format_args!("a joint reservation has at most {MOST_PARTIES} parties"),
        )
    };
    let count = count.ok_or_else(too_many)?;
    if let Some(index) = parties.iter().position(|party| party.array_size != 0) {
        let field = format!("{}.array_size", Path::InBatch(index));
        return Err(invalid(
            field,
            "a party cannot be an array; use a gang or a Job's parallelism",
        ));
    }
    if !(0..=count).contains(&terms.quorum) {
        return Err(invalid(
            "joint.quorum",
            format_args!("must be 1 to {count}, or 0 for all"),
        ));
    }
    let or = |field, given: Option<_>, seconds| {
        given.map_or(Ok(Duration::from_secs(seconds)), |it| span(field, it))
    };
    Ok(JointTerms {
        quorum: if terms.quorum == 0 {
            count
        } else {
            terms.quorum
        },
        hold_timeout: or("joint.hold_timeout", terms.hold_timeout, 30)?,
        retry_interval: or("joint.retry_interval", terms.retry_interval, 30)?,
        lifetime: or("joint.lifetime", terms.lifetime, 300)?,
    })
}
