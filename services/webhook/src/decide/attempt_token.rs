//! Keeping the mark that ties an object to a submitted job for the controller alone.

use kube::ResourceExt;
use sluice_workloads::keys::ATTEMPT_TOKEN;

use super::{Edits, Request};
use crate::Config;

pub(super) fn guard(request: &Request, config: &Config, edits: &mut Edits) {
    if request.kind.is_queued() && !request.is_from(&config.controller_user) {
        let attempt_token = request
            .old
            .and_then(|old| old.annotations().get(ATTEMPT_TOKEN));
        edits.annotate(
            request.object,
            ATTEMPT_TOKEN,
            attempt_token.map(String::as_str),
        );
    }
}
