//! Feeds parsers seeded mutations of valid input. Only tests use it.
//!
//! Each function takes valid samples and a check, which says whether the parser accepted a case.
//! The test fails if a sample is refused, or if any case panics, hangs or takes too much memory.
//!
//! `FUZZ_CASES=100000 FUZZ_SEED=7 cargo test --workspace fuzz` searches further than CI does.

mod mutate;
mod run;
mod wire;

use std::fmt;

use serde_json::Value;

use crate::run::run;

pub fn text(samples: &[impl AsRef<str>], check: impl Fn(&str) -> bool + Send + 'static) {
    let samples = samples.iter().map(|sample| sample.as_ref().to_owned());
    let mutate = |random: &mut _, case: &String| mutate::text(random, case);
    run(samples.collect(), mutate, move |case| check(case));
}

pub fn bytes(samples: &[impl AsRef<[u8]>], check: impl Fn(&[u8]) -> bool + Send + 'static) {
    let samples = samples.iter().map(|sample| Bytes(sample.as_ref().into()));
    let mutate = |random: &mut _, case: &Bytes| Bytes(mutate::bytes(random, &case.0));
    run(samples.collect(), mutate, move |case| check(&case.0));
}

/// Every case is well-formed JSON, so that it reaches what lies behind the JSON parser.
pub fn json(samples: &[Value], check: impl Fn(&Value) -> bool + Send + 'static) {
    let samples = samples.iter().cloned().map(Json);
    let mutate = |random: &mut _, case: &Json| Json(mutate::json(random, &case.0));
    run(samples.collect(), mutate, move |case| check(&case.0));
}

/// Every case is a protobuf message of the samples' type.
pub fn messages<M>(samples: &[M], check: impl Fn(M) -> bool + Send + 'static)
where
    M: prost::Message + Default + Clone + fmt::Debug + 'static,
{
    let mutate = |random: &mut _, case: &M| {
        let mutant = wire::mutate(random, &case.encode_to_vec());
        M::decode(&*mutant).unwrap_or_else(|_| case.clone())
    };
    run(samples.into(), mutate, move |case| check(case.clone()));
}

#[derive(Clone)]
struct Bytes(Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

#[derive(Clone)]
struct Json(Value);

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    #[should_panic(expected = "panicked on")]
    fn an_overflow_is_found() {
        let seconds = |minutes: u64| minutes.strict_mul(60);
        text(&["5"], move |case| case.parse().map(seconds).is_ok());
    }

    #[test]
    #[should_panic(expected = "panicked on")]
    fn a_cut_within_a_character_is_found() {
        text(&["ab"], |case| case.len() > 1 && !case[1..].is_empty());
    }

    #[test]
    #[should_panic(expected = "MiB on")]
    fn room_made_for_a_claimed_length_is_found() {
        json(&[serde_json::json!({"length": 3})], |case| {
            let length = case["length"].as_u64().map(|length| length.min(1 << 28));
            let room = length.map(|length| Vec::<u8>::with_capacity(length as usize));
            black_box(room).is_some()
        });
    }

    #[test]
    #[should_panic(expected = "refused the sample")]
    fn samples_must_be_valid() {
        bytes(&[b"x"], |_| false);
    }
}
