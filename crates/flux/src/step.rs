//! The line protocol of `sluice match`: one JSON step in, one JSON result out.

use std::{fmt, time::Instant};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};
use sluice_scheduler::flux::{Allocation, Outcome};

use crate::{Error, Jobspec, Matcher, jobspec::Whole};

#[derive(Deserialize)]
#[serde(expecting = r#"a step such as {"op": "cancel", "id": 1}"#)]
struct Step {
    op: Operation,
    id: Option<Whole>,
    jobspec: Option<ObjectOrText>,
    node: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Allocate,
    Reserve,
    Satisfiable,
    Cancel,
    Down,
    Up,
}

struct ObjectOrText(Jobspec);

/// A step's result, which serializes as its line of output.
#[derive(Debug, Serialize)]
pub struct Answer {
    #[serde(flatten)]
    status: Status,
    /// Points out what the jobspec may not mean, such as a misspelt type.
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    /// From the step's text to its decision, booking included.
    pub micros: f64,
}

#[derive(Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Status {
    Allocated(#[serde(serialize_with = "place")] Allocation),
    Reserved(#[serde(serialize_with = "place")] Allocation),
    Busy,
    Unsatisfiable,
    Satisfiable,
    Ok,
}

impl Matcher {
    /// Runs one step, given as a line of JSON.
    pub fn step(&mut self, line: &str) -> Result<Answer, Error> {
        let started = Instant::now();
        self.answer(parse(line)?, started)
    }

    /// Answers as a `reserve` step would.
    pub fn reserve_step(&mut self, id: u64, jobspec: Jobspec) -> Result<Answer, Error> {
        let step = Step {
            op: Operation::Reserve,
            id: Some(Whole(id)),
            jobspec: Some(ObjectOrText(jobspec)),
            node: None,
        };
        self.answer(step, Instant::now())
    }

    fn answer(&mut self, step: Step, started: Instant) -> Result<Answer, Error> {
        let note = step.jobspec.as_ref().and_then(|it| self.note(&it.0));
        let status = self.run(step)?;
        let micros = started.elapsed().as_nanos() as f64 / 1000.0;
        Ok(Answer {
            status,
            note,
            micros,
        })
    }

    fn note(&self, jobspec: &Jobspec) -> Option<String> {
        if let Some(kind) = jobspec.find_kind(|kind| !self.kinds.contains(kind)) {
            let note = format!("the graph has no {kind:?}, only {:?}", self.kinds);
            return Some(sluice_input::printable(&note, 300));
        }
        let note = "its sibling slots are all wanted; for alternatives, use xor_slot";
        jobspec.has_sibling_slots().then(|| note.into())
    }

    fn run(&mut self, step: Step) -> Result<Status, Error> {
        let missing = |field| Error::at(field, "missing, and this op needs it");
        let id = || step.id.map(|id| id.0).ok_or_else(|| missing("id"));
        let node = || step.node.ok_or_else(|| missing("node"));
        let jobspec = || Ok::<_, Error>(step.jobspec.ok_or_else(|| missing("jobspec"))?.0);
        match step.op {
            Operation::Allocate => self.allocate(id()?, jobspec()?).map(Status::from),
            Operation::Reserve => self.reserve(id()?, jobspec()?).map(Status::from),
            Operation::Satisfiable => self.satisfiable(jobspec()?).map(|fits| match fits {
                true => Status::Satisfiable,
                false => Status::Unsatisfiable,
            }),
            Operation::Cancel => self.cancel(id()?).map(|()| Status::Ok),
            Operation::Down => self.down(&node()?).map(|()| Status::Ok),
            Operation::Up => self.up(&node()?).map(|()| Status::Ok),
        }
    }
}

/// Tracking the path is slow, so only a line that has failed is read again with it.
fn parse(line: &str) -> Result<Step, Error> {
    serde_json::from_str(line).map_err(|error| {
        let mut track = serde_path_to_error::Track::new();
        let mut json = serde_json::Deserializer::from_str(line);
        let _ = Step::deserialize(serde_path_to_error::Deserializer::new(
            &mut json, &mut track,
        ));
        // To the parser every step is line 1, which would mislead.
        let column = error.column();
        let (ours, theirs) = (
            format!(" at column {column}"),
            format!(" at line 1 column {column}"),
        );
        let problem = error.to_string();
        let problem = problem
            .strip_suffix(&theirs)
            .map_or(problem.clone(), |bare| format!("{bare}{ours}"));
        serde_path_to_error::Error::new(track.path(), problem).into()
    })
}

impl From<Outcome> for Status {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Allocated(allocation) => Self::Allocated(allocation),
            Outcome::Reserved(allocation) => Self::Reserved(allocation),
            Outcome::Busy => Self::Busy,
            Outcome::Unsatisfiable => Self::Unsatisfiable,
        }
    }
}

fn place<S: Serializer>(allocation: &Allocation, output: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Place<'a> {
        at: u64,
        nodes: Vec<&'a str>,
    }
    let nodes = allocation.nodes.iter().map(|name| name.as_str()).collect();
    let at = allocation.at;
    Place { at, nodes }.serialize(output)
}

impl<'de> Deserialize<'de> for ObjectOrText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(JobspecVisitor).map(Self)
    }
}

struct JobspecVisitor;

impl<'de> Visitor<'de> for JobspecVisitor {
    type Value = Jobspec;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a jobspec, as an object or a string of YAML")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Jobspec, E> {
        Jobspec::parse(text)
            .map_err(|error| E::custom(format_args!("{error}, in the string that ends")))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Jobspec, A::Error> {
        Jobspec::deserialize(MapAccessDeserializer::new(map))
    }
}
