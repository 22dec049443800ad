//! The output of `sacct -P`: a header that names the columns, then a row for each job and step.

use std::collections::HashSet;

use super::{Column, Dropped, Record, Trace, similarity_keys, slurm};

const COMMAND: &str = "sacct -a -X -P -o JobID,Submit,Start,End,Elapsed,Timelimit,AllocCPUS";
/// Warnings, or the command itself, may have been captured above the header.
const MOST_LINES_BEFORE_HEADER: u32 = 20;
/// Users write these, so they may hold a `|`, which sacct does not escape.
const FREE_TEXT: [&str; 9] = [
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "constraints",
    "extra",
    "licenses",
    "submitline",
    "workdir",
];

type Parser = fn(&str) -> Result<Option<i64>, &'static str>;
/// The columns that can give one fact, best first.
type Sources = &'static [(&'static str, Parser)];

const SUBMIT: Sources = &[("Submit", slurm::time)];
const START: Sources = &[("Start", slurm::time)];
const END: Sources = &[("End", slurm::time)];
const ELAPSED: Sources = &[("ElapsedRaw", slurm::seconds), ("Elapsed", slurm::duration)];
const LIMIT: Sources = &[
    ("Timelimit", slurm::duration),
    ("TimelimitRaw", slurm::minutes),
];
const CPUS: Sources = &[
    ("AllocCPUS", slurm::count),
    ("NCPUS", slurm::count),
    ("AllocTRES", slurm::cpus),
    ("ReqCPUS", slurm::count),
    ("ReqTRES", slurm::cpus),
];

#[derive(Default)]
pub(super) struct Reader {
    header: Option<Header>,
    lines_before_header: u32,
    /// Reports for adjoining periods both list the jobs that span them.
    seen: HashSet<(String, Option<i64>)>,
    first_step: Option<String>,
    has_job: bool,
}

impl Reader {
    pub(super) fn read_line(&mut self, line: &str, trace: &mut Trace) -> Result<(), String> {
        if line.starts_with("sacct: ") || line.starts_with('#') {
            return Ok(());
        }
        // Joined reports have a header each.
        if let Some(header) = Header::parse(line, self.header.as_ref())? {
            self.header = Some(header);
            return Ok(());
        }
        let Some(header) = &self.header else {
            self.lines_before_header += 1;
            return match self.lines_before_header {
                ..=MOST_LINES_BEFORE_HEADER => Ok(()),
                _ => self.finish(),
            };
        };
        let fields = split(line, header.delimiter);
        let row = Row { header, fields };
        if row.fields.iter().all(String::is_empty) {
            return Ok(());
        }
        row.check_width()?;
        let id = row.text("JobID")?.or(row.text("JobIDRaw")?);
        if let Some(step) = id.filter(|id| id.contains('.')) {
            self.first_step.get_or_insert_with(|| step.into());
            return Ok(());
        }
        self.has_job = true;
        match row.record()? {
            Err(why) => trace.drop_job(why),
            Ok(record) if id.is_some_and(|id| !self.seen.insert((id.into(), record.submitted))) => {
                trace.drop_job(Dropped::Repeated);
            }
            Ok(record) => trace.add(record, row.owner(trace.column)?)?,
        }
        Ok(())
    }

    pub(super) fn finish(&self) -> Result<(), String> {
        // A spreadsheet writes the job 101 as 101.0, which is how sacct writes its first step.
        if let Some(step) = self.first_step.as_ref().filter(|_| !self.has_job) {
            return Err(format!(
                "every JobID has a point, as in {step:?}, and so is a step and not a job; use {COMMAND}"
            ));
        }
        let problem = || format!("found no header with columns separated by |; use {COMMAND}");
        self.header.as_ref().map(drop).ok_or_else(problem)
    }
}

struct Header {
    delimiter: u8,
    /// In lower case.
    names: Vec<String>,
}

impl Header {
    /// `sacct --delimiter` and spreadsheets use other delimiters than `|`.
    fn parse(line: &str, earlier: Option<&Self>) -> Result<Option<Self>, String> {
        let lower = line.to_ascii_lowercase();
        let is_command = lower.contains("sacct ");
        if is_command || !["submit", "jobid"].iter().any(|name| lower.contains(name)) {
            return Ok(None);
        }
        let header = b"|\t;,".iter().find_map(|&delimiter| {
            let names = split(&lower, delimiter);
            let header = Self { delimiter, names };
            // A job may be named "submit", so a later header must have more than that.
            let has_key =
                header.has(SUBMIT) || (earlier.is_none() && header.column("JobID").is_some());
            let is_header = has_key && (earlier.is_none() || header.has(CPUS));
            (is_header && header.names.len() > 1).then_some(header)
        });
        let Some(header) = header else {
            return Ok(None);
        };
        let has_runtime = header.has(ELAPSED) || (header.has(START) && header.has(END));
        let needs = [
            ("Submit", header.has(SUBMIT)),
            ("Elapsed", has_runtime),
            ("AllocCPUS", header.has(CPUS)),
        ];
        match needs.iter().find(|(_, present)| !present) {
            Some((name, _)) => Err(format!("the header has no {name} column; use {COMMAND}")),
            None => Ok(Some(header)),
        }
    }

