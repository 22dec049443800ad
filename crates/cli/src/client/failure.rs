//! A failed call, worded with what to do next.

use std::{error::Error, fmt, io, iter, time::Duration};

use tonic::{Code, Status};
use tonic_types::{FieldViolation, StatusExt};

use super::SOURCE_ENV;
use crate::terminal::printable;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: Code,
    message: String,
    pub(crate) violations: Vec<FieldViolation>,
    /// How long the server asked to be left alone.
    pub(crate) retry_after: Option<Duration>,
    is_unsent: bool,
}

impl Failure {
    pub(super) fn new(status: &Status, address: &str) -> Self {
        let (code, said) = (status.code(), status.message());
        // Only a status that was made on this side, by a failed connection, has a source.
        let causes = iter::successors(status.source(), |&error| error.source());
        if let Some(cause) = causes.last() {
            let message = format!(
                "cannot reach the queue at {address}: {cause}. Check that Sluice is running, and \
                 that SLUICE_ADDR and SLUICE_CA are current: {SOURCE_ENV}"
            );
            return match cause.downcast_ref().map(io::Error::kind) {
                // This is how TLS refuses a peer, and waiting will not change its mind.
                Some(io::ErrorKind::InvalidData) => Self::plain(Code::Unauthenticated, message),
                kind => Self {
                    is_unsent: kind == Some(io::ErrorKind::ConnectionRefused),
                    ..Self::plain(Code::Unavailable, message)
                },
            };
        }
        let message = match code {
            Code::Unauthenticated => {
                format!("{said}. Put a current one in SLUICE_TOKEN: {SOURCE_ENV}")
            }
            Code::PermissionDenied if said.contains("namespace") => {
                format!("{said}. Choose a namespace with -n, or ask for that right")
            }
            Code::NotFound if said.starts_with("no job") => {
                format!("{said}. `sluice get jobs -A` lists the jobs of all namespaces")
            }
            Code::NotFound if said.starts_with("no queue") => {
                format!("{said}. `sluice get queues` lists them")
            }
            Code::InvalidArgument if said.starts_with("label_selector") => {
                said.replacen("label_selector", "--selector", 1)
            }
            Code::Unimplemented => format!(
                "{address} does not serve this call. Check that SLUICE_ADDR names the queue, and \
                 that it is up to date"
            ),
            _ => said.to_owned(),
        };
        let details = status.get_error_details();
        let violations = details.bad_request().map(|it| it.field_violations.clone());
        Self {
            code,
            message,
            violations: violations.unwrap_or_default(),
            retry_after: (details.retry_info()).map(|it| it.retry_delay.unwrap_or_default()),
            is_unsent: false,
        }
    }

    pub(crate) fn plain(code: Code, message: String) -> Self {
        Self {
            code,
            message,
            violations: Vec::new(),
            retry_after: None,
            is_unsent: false,
        }
    }

    /// Whether the call may have taken effect all the same.
    pub(crate) fn leaves_doubt(&self) -> bool {
        self.is_unanswered() && !self.is_unsent
    }

    pub(crate) fn is_unanswered(&self) -> bool {
        matches!(
            self.code,
            Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown
        )
    }

    /// For calls that only read. The server's limit on calls in progress gives no `RetryInfo`.
    pub(crate) fn is_worth_retrying(&self) -> bool {
        self.is_unanswered() || self.code == Code::ResourceExhausted
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.message))
    }
}

impl Error for Failure {}
