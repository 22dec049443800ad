//! Things worth telling a user that are no reason to refuse.

use sluice_model::Resources;
use sluice_workloads::pod_shape;

use super::{
    Facts, Kind, Request,
    kind::{field, owner},
};

const MOST_WARNINGS: usize = 8;

pub(super) fn warnings(request: &Request, facts: &Facts) -> Vec<String> {
    // Warnings to a controller reach nobody.
    let is_heard = request.old.is_none() && owner(request.object).is_none();
    match &facts.largest_node {
        Some(largest) if is_heard => oversize(request, largest),
        _ => Vec::from_iter(late_edit(request)),
    }
}

/// A job keeps the queue and the limit that it was placed with.
fn late_edit(request: &Request) -> Option<String> {
    let (kind, old) = (request.kind, request.old?);
    let is_placed = match kind {
        Kind::Pod => field(old, "spec.nodeName").is_string(),
        Kind::Suspendable(kind) => field(old, kind.suspend_field()) == false,
        _ => false,
    };
    let terms = |object| kind.keys(object).map(|keys| (keys.queue, keys.duration));
    (is_placed && terms(old) != terms(request.object)).then(|| {
        "it has started, so it keeps its queue and its limit; `sluice extend` gives it longer"
            .into()
    })
}

/// A larger node may yet join.
fn oversize(request: &Request, largest: &Resources) -> Vec<String> {
    let levels = request.kind.levels(request.object);
    let asked = levels
        .iter()
        .filter_map(|it| Some(pod_shape(&it.meta, &it.pod_spec(request.object)?, None).request));
    let asked = Vec::from_iter(asked);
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
