//! Why input was refused.

use std::fmt::Display;

use sluice_scheduler::flux;

/// Nothing has changed, and trying again will not help. Each message is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A graph, jobspec or step is malformed or over a limit. The message has its path or line.
    #[error("{0}")]
    Invalid(String),
    /// No job has that id, or no node that name.
    #[error("{0}")]
    NotFound(String),
    /// The job's id is in use.
    #[error("{0}")]
    AlreadyBooked(String),
}

impl Error {
    pub(crate) fn invalid(problem: impl Display) -> Self {
        Self::Invalid(message(problem))
    }

    pub(crate) fn at(path: impl Display, problem: impl Display) -> Self {
        Self::invalid(format_args!("{path}: {problem}"))
    }
}

impl From<flux::Error> for Error {
    fn from(error: flux::Error) -> Self {
        match error {
            flux::Error::DuplicateJob(_) => Self::AlreadyBooked(message(error)),
            flux::Error::UnknownJob(_) | flux::Error::UnknownNode(_) => {
                Self::NotFound(message(error))
            }
            _ => Self::invalid(error),
        }
    }
}

impl<E: Display> From<serde_path_to_error::Error<E>> for Error {
    fn from(error: serde_path_to_error::Error<E>) -> Self {
        match error.path().to_string().as_str() {
            "." | "?" => Self::invalid(error.inner()),
            path => Self::at(path, error.inner()),
        }
    }
}

fn message(problem: impl Display) -> String {
    sluice_input::printable(&problem.to_string(), 500)
}
