//! Prints jobs in the format that was asked for.

use std::io::{BufWriter, Write};

use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::v1::Job;

use super::{Format, Options, record::Record, table::Table};
use crate::client::is_unprintable;

pub(super) struct Output<W: Write> {
    out: BufWriter<W>,
    style: Style,
}

enum Style {
    Table(Table),
    Json,
    Yaml { begun: bool },
}

#[derive(Serialize)]
struct List<'a> {
    items: Vec<Record<'a>>,
}

impl<W: Write> Output<W> {
    pub(super) fn new(options: &Options, out: W) -> Self {
        let style = match options.output {
            Some(Format::Json) => Style::Json,
            Some(Format::Yaml) => Style::Yaml { begun: false },
            Some(Format::Wide) | None => Style::Table(Table::new(options)),
        };
        Self {
            out: BufWriter::new(out),
            style,
        }
    }

    pub(super) fn is_table(&self) -> bool {
        matches!(self.style, Style::Table(_))
    }

    /// One row or one document for each job.
    pub(super) fn each<'a>(
        &mut self,
        jobs: impl IntoIterator<Item = &'a Job>,
    ) -> anyhow::Result<()> {
        let records: Vec<_> = jobs.into_iter().map(Record::from).collect();
        match &mut self.style {
            Style::Table(table) => table.write(&mut self.out, &records, Timestamp::now())?,
            _ => records
                .iter()
                .try_for_each(|record| self.document(record))?,
        }
        Ok(self.out.flush()?)
    }

    /// One table or one document for all the jobs.
    pub(super) fn list(&mut self, jobs: &[Job]) -> anyhow::Result<()> {
        if self.is_table() {
            return self.each(jobs);
        }
        let items = jobs.iter().map(Record::from).collect();
        self.document(&List { items })
    }

    pub(super) fn document(&mut self, value: &impl Serialize) -> anyhow::Result<()> {
        let text = match &mut self.style {
            Style::Yaml { begun } => {
                let separator = if std::mem::replace(begun, true) {
                    "---\n"
                } else {
                    ""
                };
                separator.to_owned() + &serde_saphyr::to_string(value)?
            }
            _ => serde_json::to_string_pretty(value)? + "\n",
        };
        self.out.write_all(escaped(&text).as_bytes())?;
        Ok(self.out.flush()?)
    }
}

/// JSON and YAML writers let some characters through that a terminal would act on.
fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) && c != '\n' {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sluice_proto::v1::{Assignment, JobState, Reason, SubmitStatus};

    use super::*;

    fn job(name: &str) -> Job {
        Job {
            id: 7,
            namespace: "team".into(),
            name: name.into(),
            kind: "Job".into(),
            queue: "default".into(),
            state: JobState::Dispatched.into(),
            submit_status: SubmitStatus::Submit.into(),
            reason: Some(Reason {
                code: "Resources".into(),
                message: "needs 4 cpu".into(),
            }),
            pods: 2,
            ..Job::default()
        }
    }

    fn printed(
        output: Option<Format>,
        print: impl FnOnce(&mut Output<&mut Vec<u8>>) -> anyhow::Result<()>,
    ) -> String {
        let options = Options {
            namespace: "team".into(),
            all_namespaces: false,
            output,
            watch: false,
            no_headers: false,
        };
        let mut bytes = Vec::new();
        print(&mut Output::new(&options, &mut bytes)).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn later_rows_line_up_with_earlier_ones() {
        let text = printed(None, |output| {
            output.each(&[job("training")])?;
            output.each(&[job("a")])
        });
        let expected = [
            "NAME       ID   KIND   STATE        PODS   AGE   EST-START   REASON",
            "training   7    Job    dispatched   2      -     -           Resources: needs 4 cpu",
            "a          7    Job    dispatched   2      -     -           Resources: needs 4 cpu",
        ];
        assert_eq!(Vec::from_iter(text.lines()), expected);
    }

    #[test]
    fn a_wide_table_names_a_few_nodes() {
        let place = |node: &str| Assignment {
            node: node.into(),
            ..Assignment::default()
        };
        let assignments = ["n2", "n1", "n1", "n3", "n4", "n5"].map(place).into();
        let jobs = [Job {
            assignments,
            ..job("a")
        }];
        let text = printed(Some(Format::Wide), |output| output.list(&jobs));
        assert!(text.contains(" n1,n2,n3,+2 "), "{text}");
    }

    #[test]
    fn json_has_the_words_of_the_views() {
        let submit_time = Some(prost_types::Timestamp {
            seconds: 86_400,
            nanos: 0,
        });
        let jobs = [Job {
            submit_time,
            ..job("a")
        }];
        let text = printed(Some(Format::Json), |output| output.list(&jobs));
        let item = &serde_json::from_str::<Value>(&text).unwrap()["items"][0];
        assert_eq!(item["state"], "dispatched");
        assert_eq!(item["submit_status"], "statusSubmit");
        assert_eq!(item["reason"], "Resources: needs 4 cpu");
        assert_eq!(item["submitted_at"], "1970-01-02T00:00:00Z");
        assert_eq!(item.get("finished_at"), Some(&json!(null)));
    }

    #[test]
    fn yaml_says_what_json_says() {
        let long = "a long name: with # marks ".repeat(9);
        let jobs = ["no", "123", "1e3", "null", "a\u{1b}\u{9b}\n", &long].map(job);
        let json = printed(Some(Format::Json), |output| output.list(&jobs));
        let yaml = printed(Some(Format::Yaml), |output| output.list(&jobs));
        let json: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(
            serde_saphyr::from_str::<Value>(&yaml).unwrap(),
            json,
            "{yaml}"
        );
    }

    #[test]
    fn no_format_lets_a_name_drive_the_terminal() {
        let jobs = [job("a\u{1b}[2J\u{9b}\u{202e}\r\u{7f}")];
        for format in [None, Some(Format::Json), Some(Format::Yaml)] {
            let text = printed(format, |output| output.list(&jobs));
            assert!(!text.replace('\n', "").contains(is_unprintable), "{text:?}");
        }
    }
}
