//! Folds the pods that share `sluice.dev/group` into one gang.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, bail, ensure};
use serde_json::Value;
use sluice_proto::v1::{Gang, GangRole};
use sluice_workloads::keys::{GROUP, GROUP_SIZE};

use super::files::Manifest;
use crate::show::words::count;

/// Annotations win over labels.
const PLACES: [&str; 2] = ["annotations", "labels"];
const UNNAMED_ROLE: &str = "pod";

fn key<'a>(pod: &'a Manifest, key: &str) -> Option<&'a Value> {
    let metadata = &pod.value["metadata"];
    PLACES.iter().find_map(|place| metadata[place].get(key))
}

pub(super) fn group(manifest: &Manifest) -> anyhow::Result<Option<String>> {
    if !manifest.is_pod() {
        return Ok(None);
    }
    let Some(group) = key(manifest, GROUP) else {
        ensure!(
            key(manifest, GROUP_SIZE).is_none(),
            "{GROUP_SIZE} needs {GROUP} beside it"
        );
        return Ok(None);
    };
    let name = group.as_str().map(str::trim).filter(|it| !it.is_empty());
    let name = name.with_context(|| format!("{GROUP} must be a name, in quotes if it is a number"));
    Ok(Some(name?.into()))
}

/// A group's name may hold more than a job's may.
pub(super) fn job_name(group: &str) -> String {
    group.to_ascii_lowercase().replace('_', "-")
}

/// One role for each set of identical pods, with the origin of each role's first pod.
pub(super) fn fold(group: &str, pods: Vec<Manifest>) -> anyhow::Result<(Gang, Vec<String>)> {
    for pod in &pods {
        check_size(group, pod, pods.len()).with_context(|| pod.origin.clone())?;
    }
    let (mut roles, mut origins) = (Vec::<GangRole>::new(), Vec::new());
    let (mut seen, mut templates) = (HashSet::new(), HashMap::new());
    for pod in pods {
        if let Some(name) = pod.metadata("name") {
            let is_first = seen.insert(name.to_owned());
            ensure!(
                is_first,
                "{}: the group {group:?} has two pods of this name",
                pod.origin
            );
        }
        let name = pod.metadata("name").or(pod.metadata("generateName"));
        let name = name.unwrap_or_default().to_owned();
        let template = template(pod.value);
        let index = *templates.entry(template.clone()).or_insert(roles.len());
        if let Some(role) = roles.get_mut(index) {
            role.count += 1;
            continue;
        }
        origins.push(pod.origin);
        roles.push(GangRole {
            name,
            count: 1,
            template,
        });
    }
    name_roles(&job_name(group), &mut roles);
    Ok((Gang { roles }, origins))
}

fn check_size(group: &str, pod: &Manifest, found: usize) -> anyhow::Result<()> {
    let Some(size) = key(pod, GROUP_SIZE) else {
        return Ok(());
    };
    let text = size.as_str().map_or_else(|| size.to_string(), Into::into);
    match text.trim().parse::<usize>() {
        Ok(size) if size == found => Ok(()),
        Ok(size) => bail!(
            "{GROUP_SIZE} is {size}, but the manifests hold {} of the group {group:?}: submit the \
             whole gang at once, or correct its size",
            count(found, "pod")
        ),
        Err(_) => bail!("{GROUP_SIZE} must be a count of pods, such as \"{found}\""),
    }
}

/// The pod without what tells it from its fellows, or ties it to them.
fn template(mut pod: Value) -> String {
    if let Some(metadata) = pod.get_mut("metadata").and_then(Value::as_object_mut) {
        for field in ["name", "generateName", "namespace"] {
            metadata.remove(field);
        }
        for place in PLACES {
            if let Some(Value::Object(entries)) = metadata.get_mut(place) {
                entries.retain(|key, _| key != GROUP && key != GROUP_SIZE);
                if entries.is_empty() {
                    metadata.remove(place);
                }
            }
        }
    }
    pod.to_string()
}

