//! Prints things of one type in the format that was asked for.

use std::io::{BufWriter, Write};

use serde::Serialize;

use super::{Format, Options};
use crate::{
    names::Kind,
    show::{Cell, Columns, Documents},
    terminal::{Palette, printable},
};

pub(super) trait Row: Serialize {
    const KIND: Kind;

    fn name(&self) -> &str;
    fn titles(options: &Options) -> Vec<&'static str>;
    fn cells(&self, options: &Options) -> Vec<Cell>;
}

pub(super) struct Output<'a, W: Write> {
    out: BufWriter<W>,
    options: &'a Options,
    form: Form,
}

enum Form {
    Table(Columns),
    Documents(Documents),
    Names,
}

impl<'a, W: Write> Output<'a, W> {
    pub(super) fn new<R: Row>(options: &'a Options, out: W, palette: Palette) -> Self {
        let form = match options.syntax() {
            Some(syntax) => Form::Documents(Documents::new(syntax)),
            None if options.output == Some(Format::Name) => Form::Names,
            None => {
                let mut columns = Columns::new(R::titles(options), palette);
                if options.watch {
                    for (title, width) in [("STATE", 10), ("KIND", 5), ("AGE", 5)] {
                        columns.widen(title, width);
                    }
                }
                Form::Table(columns.with_header(!options.no_headers))
            }
        };
        let out = BufWriter::new(out);
        Self { out, options, form }
    }

    pub(super) fn is_table(&self) -> bool {
        matches!(self.form, Form::Table(_))
    }

    /// One line or one document for each.
    pub(super) fn each<R: Row>(&mut self, rows: &[R]) -> anyhow::Result<()> {
        let out = &mut self.out;
        match &mut self.form {
            Form::Table(table) => table.write(out, rows.iter().map(|it| it.cells(self.options)))?,
            Form::Documents(documents) => {
                for row in rows {
                    documents.write(&mut *out, row)?;
                }
            }
            Form::Names => {
                for row in rows {
                    writeln!(out, "{}/{}", R::KIND.as_str(), printable(row.name()))?;
                }
            }
        }
        Ok(self.out.flush()?)
    }

    /// As `each`, but one document holds them all.
    pub(super) fn list(&mut self, rows: &[impl Row]) -> anyhow::Result<()> {
        match &mut self.form {
            Form::Documents(documents) => documents.write_list(&mut self.out, rows),
            _ => self.each(rows),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sluice_proto::v1::{Assignment, Job, JobState, Reason, SubmitStatus};

    use super::*;
    use crate::{show::record::Record, terminal::is_unprintable};

    fn records(jobs: &[Job]) -> Vec<Record<'_>> {
        jobs.iter().map(Record::from).collect()
    }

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
                figures: vec![sluice_proto::v1::Figure {
                    measure: "needed".into(),
                    resource: "cpu".into(),
                    amount: 4000,
                }],
                code: "Resources".into(),
                message: "needs 4 cpu".into(),
            }),
            pods: 2,
            ..Job::default()
        }
    }

    fn printed(
        output: Option<Format>,
        print: impl FnOnce(&mut Output<'_, &mut Vec<u8>>) -> anyhow::Result<()>,
    ) -> String {
        let options = Options {
            namespace: "team".into(),
            all_namespaces: false,
            output,
            watch: false,
            no_headers: false,
        };
        let mut bytes = Vec::new();
        let palette = Palette::default();
        print(&mut Output::new::<Record>(&options, &mut bytes, palette)).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn later_rows_line_up_with_earlier_ones() {
        let text = printed(None, |output| {
            output.each(&records(&[job("training")]))?;
            output.each(&records(&[job("a")]))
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
        let text = printed(Some(Format::Wide), |output| output.list(&records(&jobs)));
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
        let text = printed(Some(Format::Json), |output| output.list(&records(&jobs)));
        let item = &serde_json::from_str::<Value>(&text).unwrap()["items"][0];
        assert_eq!(item["state"], "dispatched");
        assert_eq!(item["submit_status"], "statusSubmit");
        assert_eq!(item["reason"], "Resources: needs 4 cpu");
        let figures = json!([{"measure": "needed", "resource": "cpu", "amount": 4000}]);
        assert_eq!(item["reason_figures"], figures);
        assert_eq!(item["submitted_at"], "1970-01-02T00:00:00Z");
        assert_eq!(item.get("finished_at"), Some(&json!(null)));
    }

    #[test]
    fn yaml_says_what_json_says() {
        let long = "a long name: with # marks ".repeat(9);
        let jobs = ["no", "123", "1e3", "null", "a\u{1b}\u{9b}\n", &long].map(job);
        let json = printed(Some(Format::Json), |output| output.list(&records(&jobs)));
        let yaml = printed(Some(Format::Yaml), |output| output.list(&records(&jobs)));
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
        for format in [
            None,
            Some(Format::Json),
            Some(Format::Yaml),
            Some(Format::Name),
        ] {
            let text = printed(format, |output| output.list(&records(&jobs)));
            assert!(!text.replace('\n', "").contains(is_unprintable), "{text:?}");
        }
    }
}
