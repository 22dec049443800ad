//! Rules, selectors, counts and times, as a reason words them.

use std::fmt::{self, Display, Formatter};

use sluice_model::{LabelSelector, Operator, PodShape, Protocol, Requirement, Time};

use crate::place::Rule;

impl Display for Rule<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (name, selector, key) = match self {
            Self::HostPort(port) => {
                let protocol = match port.protocol {
                    Protocol::Tcp => "TCP",
                    Protocol::Udp => "UDP",
                    Protocol::Sctp => "SCTP",
                };
                return write!(f, "host port {}/{protocol}", port.port);
            }
            Self::Affinity(t) => ("its pod affinity to", &t.selector, &t.topology_key),
            Self::AntiAffinity(t) => ("its pod anti-affinity to", &t.selector, &t.topology_key),
            Self::Repelled(t) => (
                "another pod's anti-affinity to",
                &t.selector,
                &t.topology_key,
            ),
            Self::Spread(s) => ("its topology spread of", &s.selector, &s.topology_key),
        };
        let pods = match selector {
            None => "no pod".into(),
            Some(LabelSelector(tests)) if tests.is_empty() => "every pod".into(),
            Some(LabelSelector(tests)) => join(tests.iter().map(requirement), ","),
        };
        write!(f, "{name} {pods} by {key}")?;
        match self {
            Self::Spread(rule) => write!(f, " (maxSkew {})", rule.max_skew),
            _ => Ok(()),
        }
    }
}

/// In the syntax of `kubectl --selector`.
fn requirement(
    Requirement {
        key,
        operator,
        values,
    }: &Requirement,
) -> String {
    let listed = values.join(",");
    match operator {
        Operator::In if values.len() == 1 => format!("{key}={listed}"),
        Operator::In => format!("{key} in ({listed})"),
        Operator::NotIn => format!("{key} notin ({listed})"),
        Operator::Exists => key.clone(),
        Operator::DoesNotExist => format!("!{key}"),
        Operator::GreaterThan => format!("{key}>{listed}"),
        Operator::LessThan => format!("{key}<{listed}"),
    }
}

pub(super) fn node_affinity(shape: &PodShape) -> String {
    let selectors = shape.node_affinity.iter().map(|selector| {
        let terms = selector.0.iter();
        let terms = terms.map(|t| join(t.labels.0.iter().chain(&t.name).map(requirement), ","));
        let terms = terms.map(|term| {
            if term.is_empty() {
                "an empty term".into()
            } else {
                term
            }
        });
        join(terms, " or ")
    });
    join(selectors, ", and ")
}

pub(super) fn join(parts: impl Iterator<Item = String>, between: &str) -> String {
    parts.collect::<Vec<_>>().join(between)
}

pub(super) struct Counted(pub(super) usize, pub(super) &'static str);

impl Display for Counted {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}{}",
            self.0,
            self.1,
            if self.0 == 1 { "" } else { "s" }
        )
    }
}

/// A time, and the present. The date is given if it is not today's.
pub(super) struct Clock(pub(super) Time, pub(super) Time);

impl Display for Clock {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let day = |time: Time| time.0.div_euclid(24 * 3600 * 1000);
        let format = if day(self.0) == day(self.1) {
            "%H:%M UTC"
        } else {
            "%F %H:%M UTC"
        };
        match jiff::Timestamp::from_millisecond(self.0.0) {
            Ok(time) => time.strftime(format).fmt(f),
            Err(_) => f.write_str("the far future"),
        }
    }
}