/// The server names pods JOB-ROLE-INDEX, so `train-worker-0` of `train` gets the role `worker`.
fn name_roles(job: &str, roles: &mut [GangRole]) {
    let prefix = format!("{job}-");
    let long = |role: &GangRole| {
        let name = role.name.strip_prefix(&prefix).unwrap_or(&role.name);
        name.replace('.', "-").trim_matches('-').to_owned()
    };
    let short = |long: &str| {
        let stem = long.trim_end_matches(|c: char| c.is_ascii_digit());
        match stem.strip_suffix('-') {
            Some(stem) => stem.to_owned(),
            None if stem.is_empty() => UNNAMED_ROLE.into(),
            None => long.into(),
        }
    };
    let mut uses = HashMap::<_, usize>::new();
    for role in roles.iter() {
        *uses.entry(short(&long(role))).or_default() += 1;
    }
    let mut taken = HashSet::new();
    for role in roles {
        let long = long(role);
        let short = short(&long);
        let is_clear = uses.get(&short) == Some(&1) || long.is_empty();
        let wanted = if is_clear { short } else { long };
        role.name.clone_from(&wanted);
        for suffix in 2.. {
            if taken.insert(role.name.clone()) {
                break;
            }
            role.name = format!("{wanted}-{suffix}");
        }
    }
}

#[cfg(test)]
mod tests {
    use sluice_proto::v1::submission::Work;

    use super::{super::plan::tests::planned, *};

    fn gang(size: usize, pods: &[(&str, &str)]) -> anyhow::Result<(String, Gang)> {
        let keys = format!("labels: {{{GROUP}: Run_7}}, annotations: {{{GROUP_SIZE}: '{size}'}}");
        let pod = |(name, image): &(&str, &str)| {
            format!("---\n{{kind: Pod, metadata: {{name: {name}, {keys}}}, spec: {image}}}\n")
        };
        let mut plan = planned(&String::from_iter(pods.iter().map(pod)), "")?;
        assert_eq!(plan.len(), 1);
        let submission = plan.remove(0).submission;
        match submission.work {
            Some(Work::Gang(gang)) => Ok((submission.name, gang)),
            _ => panic!("not a gang"),
        }
    }

    fn roles(pods: &[(&str, &str)]) -> Vec<String> {
        let roles = gang(pods.len(), pods).unwrap().1.roles.into_iter();
        Vec::from_iter(roles.map(|role| format!("{} {}", role.count, role.name)))
    }

    #[test]
    fn identical_pods_share_a_role_that_is_named_after_them() {
        let pods = [("run-7-w-0", "a"), ("chief", "b"), ("run-7-w-1", "a")];
        assert_eq!(roles(&pods), ["2 w", "1 chief"]);
        assert_eq!(roles(&[("run-7-0", "a"), ("run-7-1", "a")]), ["2 pod"]);
        assert_eq!(roles(&[("w-0", "a"), ("w-1", "b")]), ["1 w-0", "1 w-1"]);
        assert_eq!(roles(&[("a.b", "a"), ("a-b", "b")]), ["1 a-b", "1 a-b-2"]);
    }

    #[test]
    fn the_gang_takes_the_groups_name_and_loses_its_keys() {
        let (name, gang) = gang(1, &[("a", "x")]).unwrap();
        assert_eq!(name, "run-7");
        let expected = r#"{"kind":"Pod","metadata":{},"spec":"x"}"#;
        assert_eq!(gang.roles[0].template, expected);
    }

    #[test]
    fn a_gang_must_be_whole_with_each_pod_once() {
        let error = |size, pods| gang(size, pods).err().unwrap().to_string();
        let short = error(3, &[("a", "x"), ("b", "x")]);
        assert!(
            short.contains("is 3, but the manifests hold 2 pods"),
            "{short}"
        );
        assert!(error(2, &[("a", "x"), ("a", "x")]).contains("two pods of this name"));
    }
}
