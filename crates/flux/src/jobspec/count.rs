//! Counts: `4`, `{min: 2, max: 8, operator: "*", operand: 2}`, RFC 45's `"2-8:2:*"`, or a list
//! such as `"4,9,16-25"`.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Unexpected, Visitor, value::MapAccessDeserializer},
};
use sluice_scheduler::flux::{self, CountStep};

use super::lists;

pub(super) struct Count(pub(super) flux::Count);

/// A number that is not negative, written as `4` or `4.0`.
pub(crate) struct Whole(pub(crate) u64);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Range {
    min: Whole,
    max: Option<Whole>,
    operator: Option<String>,
    operand: Option<Whole>,
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        let mut parts = bare.unwrap_or(text).splitn(3, ':').map(str::trim);
        let bounds = parts.next()?;
        let number = |digits: &str| digits.trim().parse().ok().map(Whole);
        let (min, max) = match (bounds.split_once('-'), bounds.strip_suffix('+')) {
            (Some((min, max)), _) => (min, Some(number(max)?)),
            (None, Some(min)) => (min, None),
            (None, None) => (bounds, Some(number(bounds)?)),
        };
        Some(Self {
            min: number(min)?,
            max,
            operand: parts.next().map_or(Some(None), |n| number(n).map(Some))?,
            operator: parts.next().map(str::to_owned),
        })
    }

    fn count<E: de::Error>(self) -> Result<Count, E> {
        let step = match self.operator.as_deref() {
            None | Some("+") => CountStep::Add,
            Some("*") => CountStep::Multiply,
            Some("^") => CountStep::Power,
            Some(other) => {
                let expected = &r#"the operator "+", "*" or "^""#;
                return Err(E::invalid_value(Unexpected::Str(other), expected));
            }
        };
        Ok(Count(flux::Count {
            min: self.min.0,
            max: self.max.map_or(u64::MAX, |max| max.0),
            step: step(self.operand.map_or(1, |operand| operand.0)),
        }))
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(CountVisitor)
    }
}

struct CountVisitor;

impl<'de> Visitor<'de> for CountVisitor {
    type Value = Count;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            r#"a count such as 4, {"min": 2, "max": 8}, "2-8", "2+", "2-8:2:*" or "4,9,16""#,
        )
    }

    fn visit_u64<E: de::Error>(self, count: u64) -> Result<Count, E> {
        Ok(Count(flux::Count::exactly(count)))
    }

    fn visit_i64<E: de::Error>(self, count: i64) -> Result<Count, E> {
        self.visit_u64(WholeVisitor.visit_i64(count)?.0)
    }

    fn visit_f64<E: de::Error>(self, count: f64) -> Result<Count, E> {
        self.visit_u64(WholeVisitor.visit_f64(count)?.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Count, E> {
        if let Some(range) = Range::parse(text.trim()) {
            return range.count();
        }
        let listed = lists::idset(text.trim()).ok().and_then(flux::Count::among);
        (listed.map(Count)).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Count, A::Error> {
        Range::deserialize(MapAccessDeserializer::new(map))?.count()
    }
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(WholeVisitor)
    }
}

struct WholeVisitor;

impl Visitor<'_> for WholeVisitor {
    type Value = Whole;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, neither negative nor huge")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Whole, E> {
        Ok(Whole(number))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Whole, E> {
        let whole = u64::try_from(number).map(Whole);
        whole.map_err(|_| E::invalid_value(Unexpected::Signed(number), &self))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Whole, E> {
        match crate::whole(number) {
            Some(whole) => self.visit_i64(whole),
            None => Err(E::invalid_value(Unexpected::Float(number), &self)),
        }
    }
}
