//! Kubernetes quantities, read exactly.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use sluice_model::{ResourceName, Resources};

pub(crate) type ResourceList = BTreeMap<String, Quantity>;

/// Digits past these only round the value up. With them, a binary suffix cannot overflow.
const EXACT_DIGITS: usize = 20;

/// Thousandths of a unit, rounded up as the API server rounds, and saturating.
/// Absent if the text is not a quantity, or is negative.
pub fn thousandths(quantity: &Quantity) -> Option<u128> {
    let text = quantity.0.trim();
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = text.split_at(end.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return None;
    }
    let (exponent, shift) = scale(suffix)?;
    let digits = [whole, fraction].concat();
    let digits = digits.trim_start_matches('0');
    let (kept, dropped) = digits.split_at(digits.len().min(EXACT_DIGITS));
    let inexact = dropped.bytes().any(|digit| digit != b'0');
    let mantissa = (kept.parse::<u128>().unwrap_or(0) + u128::from(inexact)) << shift;
    let exponent = exponent.saturating_add(3 + dropped.len() as i64 - fraction.len() as i64);
    let power = u32::try_from(exponent.unsigned_abs()).unwrap_or(u32::MAX);
    let power = 10u128.saturating_pow(power);
    Some(match exponent {
        0.. => mantissa.saturating_mul(power),
        _ => mantissa.div_ceil(power),
    })
}

/// The powers of ten and of two that a suffix stands for.
fn scale(suffix: &str) -> Option<(i64, u32)> {
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    if let Some((_, step)) = decimal.iter().zip(-3..).find(|(s, _)| **s == suffix) {
        return Some((step * 3, 0));
    }
    if let Some((_, step)) = binary.iter().zip(1..).find(|(s, _)| **s == suffix) {
        return Some((0, step * 10));
    }
    Some((suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 0))
}

fn per_unit(name: &str) -> u128 {
    if name == ResourceName::CPU { 1 } else { 1000 }
}

/// A demand in the model's unit for that resource.
pub(crate) fn round_up(name: &str, thousandths: u128) -> u64 {
    u64::try_from(thousandths.div_ceil(per_unit(name))).unwrap_or(u64::MAX)
}

/// A supply in the model's unit. It stops short of a saturated demand, which so never fits.
pub(crate) fn round_down(name: &str, thousandths: u128) -> u64 {
    u64::try_from(thousandths / per_unit(name)).map_or(u64::MAX / 2, |n| n.min(u64::MAX / 2))
}

/// A resource list in thousandths, because Kubernetes adds before it rounds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Amounts<'a>(pub(crate) BTreeMap<&'a str, u128>);

impl<'a> Amounts<'a> {
    pub(crate) fn of(list: Option<&'a ResourceList>) -> Self {
        let entries = list.into_iter().flatten();
        Self(
            entries
                .map(|(name, amount)| (name.as_str(), thousandths(amount).unwrap_or(0)))
                .collect(),
        )
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.merge(other, u128::saturating_add);
    }

    pub(crate) fn raise_to(&mut self, other: &Self) {
        self.merge(other, u128::max);
    }

    fn merge(&mut self, other: &Self, combine: fn(u128, u128) -> u128) {
        for (name, &amount) in &other.0 {
            let ours = self.0.entry(name).or_default();
            *ours = combine(*ours, amount);
        }
    }

    pub(crate) fn rounded(&self, round: fn(&str, u128) -> u64) -> Resources {
        let amounts = self.0.iter();
        amounts.map(|(&name, &n)| (name, round(name, n))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<u128> {
        thousandths(&Quantity(text.into()))
    }

    #[test]
    fn every_notation_is_read_exactly() {
        for (text, expected) in [
            ("0", 0),
            ("1500m", 1500),
            ("+1.5", 1500),
            (".5", 500),
            ("5.", 5000),
            ("129e6", 129_000_000_000),
            ("12E-1", 1200),
            ("1E", 10u128.pow(21)),
            ("1.5Gi", 1_610_612_736_000),
            ("0.1Ki", 102_400),
            ("9007199254740993", 9_007_199_254_740_993_000),
            ("0e999999999999", 0),
        ] {
            assert_eq!(read(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_is_finer_than_a_thousandth_rounds_up() {
        for text in ["1n", "999u", "1e-400", "0.0001"] {
            assert_eq!(read(text), Some(1), "{text}");
        }
        assert_eq!(read(&format!("1.{}1", "0".repeat(60))), Some(1001));
    }

    #[test]
    fn enormous_demands_saturate_above_any_supply() {
        for text in [
            "1e400",
            "1e9223372036854775807",
            &"9".repeat(500),
            "99999Ei",
        ] {
            let amount = read(text).unwrap();
            assert_eq!(round_up("memory", amount), u64::MAX, "{text}");
            assert!(round_down("memory", amount) < u64::MAX);
        }
    }

    #[test]
    fn other_text_is_not_a_quantity() {
        for text in ["", ".", "Gi", "-1", "1.2.3", "1GiB", "1e", "1e1.5", "１"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
