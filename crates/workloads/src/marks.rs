//! The annotations that tie an object to a submitted job, and to a trace.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{Attempt, AttemptToken, Trace};

use crate::keys::{ATTEMPT_TOKEN, TRACE};

const LONGEST_TOKEN: usize = 48;

/// The value of [`ATTEMPT_TOKEN`].
pub fn attempt_token_text(attempt_token: &AttemptToken) -> String {
    format!("{}.{}", attempt_token.token, attempt_token.attempt.0)
}

/// An object's attempt token. One that Sluice would never write counts as none.
pub fn attempt_token(meta: &ObjectMeta) -> Option<AttemptToken> {
    let (token, attempt) = meta
        .annotations
        .as_ref()?
        .get(ATTEMPT_TOKEN)?
        .split_once('.')?;
    let attempt = Attempt(attempt.parse().ok()?);
    let is_legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_token = (1..=LONGEST_TOKEN).contains(&token.len()) && token.chars().all(is_legal);
    is_token.then(|| AttemptToken {
        token: token.into(),
        attempt,
    })
}

/// Gödel's comes first, since the webhook begins a trace where it finds none of ours.
pub fn trace(meta: &ObjectMeta) -> Option<Trace> {
    crate::godel::trace(meta).or_else(|| Trace::parse(meta.annotations.as_ref()?.get(TRACE)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_attempt_token_is_read() {
        let read = |text: &str| {
            attempt_token(&ObjectMeta {
                annotations: Some([(ATTEMPT_TOKEN.into(), text.into())].into()),
                ..ObjectMeta::default()
            })
        };
        assert_eq!(attempt_token_text(&read("7-ab.2").unwrap()), "7-ab.2");
        let long = format!("{}.1", "a".repeat(49));
        for bad in ["", "ab", ".1", "ab.", "ab.-1", "a.b.1", "A\0.1", &long] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
