//! Turns manifests and flags into submissions, and the server's field paths back into places in files.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, ensure};
use serde_json::Value;
use sluice_proto::v1::{Submission, submission::Work};
use sluice_workloads::keys;

use super::{Args, files::Manifest, gangs};
use crate::{names::DEFAULT_NAMESPACE, terminal::Problems};

pub(super) struct Planned {
    pub(super) submission: Submission,
    /// That of its manifest, or of the first pod of each role.
    origins: Vec<String>,
}

/// The manifests of one submission.
struct Unit {
    namespace: String,
    group: Option<String>,
    manifests: Vec<Manifest>,
}

pub(super) fn plan(manifests: Vec<Manifest>, args: &Args) -> anyhow::Result<Vec<Planned>> {
    let mut problems = Problems::default();
    let (mut units, mut gangs) = (Vec::<Unit>::new(), HashMap::new());
    for manifest in manifests {
        let placed = namespace(&manifest, args).and_then(|it| Ok((it, gangs::group(&manifest)?)));
        let Some((namespace, group)) = problems.check(placed.context(manifest.origin.clone()))
        else {
            continue;
        };
        let index = match &group {
            Some(group) => {
                *(gangs.entry((namespace.clone(), group.clone()))).or_insert(units.len())
            }
            None => units.len(),
        };
        match units.get_mut(index) {
            Some(gang) => gang.manifests.push(manifest),
            None => units.push(Unit {
                namespace,
                group,
                manifests: vec![manifest],
            }),
        }
    }
    problems.finish()?;
    ensure!(
        args.name.is_none() || units.len() == 1,
        "--name names one job, but the manifests make {}: submit them one at a time",
        units.len()
    );
    let mut problems = Problems::default();
    let planned = (units.into_iter()).filter_map(|unit| problems.check(unit.plan(args)));
    let planned = planned.collect();
    problems.finish().map(|()| planned)
}

fn namespace(manifest: &Manifest, args: &Args) -> anyhow::Result<String> {
    let (own, given) = (manifest.metadata("namespace"), args.namespace.as_deref());
    if let (Some(own), Some(given)) = (own, given) {
        ensure!(
            own == given,
            "metadata.namespace is {own:?}, but -n says {given:?}: leave out one of them"
        );
    }
    Ok(own.or(given).unwrap_or(DEFAULT_NAMESPACE).into())
}

impl Unit {
    fn plan(self, args: &Args) -> anyhow::Result<Planned> {
        let flags = [
            (keys::QUEUE, &args.queue),
            (keys::POOL, &args.pool),
            (keys::DURATION, &args.duration),
        ];
        let annotations = (flags.into_iter())
            .filter_map(|(key, value)| Some((key.to_owned(), value.clone()?)))
            .collect();
        let name = args.name.clone();
        let name = name.or_else(|| self.group.as_deref().map(gangs::job_name));
        let (work, origins) = match &self.group {
            Some(group) => {
                let (gang, origins) = gangs::fold(group, self.manifests)?;
                (Work::Gang(gang), origins)
            }
            None => {
                let mut manifest = self.manifests.into_iter().next().context("no manifest")?;
                override_template(&mut manifest.value, &annotations);
                let text = manifest.value.to_string();
                (Work::Manifest(text), vec![manifest.origin])
            }
        };
        let submission = Submission {
            namespace: self.namespace,
            name: name.unwrap_or_default(),
            work: Some(work),
            labels: args.labels.iter().cloned().collect(),
            annotations,
            array_size: args.array.unwrap_or(0),
        };
        Ok(Planned {
            submission,
            origins,
        })
    }
}

/// The server adds annotations to a Job, but a flag must replace what its template says too.
fn override_template(job: &mut Value, annotations: &BTreeMap<String, String>) {
    for place in ["labels", "annotations"] {
        let written = job.pointer_mut(&format!("/spec/template/metadata/{place}"));
        if let Some(written) = written.and_then(Value::as_object_mut) {
            written.retain(|key, _| !annotations.contains_key(key));
        }
    }
}

/// Splits `NAME[INDEX].REST`.
fn indexed<'a>(path: &'a str, name: &str) -> Option<(usize, &'a str)> {
    let (index, rest) = path
        .strip_prefix(name)?
        .strip_prefix('[')?
        .split_once(']')?;
    Some((index.parse().ok()?, rest.trim_start_matches('.')))
}

/// What follows the field `name` in `path`.
fn within<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    let rest = path.strip_prefix(name)?;
    (rest.is_empty() || rest.starts_with(['.', '['])).then(|| rest.trim_start_matches('.'))
}

