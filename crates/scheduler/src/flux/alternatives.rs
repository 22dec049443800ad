//! Spells out the ways in which a jobspec's `xor_slot`s can be chosen.

use std::borrow::Cow;

use super::{MAX_ALTERNATIVES, Resource};

/// Lists like `resources`, each with just one of any `xor_slot`s that are siblings, the preferred
/// list first. Absent if there would be more than [`MAX_ALTERNATIVES`].
pub(super) fn alternatives(resources: &[Resource]) -> Option<Vec<Cow<'_, [Resource]>>> {
    if !has_choice(resources) {
        return Some(vec![resources.into()]);
    }
    let mut lists = vec![Vec::new()];
    let mut choices = Vec::new();
    for resource in resources {
        let forms = forms(resource)?;
        if resource.kind == Resource::XOR_SLOT {
            choices.extend(forms);
        } else {
            lists = extended(&lists, &forms)?;
        }
    }
    if !choices.is_empty() {
        lists = extended(&lists, &choices)?;
    }
    Some(lists.into_iter().map(Cow::Owned).collect())
}

fn has_choice(resources: &[Resource]) -> bool {
    (resources.iter()).any(|it| it.kind == Resource::XOR_SLOT || has_choice(&it.with))
}

/// The resource, once with each alternative of what it contains.
fn forms(resource: &Resource) -> Option<Vec<Resource>> {
    let form = |with: Cow<'_, [Resource]>| Resource {
        kind: resource.kind.clone(),
        count: resource.count.clone(),
        exclusive: resource.exclusive,
        with: with.into_owned(),
    };
    Some(
        alternatives(&resource.with)?
            .into_iter()
            .map(form)
            .collect(),
    )
}

/// Each of `lists`, followed by each of `endings`.
fn extended(lists: &[Vec<Resource>], endings: &[Resource]) -> Option<Vec<Vec<Resource>>> {
    let pairs = (lists.iter()).flat_map(|list| endings.iter().map(move |last| (list, last)));
    let longer = pairs.map(|(list, last)| list.iter().chain([last]).cloned().collect());
    (lists.len() * endings.len() <= MAX_ALTERNATIVES).then(|| longer.collect())
}
