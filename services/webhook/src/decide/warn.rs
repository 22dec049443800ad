//! Things worth telling a user that are no reason to refuse.

use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;
use sluice_model::Resources;
use sluice_workloads::pod_request;

use super::{
    Facts, Request,
    kind::{field, owner},
};

const MOST_WARNINGS: usize = 8;

pub(super) fn warnings(request: &Request, facts: &Facts) -> Vec<String> {
    // Warnings to a controller reach nobody.
    let is_heard = request.old.is_none() && owner(request.object).is_none();
    match &facts.largest_node {
        Some(largest) if is_heard => oversize(request, largest),
        _ => Vec::new(),
    }
}

/// A larger node may yet join.
fn oversize(request: &Request, largest: &Resources) -> Vec<String> {
    let spec = field(request.object, request.kind.pod_spec_path());
    let asked = PodSpec::deserialize(spec).map(|spec| pod_request(&spec));
    let warning = |(name, amount): (&sluice_model::ResourceName, u64)| {
        let most = largest.get(name.as_str());
        (amount > most).then(|| {
            format!(
                "each pod requests {} {}, but no node has more than {}: it will wait until one does",
                name.show(amount),
                name.as_str().escape_debug(),
                name.show(most)
            )
        })
    };
    let amounts = asked.iter().flat_map(Resources::iter);
    amounts.filter_map(warning).take(MOST_WARNINGS).collect()
}
