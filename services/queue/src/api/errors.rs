//! Errors with the details of `google.rpc`.

use std::{fmt::Display, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

use crate::store::QueryError;

/// Details travel in a header, which clients limit to 8 KiB.
const MOST_VIOLATIONS: usize = 5;
const LONGEST_DESCRIPTION: usize = 600;
const LONGEST_FIELD: usize = 150;

pub(super) fn invalid(field: impl Display, description: impl Display) -> Status {
    violated(Code::InvalidArgument, [(field, description)])
}

pub(super) fn missing(field: &str) -> Status {
    invalid(field, "is required")
}

/// The message repeats the first of them, for clients that do not read details.
pub(super) fn violated(
    code: Code,
    violations: impl IntoIterator<Item = (impl Display, impl Display)>,
) -> Status {
    let cut =
        |text: String, most| text[..text.floor_char_boundary(most)].replace(char::is_control, " ");
    let violations = violations.into_iter().take(MOST_VIOLATIONS);
    let violations: Vec<_> = violations
        .map(|(field, description)| {
            FieldViolation::new(
                cut(field.to_string(), LONGEST_FIELD),
                cut(description.to_string(), LONGEST_DESCRIPTION),
            )
        })
        .collect();
    let message = (violations.first()).map(|it| format!("{}: {}", it.field, it.description));
    let details = ErrorDetails::with_bad_request(violations);
    Status::with_error_details(code, message.unwrap_or_default(), details)
}

pub(super) fn exhausted(message: impl Into<String>, retry_after: Duration) -> Status {
    let details = ErrorDetails::with_retry_info(Some(retry_after));
    Status::with_error_details(Code::ResourceExhausted, message, details)
}

pub(super) fn no_such_job(id: i64) -> Status {
    Status::not_found(format!("no job has the id {id}"))
}

/// The details are for the log, not for callers.
impl From<QueryError> for Status {
    fn from(error: QueryError) -> Self {
        tracing::warn!(%error, "a query failed");
        match error.may_pass() {
            true => Self::unavailable("the database cannot be reached now; try again"),
            false => Self::internal("a query failed; the queue's log says why"),
        }
    }
}
