//! The Rust types of Postgres' times and of a reason's figures. `sqlx.toml` names the first two
//! to the `query!` macros.

use std::{ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};
use sluice_model::{Measure, Reason, ReasonCode, Time};
use sluice_proto::v1;
use sqlx::{
    Decode, Encode, Postgres, Type,
    encode::IsNull,
    error::BoxDynError,
    postgres::{
        PgArgumentBuffer, PgHasArrayType, PgTypeInfo, PgValueRef,
        types::{Oid, PgInterval},
    },
    types::{Json, JsonValue},
};

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// The years 1 to 9999, which are all that a protobuf timestamp may hold.
const PROTOBUF_SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const MOST_MICROS: i64 = *PROTOBUF_SECONDS.end() * MICROS_PER_SECOND;
/// Postgres counts from the start of 2000.
const POSTGRES_EPOCH: i64 = 946_684_800 * MICROS_PER_SECOND;

/// A `timestamptz`, as microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Timestamp(i64);

impl Timestamp {
    /// Absent if protobuf does not allow it.
    pub(crate) fn from_proto(time: prost_types::Timestamp) -> Option<Self> {
        let is_valid =
            PROTOBUF_SECONDS.contains(&time.seconds) && (0..1_000_000_000).contains(&time.nanos);
        is_valid.then(|| Self(time.seconds * MICROS_PER_SECOND + i64::from(time.nanos / 1000)))
    }

    /// Absent if protobuf cannot hold it.
    pub(crate) fn to_proto(self) -> Option<prost_types::Timestamp> {
        let time = prost_types::Timestamp {
            seconds: self.0.div_euclid(MICROS_PER_SECOND),
            nanos: i32::try_from(self.0.rem_euclid(MICROS_PER_SECOND) * 1000).ok()?,
        };
        PROTOBUF_SECONDS.contains(&time.seconds).then_some(time)
    }

    pub(crate) fn after_epoch(span: Duration) -> Self {
        Self(Interval::from(span).0)
    }

    pub(super) fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub(crate) fn micros(self) -> i64 {
        self.0
    }
}

/// Clamped to the years 1970 to 9999, which every client can read.
impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self(time.0.saturating_mul(1000).clamp(0, MOST_MICROS))
    }
}

/// To the nearest millisecond.
impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.0.saturating_add(500).div_euclid(1000))
    }
}

impl Type<Postgres> for Timestamp {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1184))
    }
}

impl PgHasArrayType for Timestamp {
    fn array_type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1185))
    }
}

impl Encode<'_, Postgres> for Timestamp {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        Encode::<Postgres>::encode(self.0.saturating_sub(POSTGRES_EPOCH), buffer)
    }
}

impl Decode<'_, Postgres> for Timestamp {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        let micros = <i64 as Decode<Postgres>>::decode(value)?;
        Ok(Self(micros.saturating_add(POSTGRES_EPOCH)))
    }
}

/// An `interval`, as microseconds. A negative one is read as zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interval(i64);

impl Interval {
    pub(super) fn to_proto(self) -> Option<prost_types::Duration> {
        Duration::from(self).try_into().ok()
    }
}

/// Clamped to about 8,000 years, so that Postgres can add it to any time that is stored.
impl From<Duration> for Interval {
    fn from(span: Duration) -> Self {
        Self(i64::try_from(span.as_micros()).map_or(MOST_MICROS, |it| it.min(MOST_MICROS)))
    }
}

impl From<Interval> for Duration {
    fn from(span: Interval) -> Self {
        Self::from_micros(span.0.try_into().unwrap_or(0))
    }
}

impl Type<Postgres> for Interval {
    fn type_info() -> PgTypeInfo {
        PgInterval::type_info()
    }
}

impl PgHasArrayType for Interval {
    fn array_type_info() -> PgTypeInfo {
        PgInterval::array_type_info()
    }
}

impl Encode<'_, Postgres> for Interval {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        let interval = PgInterval {
            microseconds: self.0,
            ..PgInterval::default()
        };
        interval.encode(buffer)
    }
}

impl Decode<'_, Postgres> for Interval {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        let parts = PgInterval::decode(value)?;
        let days = i64::from(parts.months) * 30 + i64::from(parts.days);
        let whole_days = days.saturating_mul(MICROS_PER_DAY);
        Ok(Self(whole_days.saturating_add(parts.microseconds)))
    }
}

/// One element of a `reason_figures` column.
#[derive(Serialize, Deserialize)]
pub(super) struct Figure<Text> {
    measure: Text,
    resource: Text,
    amount: u64,
}

/// The value of a `reason_figures` column, which is null if there are none.
pub(super) fn figures_of(reason: &Reason) -> Option<Json<Vec<Figure<&str>>>> {
    let figures = reason.figures().iter().map(|figure| Figure {
        measure: figure.measure.as_str(),
        resource: figure.resource.as_str(),
        amount: figure.amount,
    });
    (!reason.figures().is_empty()).then(|| Json(figures.collect()))
}

fn read_figures(column: Option<JsonValue>) -> Vec<Figure<String>> {
    let figures = column.and_then(|json| serde_json::from_value(json).ok());
    figures.unwrap_or_default()
}

/// Puts a stored reason together again.
pub(super) fn reason(code: ReasonCode, message: &str, figures: Option<JsonValue>) -> Reason {
    let mut reason = Reason::new(code, message);
    for figure in read_figures(figures) {
        if let Some(measure) = Measure::parse(&figure.measure) {
            reason = reason.with(measure, figure.resource.as_str(), figure.amount);
        }
    }
    reason
}

/// As [`reason`], for callers, who are also given words that this version does not know.
pub(super) fn public_reason(
    code: String,
    message: String,
    figures: Option<JsonValue>,
) -> v1::Reason {
    let figures = read_figures(figures).into_iter().map(|it| v1::Figure {
        measure: it.measure,
        resource: it.resource,
        amount: it.amount,
    });
    v1::Reason {
        code,
        message,
        figures: figures.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_their_microseconds_and_endless_ones_are_absent_or_clamped() {
        let time = Timestamp(1_800_000_000_000_001).to_proto().unwrap();
        assert_eq!((time.seconds, time.nanos), (1_800_000_000, 1000));
        assert_eq!(
            Timestamp::from_proto(time),
            Some(Timestamp(1_800_000_000_000_001))
        );
        assert_eq!(Timestamp(i64::MAX).to_proto(), None);
        let never = Timestamp::from(Time::NEVER).to_proto().unwrap();
        assert_eq!(never.to_string(), "9999-12-31T23:59:59Z");
        assert_eq!(Time::from(Timestamp::from(Time(1234))), Time(1234));
        assert_eq!(Interval::from(Duration::MAX), Interval(MOST_MICROS));
        assert_eq!(Duration::from(Interval(-1)), Duration::ZERO);
    }

    #[test]
    fn a_reason_comes_back_with_its_figures_in_order() {
        let plain = Reason::new(ReasonCode::Quota, "it needs more");
        assert!(figures_of(&plain).is_none());
        let stored =
            (plain.with(Measure::Needed, "memory", u64::MAX)).with(Measure::Limit, "cpu", 0);
        let column = figures_of(&stored).map(|it| serde_json::json!(it.0));
        assert_eq!(
            reason(stored.code, stored.message(), column.clone()),
            stored
        );
        let public = public_reason("Quota".into(), stored.message().into(), column);
        assert_eq!(public, v1::Reason::from(&stored));
    }
}
