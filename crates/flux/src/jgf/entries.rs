//! One vertex or edge of a JGF file. Fields arrive untyped, so that errors can name them at no cost.

use std::fmt;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use sluice_input::printable;

/// As long as a DNS name may be.
const LONGEST_NAME: usize = 253;
const MOST_PROPERTIES: usize = 1024;

/// The id by which edges refer to a vertex. `7` and `"7"` are the same.
#[derive(PartialEq, Eq)]
pub(super) enum Key {
    Number(u64),
    Name(String),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "\"{number}\""),
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) id: i64,
    pub(super) size: u64,
    pub(super) rank: Option<u64>,
    pub(super) properties: Vec<String>,
    pub(super) down: bool,
    /// Whether its `paths` put it in the containment tree. Absent if it has none.
    pub(super) is_contained: Option<bool>,
}

pub(super) struct Edge {
    pub(super) source: Key,
    pub(super) target: Key,
    /// False for an edge of another subsystem, such as `power`.
    pub(super) is_containment: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a vertex, with an id and metadata")]
pub(super) struct RawVertex {
    id: Value,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "metadata, with a type, name, id and size")]
struct Metadata {
    r#type: Value,
    name: Value,
    basename: Value,
    id: Value,
    size: Value,
    rank: Value,
    status: Value,
    properties: Value,
    paths: Option<Paths>,
}

/// A vertex's place in each subsystem that has it.
#[derive(Deserialize)]
#[serde(expecting = r#"metadata.paths such as {"containment": "/cluster0/node0"}"#)]
struct Paths {
    containment: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an edge, with a source and a target")]
pub(super) struct RawEdge {
    source: Value,
    target: Value,
    #[serde(default)]
    metadata: Value,
}

impl RawVertex {
    /// Fluxion leaves out what has its default value.
    pub(super) fn check(self) -> Result<Entry, String> {
        let raw = self.metadata;
        let kind = name("metadata.type", raw.r#type)?;
        let id = integer("metadata.id", &raw.id)?.unwrap_or(-1);
        let name = match (raw.name, raw.basename) {
            (Value::Null, Value::Null) => numbered(&kind, id),
            (Value::Null, base) => numbered(&name("metadata.basename", base)?, id),
            (given, _) => name("metadata.name", given)?,
        };
        let size = integer("metadata.size", &raw.size)?.unwrap_or(1);
        let rank = integer("metadata.rank", &raw.rank)?;
        Ok(Entry {
            key: key("id", self.id)?,
            kind,
            name,
            id,
            size: u64::try_from(size).map_err(|_| wrong("metadata.size", "positive", &raw.size))?,
            rank: rank.and_then(|rank| u64::try_from(rank).ok()),
            properties: properties(raw.properties)?,
            down: integer("metadata.status", &raw.status)? == Some(1),
            is_contained: raw.paths.map(|paths| paths.containment.is_some()),
        })
    }
}

impl RawEdge {
    /// Absent for an edge that points back at a parent.
    pub(super) fn check(self) -> Result<Option<Edge>, String> {
        let about = &self.metadata;
        let (is_containment, way) = match (about["subsystem"].as_str(), &about["name"]) {
            (Some(subsystem), _) => (subsystem == "containment", &about["relationship"]),
            (None, ways @ Value::Object(_)) => {
                (ways.get("containment").is_some(), &ways["containment"])
            }
            (None, _) => (true, &Value::Null),
        };
        let edge = Edge {
            source: key("source", self.source)?,
            target: key("target", self.target)?,
            is_containment,
        };
        Ok((way != "in").then_some(edge))
    }
}

fn numbered(base: &str, id: i64) -> String {
    match id {
        ..0 => base.to_owned(),
        _ => format!("{base}{id}"),
    }
}

fn key(field: &str, value: Value) -> Result<Key, String> {
    if let Some(number) = value.as_u64() {
        return Ok(Key::Number(number));
    }
    let name = name(field, value)?;
    let is_canonical = name == "0" || !name.starts_with(['0', '+']);
    match name.parse() {
        Ok(number) if is_canonical => Ok(Key::Number(number)),
        _ => Ok(Key::Name(name)),
    }
}

fn name(field: &str, value: Value) -> Result<String, String> {
    match value {
        Value::String(name) if (1..=LONGEST_NAME).contains(&name.len()) => Ok(name),
        other => {
            let expected = format!("a string of 1 to {LONGEST_NAME} bytes");
            Err(wrong(field, &expected, &other))
        }
    }
}

fn integer(field: &str, value: &Value) -> Result<Option<i64>, String> {
    if value.is_null() {
        return Ok(None);
    }
    let number = value.as_i64().or_else(|| crate::whole(value.as_f64()?));
    let number = number.ok_or_else(|| wrong(field, "a whole number of 64 bits", value))?;
    Ok(Some(number))
}

fn properties(value: Value) -> Result<Vec<String>, String> {
    const FIELD: &str = "metadata.properties";
    let names = match value {
        Value::Null => Vec::new(),
        Value::Object(map) => map.into_iter().map(|(name, _)| name.into()).collect(),
        Value::Array(names) => names,
        other => return Err(wrong(FIELD, r#"an object such as {"ssd": ""}"#, &other)),
    };
    if names.len() > MOST_PROPERTIES {
        return Err(format!("{FIELD} has more than {MOST_PROPERTIES} entries"));
    }
    names.into_iter().map(|value| name(FIELD, value)).collect()
}

fn wrong(field: &str, expected: &str, found: &Value) -> String {
    match found {
        Value::Null => format!("{field} is missing"),
        _ => {
            let found = printable(&found.to_string(), 60);
            format!("{field} must be {expected}, not {found}")
        }
    }
}
