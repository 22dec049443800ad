//! Finds the manifests that `-f` names, and remembers where each came from.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde_json::Value;
use sluice_input::printable;

use crate::{
    documents::{self, Document},
    terminal::{self, Problems},
};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const STANDARD_INPUT: &str = "-";
const LONGEST_QUOTE: usize = 80;

/// A Pod or a Job. Its `metadata`, if any, is a mapping.
pub(super) struct Manifest {
    pub(super) value: Value,
    /// Its file and document, as errors begin.
    pub(super) origin: String,
}

impl Manifest {
    pub(super) fn metadata(&self, field: &str) -> Option<&str> {
        let text = self.value["metadata"][field].as_str();
        text.filter(|text| !text.is_empty())
    }

    pub(super) fn is_pod(&self) -> bool {
        self.value["kind"] == "Pod"
    }
}

pub(super) fn read(paths: &[PathBuf], recursive: bool) -> anyhow::Result<Vec<Manifest>> {
    let is_input = |path: &Path| path == Path::new(STANDARD_INPUT);
    ensure!(
        paths.iter().filter(|path| is_input(path)).count() <= 1,
        "standard input can be read only once: give `-f -` once"
    );
    let (mut manifests, mut problems) = (Vec::new(), Problems::default());
    for path in paths {
        if is_input(path) {
            if io::stdin().is_terminal() {
                terminal::remark("Reading manifests from the terminal. End with Ctrl-D.");
            }
            manifests.extend(parse("standard input", io::stdin(), &mut problems));
            continue;
        }
        for file in problems.check(expand(path, recursive)).unwrap_or_default() {
            let opened = File::open(&file).with_context(|| format!("cannot read {file:?}"));
            if let Some(opened) = problems.check(opened) {
                manifests.extend(parse(&file.to_string_lossy(), opened, &mut problems));
            }
        }
    }
    problems.finish()?;
    if manifests.is_empty() {
        let names = paths.iter().map(|path| match is_input(path) {
            true => "standard input".into(),
            false => format!("{path:?}"),
        });
        bail!(
            "found no Pod or Job in {}",
            Vec::from_iter(names).join(", ")
        );
    }
    Ok(manifests)
}

/// A file stands for itself, and a directory for its manifests, by name.
fn expand(path: &Path, recursive: bool) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    gather(path, recursive, &mut files).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(
        !files.is_empty(),
        "{path:?} has no .yaml, .yml or .json file{}",
        if recursive { "" } else { "; -R looks deeper" }
    );
    files.sort();
    Ok(files)
}

fn gather(directory: &Path, recursive: bool, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        // Editors' locks and macOS's `._` files have the extension too.
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if recursive && entry.file_type()?.is_dir() {
            gather(&path, recursive, files)?;
        } else if EXTENSIONS
            .iter()
            .any(|it| extension.eq_ignore_ascii_case(it))
            && !path.is_dir()
        {
            files.push(path);
        }
    }
    Ok(())
}

pub(super) fn parse(file: &str, source: impl Read, problems: &mut Problems) -> Vec<Manifest> {
    let documents = problems.check(documents::read(source).context(file.to_owned()));
    let documents = documents.unwrap_or_default();
    let has_several = documents.iter().any(|document| document.number > 1);
    let manifests = documents.into_iter().filter_map(|document| {
        let origin = origin(file, &document, has_several);
        problems.check(check(&document.value).context(origin.clone()))?;
        let value = document.value;
        Some(Manifest { value, origin })
    });
    manifests.collect()
}

/// `jobs.yaml:12: document 2 (Job train)`.
fn origin(file: &str, document: &Document, has_several: bool) -> String {
    let mut origin = match has_several {
        true => format!("{file}:{}: document {}", document.line, document.number),
        false => file.into(),
    };
    if let Some(index) = document.item {
        origin += &format!(": items[{index}]");
    }
    let (kind, name) = (&document.value["kind"], &document.value["metadata"]["name"]);
    if let (Some(kind), Some(name)) = (kind.as_str(), name.as_str()) {
        origin += &format!(" ({})", printable(&format!("{kind} {name}"), LONGEST_QUOTE));
    }
    origin
}

/// Only what this side relies on. The cluster judges the rest.
fn check(value: &Value) -> anyhow::Result<()> {
    ensure!(
        value.is_object(),
        "expected a manifest, with apiVersion, kind, metadata and spec"
    );
    match value["kind"].as_str() {
        Some("Pod" | "Job") => {}
        Some(kind) if ["pod", "job"].contains(&kind.trim().to_lowercase().as_str()) => {
            bail!("kind: write Pod or Job exactly, not {kind:?}")
        }
        Some(kind) => bail!(
            "kind: only a Pod or Job can be submitted; create a {:?} with `kubectl apply`",
            printable(kind, LONGEST_QUOTE)
        ),
        None => bail!("kind: must be Pod or Job"),
    }
    let metadata = &value["metadata"];
    ensure!(
        metadata.is_object() || metadata.is_null(),
        "metadata: must be a mapping, with a name"
    );
    for field in ["name", "namespace"] {
        ensure!(
            metadata[field].is_string() || metadata[field].is_null(),
            "metadata.{field}: must be a string; put it in quotes"
        );
    }
    Ok(())
}