/// Where the user wrote the field of `batch` that the server calls `path`.
pub(super) fn locate(batch: &[Planned], path: &str, args: &Args) -> String {
    let found = indexed(path, "submissions").and_then(|(index, rest)| {
        let origins = &batch.get(index)?.origins;
        let (origin, field) = match indexed(rest, "gang.roles") {
            Some((role, rest)) => match within(rest, "template") {
                Some(field) => (origins.get(role)?, field),
                None if rest == "name" => (origins.get(role)?, "metadata.name"),
                None => (origins.get(role)?, ""),
            },
            None => (origins.first()?, own_field(rest, args)),
        };
        Some(match field {
            "" => origin.clone(),
            field => format!("{origin}: {field}"),
        })
    });
    match path {
        "idempotency_key" => "--idempotency-key".into(),
        _ => found.unwrap_or_else(|| path.into()),
    }
}

fn own_field<'a>(path: &'a str, args: &Args) -> &'a str {
    let is_from = |key: &str, flag: &Option<String>| flag.is_some() && path.contains(key);
    match path {
        _ if is_from(keys::QUEUE, &args.queue) => "--queue",
        _ if is_from(keys::POOL, &args.pool) => "--pool",
        _ if is_from(keys::DURATION, &args.duration) => "--duration",
        _ if within(path, "labels").is_some() => "--label",
        "array_size" => "--array",
        "name" if args.name.is_some() => "--name",
        "name" => "metadata.name",
        "gang" | "gang.roles" => keys::GROUP,
        _ => within(path, "manifest").unwrap_or(path),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use clap::Parser;

    use super::{super::files, *};

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    fn args(flags: &str) -> Args {
        Line::parse_from(format!("submit -f - {flags}").split_whitespace()).args
    }

    pub(in crate::submit) fn planned(text: &str, flags: &str) -> anyhow::Result<Vec<Planned>> {
        let mut problems = Problems::default();
        let manifests = files::parse("a.yaml", text.as_bytes(), &mut problems);
        problems.finish()?;
        plan(manifests, &args(flags))
    }

    const MIXED: &str = "\
{kind: Pod, metadata: {name: lead, labels: {sluice.dev/group: g}}}
---
{kind: Job, metadata: {name: solo, namespace: team}}
---
{kind: Pod, metadata: {name: help, labels: {sluice.dev/group: g}}, spec: {}}";

    #[test]
    fn a_manifests_own_namespace_stands_unless_a_flag_contradicts_it() {
        let plan = planned(MIXED, "").unwrap();
        let namespaces = plan.iter().map(|it| it.submission.namespace.as_str());
        assert_eq!(Vec::from_iter(namespaces), ["default", "team"]);
        assert!(planned(MIXED, "-n team").is_ok());
        let error = planned(MIXED, "-n other").err().unwrap().to_string();
        let start = "a.yaml:3: document 2 (Job solo): metadata.namespace is \"team\"";
        assert!(error.starts_with(start), "{error}");
    }

    #[test]
    fn the_servers_paths_lead_back_to_files_and_flags() {
        let plan = planned(MIXED, "").unwrap();
        for (path, place) in [
            (
                "submissions[1].manifest.spec.containers[0].image",
                "a.yaml:3: document 2 (Job solo): spec.containers[0].image",
            ),
            (
                "submissions[0].gang.roles[1].template.spec",
                "a.yaml:5: document 3 (Pod help): spec",
            ),
            ("submissions[1].manifest", "a.yaml:3: document 2 (Job solo)"),
            (
                "submissions[1].array_size",
                "a.yaml:3: document 2 (Job solo): --array",
            ),
            ("submissions[9].name", "submissions[9].name"),
        ] {
            assert_eq!(locate(&plan, path, &args("")), place);
        }
    }

    #[test]
    fn a_flag_replaces_the_key_of_a_jobs_template() {
        let job = "{kind: Job, spec: {template: {metadata: {labels: {sluice.dev/queue: old}}}}}";
        let submission = planned(job, "--queue new").unwrap().remove(0).submission;
        assert_eq!(submission.annotations[keys::QUEUE], "new");
        assert!(matches!(submission.work, Some(Work::Manifest(text)) if !text.contains("old")));
    }

    #[test]
    fn what_cannot_be_submitted_is_refused_here() {
        for (text, flags, problem) in [
            (
                MIXED,
                "--name x",
                "--name names one job, but the manifests make 2",
            ),
            ("kind: Service", "", "a.yaml: kind: only a Pod or Job"),
            ("just words", "", "a.yaml: expected a manifest"),
            ("{kind: Pod, metadata: {name: 7}}", "", "put it in quotes"),
        ] {
            let error = planned(text, flags).err().unwrap().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
