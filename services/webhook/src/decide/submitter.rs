//! Recording who created a workload, in a mark that its users can neither set nor change.

use kube::ResourceExt;
use sluice_workloads::keys::SUBMITTER;

use super::{Edits, Kind, Request, kind::owner, pod::CONTROLLER_MANAGER};
use crate::Config;

/// Kubernetes' controllers, when each has an account of its own.
const SYSTEM_ACCOUNT: &str = "system:serviceaccount:kube-system:";

pub(super) fn stamp(request: &Request, config: &Config, edits: &mut Edits) {
    let user = request.user.username.as_deref().unwrap_or_default();
    let account = user.strip_prefix(SYSTEM_ACCOUNT);
    let is_kubernetes =
        user == CONTROLLER_MANAGER || account.is_some_and(|name| name.ends_with("-controller"));
    let for_an_owner = is_kubernetes && owner(request.object).is_some();
    let submitter = match request.old {
        _ if user == config.controller_user => return,
        // A Deployment's controller copies the mark to its ReplicaSets, and would do so for ever.
        _ if for_an_owner && request.kind == Kind::Replicated => return,
        Some(old) => old.annotations().get(SUBMITTER).map(String::as_str),
        // It inherits its owner's, whatever the template says.
        None if for_an_owner => None,
        None => Some(user),
    };
    edits.annotate(request.object, SUBMITTER, submitter);
}
