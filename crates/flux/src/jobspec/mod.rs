//! Jobspecs (Flux's RFC 14), as YAML or JSON.

mod constraint;
mod count;
mod lists;

use std::collections::HashSet;

use serde::{Deserialize, Deserializer, de, de::IgnoredAny};
use sluice_scheduler::flux;

use self::{constraint::Constraint, count::Count};
pub(crate) use self::{constraint::Ranks, count::Whole};
use crate::Error;

/// A jobspec that is well formed. Its counts and depth are checked when it is matched.
#[derive(Debug, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a jobspec, with a version and resources"
)]
pub struct Jobspec {
    #[serde(rename = "version", deserialize_with = "version")]
    _version: (),
    #[serde(deserialize_with = "resources")]
    resources: Vec<flux::Resource>,
    #[serde(default, rename = "tasks")]
    _tasks: IgnoredAny,
    attributes: Option<Attributes>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "attributes, with system or user")]
struct Attributes {
    system: Option<System>,
    #[serde(default, rename = "user")]
    _user: IgnoredAny,
}

/// RFC 14 has unknown system attributes ignored.
#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "system attributes, such as duration")]
struct System {
    #[serde(deserialize_with = "seconds")]
    duration: u64,
    constraints: Option<Constraint>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a resource, with a type and a count")]
struct Resource {
    r#type: String,
    count: Count,
    exclusive: Option<bool>,
    #[serde(default, deserialize_with = "resources")]
    with: Vec<flux::Resource>,
    label: Option<serde_json::Value>,
    #[serde(default, rename = "unit")]
    _unit: IgnoredAny,
}

impl Jobspec {
    /// The most text that [`parse`](Self::parse) and [`parse_all`](Self::parse_all) take.
    pub const MAX_BYTES: usize = 4 << 20;

    /// Reads the one jobspec in `text`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let [jobspec] = Self::parse_all(text)?.try_into().map_err(|all: Vec<_>| {
            Error::invalid(format_args!("expected one jobspec, not {}", all.len()))
        })?;
        Ok(jobspec)
    }

    /// Reads a jobspec from each YAML document in `text`, of which there must be at least one.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Error> {
        if text.len() > Self::MAX_BYTES {
            let most = Self::MAX_BYTES >> 20;
            return Err(Error::invalid(format_args!(
                "the jobspec is over {most} MiB"
            )));
        }
        // JSON is also YAML, but its own parser is many times faster.
        if let Ok(jobspec) = serde_json::from_str(text) {
            return Ok(vec![jobspec]);
        }
        let options = || serde_saphyr::options! { with_snippet: false };
        match serde_saphyr::from_multiple_with_options(text, options()) {
            Ok(all) if all.is_empty() => Err(Error::invalid("the jobspec is empty")),
            Ok(all) => Ok(all),
            Err(error) => {
                let mut track = serde_path_to_error::Track::new();
                let first = serde_saphyr::with_deserializer_from_str_with_options(
                    text,
                    options(),
                    |yaml| {
                        Self::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
                    },
                );
                // Only the first document's path can be tracked; the others have just their lines.
                let problem = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                Err(match first {
                    Err(_) => serde_path_to_error::Error::new(track.path(), problem).into(),
                    Ok(_) => Error::invalid(problem),
                })
            }
        }
    }

    /// The first type of vertex that it asks for and that passes `test`.
    pub(crate) fn find_kind(&self, test: impl Fn(&String) -> bool) -> Option<&str> {
        fn search<'a>(
            resources: &'a [flux::Resource],
            test: &impl Fn(&String) -> bool,
        ) -> Option<&'a str> {
            resources
                .iter()
                .find_map(|it| match !it.is_slot() && test(&it.kind) {
                    true => Some(it.kind.as_str()),
                    false => search(&it.with, test),
                })
        }
        search(&self.resources, &test)
    }

    pub(crate) fn has_sibling_slots(&self) -> bool {
        fn search(resources: &[flux::Resource]) -> bool {
            let slots = resources
                .iter()
                .filter(|it| it.kind == flux::Resource::SLOT);
            slots.count() > 1 || resources.iter().any(|it| search(&it.with))
        }
        search(&self.resources)
    }

    /// What the scheduler needs of it, with hosts and ranks spelled out as names.
    pub(crate) fn resolve(self, ranks: &Ranks) -> Result<flux::Jobspec, Error> {
        let system = self.attributes.and_then(|attributes| attributes.system);
        let system = system.unwrap_or_default();
        let constraint = system.constraints.map(|given| given.resolve(ranks));
        Ok(flux::Jobspec {
            resources: self.resources,
            duration: system.duration,
            constraint: constraint.transpose()?,
        })
    }
}

fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    match Whole::deserialize(input)?.0 {
        // RFC 14's examples say 999, and Fluxion's own say 9999.
        1 | 999 | 9999 => Ok(()),
        other => Err(de::Error::custom(format_args!(
            "only version 1, 999 or 9999 is supported, not {other}"
        ))),
    }
}

fn resources<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<flux::Resource>, D::Error> {
    let resources = Vec::<Resource>::deserialize(input)?;
    // To Flux these are alternatives that may be mixed, so taking them all would be wrong.
    let slots = resources
        .iter()
        .filter(|it| it.r#type == flux::Resource::SLOT);
    let (mut labels, mut seen) = (slots.filter_map(|it| it.label.as_ref()), HashSet::new());
    if let Some(label) = labels.find(|&label| !seen.insert(label)) {
        return Err(de::Error::custom(format_args!(
            "or-slots, which are sibling slots with one label ({label}), are not supported; \
             use xor_slot to get one of them, or different labels to get them all"
        )));
    }
    let resources = resources.into_iter().map(|resource| flux::Resource {
        kind: resource.r#type,
        count: resource.count.0,
        exclusive: resource.exclusive.unwrap_or(false),
        with: resource.with,
    });
    Ok(resources.collect())
}

/// Rounded up, so that a short job does not become 0, which means no limit.
fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let seconds = f64::deserialize(input)?;
    if (0.0..=flux::MAX_DURATION as f64).contains(&seconds) {
        return Ok(seconds.ceil() as u64);
    }
    Err(de::Error::custom(format_args!(
        "expected 0 to {} seconds, not {seconds:?}",
        flux::MAX_DURATION
    )))
}
