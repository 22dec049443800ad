//! Queueing tenants' DaemonSets, whose pods could otherwise take a share of every node for nothing.
//!
//! The webhook's rules send no administrator's DaemonSet here.

use serde_json::json;
use sluice_workloads::keys::SCHEDULER_NAME;

use super::{Edits, Request, kind::field};

/// Its pods then name Sluice, which is how they are told from an administrator's daemons.
pub(super) fn claim(request: &Request, edits: &mut Edits) {
    let template = |object| field(object, "spec.template");
    if request.old.map(template) != Some(template(request.object)) {
        let path = ["spec", "template", "spec", "schedulerName"];
        edits.set(request.object, &path, json!(SCHEDULER_NAME));
    }
}
