//! Problems with keys and with size. An update answers only for what it changes, so that an object from before
//! its namespace was managed can still be edited and deleted.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;

use sluice_workloads::{
    keys::{GROUP, GROUP_SIZE, Keys, MIN_AVAILABLE},
    limits::{self, Excess},
};

use super::{
    Kind, Request,
    kind::{Level, field, owner},
};
use crate::config::Config;

/// Keys that are unknown, or have bad values.
pub(super) fn keys(request: &Request) -> Vec<String> {
    let before = request.old.map(|old| request.kind.levels(old));
    let mut before = before.into_iter().flatten();
    let mut problems = Vec::new();
    for Level {
        prefix, mut meta, ..
    } in request.kind.levels(request.object)
    {
        if let Some(old) = before.next() {
            keep_changes(&mut meta, &old.meta);
        }
        let bad = Keys::read(&meta).err().into_iter().flatten();
        problems.extend(bad.map(|bad| format!("{prefix}metadata.{}: {bad}", bad.place)));
    }
    problems
}

/// More labels, rules or tolerations than a pod may have.
pub(super) fn excesses(request: &Request) -> Vec<String> {
    let mut found = excesses_of(request.kind, request.object);
    if let Some(old) = request.old.filter(|_| !found.is_empty()) {
        let before = excesses_of(request.kind, old);
        found.retain(|(path, now)| {
            !(before.iter()).any(|(place, was)| place == path && now.is_no_worse_than(was))
        });
    }
    let tell = |(path, excess): &(String, Excess)| format!("{path}{}: {excess}", excess.field());
    found.iter().map(tell).collect()
}

/// Each with what comes before its field in a path. An owner's own labels are stored too.
fn excesses_of(kind: Kind, object: &DynamicObject) -> Vec<(String, Excess)> {
    let mut found = Vec::new();
    for level in kind.levels(object).into_iter().rev() {
        let spec = level.pod_spec(object).unwrap_or_default();
        found.extend(
            limits::excesses(&level.meta, &spec).map(|excess| (level.prefix.clone(), excess)),
        );
    }
    found
}

fn keep_changes(new: &mut ObjectMeta, old: &ObjectMeta) {
    let labels = (&mut new.labels, &old.labels);
    for (new, old) in [labels, (&mut new.annotations, &old.annotations)] {
        if let (Some(new), Some(old)) = (new, old) {
            new.retain(|key, value| old.get(key) != Some(value));
        }
    }
}

/// Keys that are good alone, but would leave the work waiting for ever.
pub(super) fn contradictions(request: &Request, config: &Config) -> Vec<String> {
    let Some(keys) = request.kind.keys(request.object) else {
        return Vec::new();
    };
    let old = request.old.and_then(|old| request.kind.keys(old));
    let is_unchanged = |old: Keys| (&old.group, old.group_size) == (&keys.group, keys.group_size);
    let mut problems = Vec::new();
    if !old.is_some_and(is_unchanged) {
        problems.extend(half_a_group(request, &keys, config));
        problems.extend(group_above_its_jobs(request));
    }
    // Later on, parallelism may be lowered at will: it caps the minimum.
    if request.old.is_none() {
        problems.extend(minimum_out_of_reach(request, &keys));
    }
    problems
}

fn half_a_group(request: &Request, keys: &Keys, config: &Config) -> Option<String> {
    let owner = owner(request.object);
    // Then the other half may be on the owner, which had its own review.
    let has_reviewed_owner =
        owner.is_some_and(|owner| Kind::of(&owner.api_version, &owner.kind, config).is_some());
    match (&keys.group, keys.group_size) {
        (None, Some(size)) if !has_reviewed_owner => Some(format!(
            "{}: {GROUP_SIZE} is \"{size}\", but {GROUP} is missing; \
             name the gang, as in {GROUP}: \"training-7\"",
            place_of(request, GROUP_SIZE)
        )),
        (Some(group), None) if owner.is_none() => Some(format!(
            "{}: {GROUP} is {group:?}, but {GROUP_SIZE} is missing; \
             say how many pods start together, as in {GROUP_SIZE}: \"4\"",
            place_of(request, GROUP)
        )),
        _ => None,
    }
}

/// A Job's own review decides whether it is suspended, and cannot see its CronJob.
fn group_above_its_jobs(request: &Request) -> Option<String> {
    let place = place_of(request, GROUP);
    let is_misplaced = request.kind == Kind::CronJob && place.starts_with("metadata.");
    (is_misplaced && request.kind.group(request.object).is_some()).then(|| {
        format!("{place}: {GROUP} must be on each Job; move it to spec.jobTemplate.metadata")
    })
}

fn minimum_out_of_reach(request: &Request, keys: &Keys) -> Option<String> {
    let (minimum, paths) = (
        keys.min_available?,
        request.kind.count_fields(request.object)?,
    );
    let counts = paths
        .iter()
        .map(|path| field(request.object, path).as_i64().unwrap_or(1));
    let (parallelism, path) = (counts.fold(0, i64::saturating_add), paths.join(" + "));
    (i64::from(minimum) > parallelism).then(|| {
        format!(
            "{}: {MIN_AVAILABLE} is \"{minimum}\", but {path} is only {parallelism}; \
             raise that, or ask for fewer, such as \"{}\"",
            place_of(request, MIN_AVAILABLE),
            parallelism.max(1)
        )
    })
}

/// Work cannot move between gangs once it is queued as part of one.
pub(super) fn regrouping(request: &Request) -> Option<String> {
    let (kind, old) = (request.kind, request.old?);
    (kind.is_queued() && kind.group(old) != kind.group(request.object)).then(|| {
        format!(
            "{}: {GROUP} cannot be added, changed or removed once the {} exists; \
             delete it and create it again",
            place_of(request, GROUP),
            kind.as_str()
        )
    })
}

/// The path of the map whose value of `key` counts, or counted until this request removed it.
fn place_of(request: &Request, key: &str) -> String {
    let objects = request.old.into_iter().chain([request.object]);
    let levels = objects.flat_map(|object| request.kind.levels(object));
    let mut places = levels.filter_map(|Level { prefix, meta, .. }| {
        let (place, ..) = Keys::written(&meta).filter(|(_, k, _)| *k == key).last()?;
        Some(format!("{prefix}metadata.{place}"))
    });
    places.next_back().unwrap_or_else(|| "metadata".to_owned())
}
