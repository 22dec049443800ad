//! Walks a JGF document, handing each vertex and edge to a [`Graph`] as soon as it is parsed.

use std::{
    fmt,
    io::{BufReader, Read},
};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::{
    Graph,
    entries::{RawEdge, RawVertex},
};
use crate::Error;

pub(super) fn read(source: impl Read, most_bytes: u64, graph: &mut Graph) -> Result<(), Error> {
    let text = sluice_input::decode(source).map_err(Error::invalid)?;
    let mut text = text.take(most_bytes.saturating_add(1));
    let mut walk = Walk {
        graph,
        place: None,
        has_nodes: false,
        is_resource_set: false,
    };
    let parsed = {
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(&mut text));
        walk.deserialize(&mut json).and_then(|()| json.end())
    };
    if text.limit() == 0 {
        let problem = format_args!("the graph is over {most_bytes} bytes of JSON");
        return Err(Error::invalid(problem));
    }
    match (parsed, walk.place) {
        (Err(error), Some((list, at))) => Err(Error::at(format_args!("graph.{list}[{at}]"), error)),
        (Err(error), None) if error.is_syntax() && (error.line(), error.column()) == (1, 1) => {
            Err(Error::invalid(format_args!(
                "line 1 is not JSON; expected {FORM}. GraphML and hwloc's XML are not read"
            )))
        }
        (Err(error), None) => Err(Error::invalid(error)),
        (Ok(()), _) if !walk.has_nodes && walk.is_resource_set => Err(Error::at(
            "scheduling",
            "missing; a resource set (R) is read only for the graph that it has under this key",
        )),
        (Ok(()), _) if !walk.has_nodes => Err(Error::at(
            "graph.nodes",
            format_args!("missing; expected {FORM}"),
        )),
        (Ok(()), _) => Ok(()),
    }
}

const FORM: &str = r#"JGF, as in {"graph": {"nodes": [...], "edges": [...]}}"#;

struct Walk<'g> {
    graph: &'g mut Graph,
    /// The list being read, and the position in it.
    place: Option<(&'static str, usize)>,
    has_nodes: bool,
    is_resource_set: bool,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    /// Flux's resource set, R, keeps its graph under `scheduling`.
    #[serde(alias = "scheduling")]
    Graph,
    Nodes,
    Edges,
    Execution,
    #[serde(other)]
    Other,
}

impl<'de> DeserializeSeed<'de> for &mut Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for &mut Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FORM)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(field) = map.next_key()? {
            match field {
                Field::Graph => map.next_value_seed(&mut *self)?,
                Field::Nodes if self.has_nodes => return Err(de::Error::duplicate_field("nodes")),
                Field::Nodes => {
                    self.has_nodes = true;
                    map.next_value_seed(self.each("nodes", |graph, _, raw: RawVertex| {
                        graph.add_vertex(raw.check()?)
                    }))?;
                }
                Field::Edges => {
                    map.next_value_seed(self.each("edges", |graph, position, raw: RawEdge| {
                        let edge = raw.check()?;
                        edge.map_or(Ok(()), |edge| graph.add_edge(position, &edge))
                    }))?;
                }
                Field::Execution => {
                    self.is_resource_set = true;
                    map.next_value::<IgnoredAny>()?;
                }
                Field::Other => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

impl<'g> Walk<'g> {
    fn each<T>(&mut self, list: &'static str, add: Add<T>) -> Each<'_, 'g, T> {
        Each {
            walk: self,
            list,
            add,
        }
    }
}

type Add<T> = fn(&mut Graph, usize, T) -> Result<(), String>;

struct Each<'w, 'g, T> {
    walk: &'w mut Walk<'g>,
    list: &'static str,
    add: Add<T>,
}

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for Each<'_, '_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Each<'_, '_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "graph.{} to be a list", self.list)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        for position in 0.. {
            self.walk.place = Some((self.list, position));
            let Some(item) = list.next_element()? else {
                break;
            };
            (self.add)(self.walk.graph, position, item).map_err(de::Error::custom)?;
        }
        self.walk.place = None;
        Ok(())
    }
}
