//! Keeping the mark that ties an object to a submitted job for the controller alone.

use kube::ResourceExt;
use sluice_workloads::keys::TICKET;

use super::{Edits, Kind, Request};
use crate::Config;

pub(super) fn guard(request: &Request, config: &Config, edits: &mut Edits) {
    if matches!(request.kind, Kind::Pod | Kind::Job) && !request.is_from(&config.controller_user) {
        let ticket = request.old.and_then(|old| old.annotations().get(TICKET));
        edits.annotate(request.object, TICKET, ticket.map(String::as_str));
    }
}
