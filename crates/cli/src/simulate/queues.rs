//! The queues of `sluice simulate`: their flags and their file.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sluice_input::printable;
use sluice_model::QueueSpec;
use sluice_simulator::{Column, Sharing};
use sluice_workloads::queue;

use crate::documents;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// Share the machine between the Queue manifests in this file
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// The column of the trace that names each job's queue [default: group for SWF, account for sacct]
    #[arg(long, value_name = "COLUMN", requires = "queues", value_parser = columns())]
    pub(super) queue_by: Option<Column>,
    /// How long it takes for past usage to count half as much
    #[arg(long, value_name = "DURATION", requires = "queues", default_value = "24h", value_parser = super::limit)]
    half_life: Duration,
}

fn columns() -> impl TypedValueParser<Value = Column> {
    let words = PossibleValuesParser::new(Column::ALL.iter().map(|column| column.as_str()));
    words.try_map(|word| {
        let found = Column::ALL.iter().find(|column| column.as_str() == word);
        found.copied().ok_or("no such column")
    })
}

impl Args {
    pub(super) fn load(&self) -> anyhow::Result<Option<Sharing>> {
        let load =
            |path: &Path| anyhow::Ok(Sharing::new(read(File::open(path)?)?, self.half_life)?);
        (self.queues.as_deref())
            .map(|path| load(path).with_context(|| format!("cannot use the queues in {path:?}")))
            .transpose()
    }
}

/// Objects of other kinds, such as the namespaces kept beside queues, are passed over.
fn read(source: impl Read) -> anyhow::Result<Vec<QueueSpec>> {
    let documents = documents::read(source)?;
    let objects = documents.iter().map(|document| &document.value);
    let specs = objects
        .filter(|object| object["kind"] == queue::KIND)
        .map(|manifest| {
            let name = printable(manifest["metadata"]["name"].as_str().unwrap_or(""), 80);
            let version = queue::API_VERSION;
            ensure!(
                manifest["apiVersion"] == version,
                "queue {name:?}: apiVersion must be {version}"
            );
            queue::read(manifest).with_context(|| format!("queue {name:?}"))
        });
    let specs = specs.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(
        !specs.is_empty(),
        "it has no object of kind {}",
        queue::KIND
    );
    Ok(specs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(name: &str, spec: &str) -> String {
        format!(
            "{{apiVersion: sluice.dev/v1alpha1, kind: Queue, metadata: {{name: {name}}}, spec: {spec}}}"
        )
    }

    #[test]
    fn documents_and_lists_are_read_however_they_were_saved() {
        let (a, b) = (manifest("a", "{weight: 2}"), manifest("b", "{parent: a}"));
        let text = format!(
            "\u{feff}---\r\n{a}\r\n---\r\n---\r\nkind: Namespace\r\n---\r\nkind: List\r\nitems:\r\n- {b}\r\n"
        );
        let specs = read(text.as_bytes()).unwrap();
        let seen = specs.iter().map(|spec| (spec.name.as_str(), spec.weight));
        assert_eq!(Vec::from_iter(seen), [("a", 2), ("b", 1)]);
    }

    #[test]
    fn a_bad_file_is_told_what_is_wrong() {
        for (text, problem) in [
            (manifest("a", "{weight: 0}"), "queue \"a\": spec.weight"),
            (
                manifest("a", "{}").replace("sluice.dev", "volcano.sh"),
                "apiVersion must be",
            ),
            ("kind: Pod".into(), "no object of kind Queue"),
            ("a: [".into(), "line 1"),
        ] {
            let error = format!("{:#}", read(text.as_bytes()).unwrap_err());
            assert!(error.contains(problem), "{error}");
        }
    }
}
