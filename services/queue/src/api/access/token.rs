//! What a call says of its caller.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use sha2::{Digest, Sha256};
use sluice_model::Trace;
use tonic::{Request, Status};

/// A caller's bearer token. It has no `Debug`, so that it cannot be logged by accident.
#[derive(Clone)]
pub(in crate::api) struct Token {
    secret: Arc<str>,
    hash: [u8; 32],
    trace: Option<Trace>,
    /// Whether this call has been counted against its user's rate.
    counted: Arc<AtomicBool>,
}

impl Token {
    pub(in crate::api) fn hash(&self) -> [u8; 32] {
        self.hash
    }

    /// The call's `traceparent`.
    pub(in crate::api) fn trace(&self) -> Option<Trace> {
        self.trace
    }

    /// Only for a controller, to act as the caller.
    pub(in crate::api) fn secret(&self) -> &str {
        &self.secret
    }

    /// True only the first time, so that a call counts once however many rights it needs.
    pub(super) fn mark_counted(&self) -> bool {
        !self.counted.swap(true, Ordering::Relaxed)
    }

    pub(in crate::api) fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        let header = request.metadata().get("authorization");
        let token = header
            .and_then(|header| header.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim())
            .filter(|token| !token.is_empty());
        let trace = request.metadata().get("traceparent");
        let token = token.map(|token| Self {
            secret: token.into(),
            hash: Sha256::digest(token).into(),
            trace: trace.and_then(|header| Trace::parse(header.to_str().ok()?)),
            counted: Arc::default(),
        });
        token.ok_or_else(|| {
            Status::unauthenticated("send the metadata `authorization: Bearer <Kubernetes token>`")
        })
    }
}

#[cfg(test)]
mod tests {
    use tonic::metadata::AsciiMetadataValue;

    use super::*;

    fn token(header: &str) -> Option<String> {
        let mut request = Request::new(());
        request
            .metadata_mut()
            .insert("authorization", header.parse().unwrap());
        Token::of(&request).ok().map(|token| token.secret().into())
    }

    #[test]
    fn only_a_bearer_token_is_taken() {
        assert_eq!(token("Bearer abc").as_deref(), Some("abc"));
        assert_eq!(token("bearer  abc").as_deref(), Some("abc"));
        for header in ["", "abc", "Bearer", "Bearer ", "Basic abc"] {
            assert_eq!(token(header), None, "{header}");
        }
    }

    #[test]
    fn fuzz_headers() {
        sluice_fuzz::text(&["Bearer ey.J", "bearer  abc "], |header| {
            let can_be_sent = header.parse::<AsciiMetadataValue>().is_ok();
            let Some(secret) = can_be_sent.then(|| token(header)).flatten() else {
                return false;
            };
            assert!(!secret.is_empty() && header.trim_end().ends_with(&secret));
            assert_eq!(token(&format!("Bearer {secret}")), Some(secret));
            true
        });
    }
}