    fn column(&self, name: &str) -> Option<usize> {
        self.names
            .iter()
            .position(|ours| ours.eq_ignore_ascii_case(name))
    }

    fn has(&self, sources: Sources) -> bool {
        sources.iter().any(|(name, _)| self.column(name).is_some())
    }
}

struct Row<'a> {
    header: &'a Header,
    fields: Vec<String>,
}

impl Row<'_> {
    fn record(&self) -> Result<Result<Record, Dropped>, String> {
        let (started, ended) = (self.number(START)?, self.number(END)?);
        let state = self.text("State")?.unwrap_or("").to_ascii_uppercase();
        if state == "PENDING" || (self.header.has(START) && started.is_none()) {
            return Ok(Err(Dropped::NeverStarted));
        }
        let is_active = ["RUNNING", "SUSPENDED"].contains(&state.as_str());
        if is_active || (self.header.has(END) && ended.is_none()) {
            return Ok(Err(Dropped::Unfinished));
        }
        // Elapsed is right even when the clocks change during a job.
        let span = started.zip(ended).map(|(started, ended)| ended - started);
        // A job can be replayed without these, so a row that garbles them is no error.
        let known = |name| self.text(name).ok()?.filter(|text| !text.is_empty());
        Ok(Ok(Record {
            submitted: self.number(SUBMIT)?,
            started,
            run: self.number(ELAPSED)?.or(span),
            limit: self.number(LIMIT)?,
            processors: self.number(CPUS)?,
            similarity_keys: similarity_keys(known("User"), known("JobName")),
        }))
    }

    fn owner(&self, column: Option<Column>) -> Result<&str, String> {
        let Some(name) = column.map(Column::sacct_name) else {
            return Ok("");
        };
        let missing = || format!("the header has no {name} column; use {COMMAND},{name}");
        self.text(name)?.ok_or_else(missing)
    }

    /// From the first of the sources to have a positive value.
    fn number(&self, sources: Sources) -> Result<Option<i64>, String> {
        for (name, parse) in sources {
            let text = self.text(name)?.unwrap_or("");
            let wrong = |expected| format!("{name} is {text:?}, not {expected}");
            if let Some(number @ 1..) = parse(text).map_err(wrong)? {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }

    /// Surplus fields come from free text, so columns before all such count from the left, and those after from the right.
    fn text(&self, name: &str) -> Result<Option<&str>, String> {
        let Some(column) = self.header.column(name) else {
            return Ok(None);
        };
        let (before, after) = self.header.names.split_at(column);
        let position = match self.fields.len().saturating_sub(self.header.names.len()) {
            0 => column,
            _ if !has_free_text(before) => column,
            surplus if !has_free_text(after) => column + surplus,
            _ => return Err(self.wrong_width()),
        };
        Ok(self.fields.get(position).map(String::as_str))
    }

    fn check_width(&self) -> Result<(), String> {
        let names = &self.header.names;
        let named = names.iter().rposition(|name| !name.is_empty()).unwrap_or(0) + 1;
        let mut surplus = self.fields.iter().skip(names.len());
        let is_explained = has_free_text(names) || surplus.all(String::is_empty);
        (self.fields.len() >= named && is_explained)
            .then_some(())
            .ok_or_else(|| self.wrong_width())
    }

    fn wrong_width(&self) -> String {
        let (found, expected) = (self.fields.len(), self.header.names.len());
        format!("{found} fields, but the header has {expected}; use {COMMAND}")
    }
}

fn has_free_text(names: &[String]) -> bool {
    names.iter().any(|name| FREE_TEXT.contains(&name.as_str()))
}

/// sacct quotes nothing, so quotes count only where a spreadsheet could have put them.
fn split(line: &str, delimiter: u8) -> Vec<String> {
    let clean = |field: &str| field.trim().to_owned();
    if !line.contains('"') || (delimiter == b'|' && !line.starts_with('"')) {
        return line.split(char::from(delimiter)).map(clean).collect();
    }
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader
        .delimiter(delimiter)
        .has_headers(false)
        .from_reader(line.as_bytes());
    let record = reader
        .into_records()
        .find_map(Result::ok)
        .unwrap_or_default();
    record.iter().map(clean).collect()
}
