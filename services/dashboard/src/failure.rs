//! Why a page cannot be shown, in words for its reader.

use axum::{
    extract::{Request, State, rejection::QueryRejection},
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
};
use maud::html;

use crate::{database::Database, layout::Page};

const LONGEST_FILTER: usize = 253;

pub(crate) enum Failure {
    BadQuery(String),
    NoSuchPage,
    NoSuchJob,
    Away,
    TooSlow,
    NotMigrated,
    Refused,
    Unreadable,
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        tracing::warn!(%error, "cannot read the database");
        match &error {
            sqlx::Error::Database(error) => match error.code().as_deref().unwrap_or_default() {
                "57014" => Self::TooSlow,
                "3F000" | "42P01" | "42703" => Self::NotMigrated,
                "42501" | "28000" | "28P01" | "3D000" => Self::Refused,
                code if matches!(code.get(..2), Some("08" | "25" | "53" | "57")) => Self::Away,
                _ => Self::Unreadable,
            },
            sqlx::Error::ColumnDecode { .. } | sqlx::Error::ColumnNotFound(_) => Self::Unreadable,
            _ => Self::Away,
        }
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::BadQuery(rejection.body_text())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (status, title, advice) = match &self {
            Self::BadQuery(problem) => (
                StatusCode::BAD_REQUEST,
                "This address has a mistake",
                problem.as_str(),
            ),
            Self::NoSuchPage => (
                StatusCode::NOT_FOUND,
                "There is no such page",
                "Choose one above.",
            ),
            Self::NoSuchJob => (
                StatusCode::NOT_FOUND,
                "There is no such job",
                "A job is pruned some time after it finishes.",
            ),
            Self::Away => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The database is away",
                "This page will carry on when it answers again.",
            ),
            Self::TooSlow => (
                StatusCode::GATEWAY_TIMEOUT,
                "The database took too long",
                "Ask for less, or raise dashboard.statement_timeout.",
            ),
            Self::NotMigrated => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The database is not set up",
                "The queue service creates the dashboard's views when it starts.",
            ),
            Self::Refused => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The database refuses the dashboard",
                "Check dashboard.database_url, and that its user has the role sluice_dashboard.",
            ),
            Self::Unreadable => (
                StatusCode::INTERNAL_SERVER_ERROR,
                "The database's answer cannot be read",
                "The dashboard's log says why.",
            ),
        };
        let body = html! { section.failure { h1 { (title) } p { (advice) } } };
        (status, Page::new(title, body)).into_response()
    }
}

pub(crate) async fn in_time(
    State(database): State<Database>,
    request: Request,
    next: Next,
) -> Response {
    let answer = tokio::time::timeout(database.patience(), next.run(request)).await;
    answer.unwrap_or_else(|_| Failure::Away.into_response())
}

/// What was typed into a filter, unless that is nothing.
pub(crate) fn typed<'a>(field: &str, text: &'a str) -> Result<Option<&'a str>, Failure> {
    let text = text.trim();
    if text.len() > LONGEST_FILTER || text.contains('\0') {
        return Err(Failure::BadQuery(format!(
            "{field} must be text of at most {LONGEST_FILTER} bytes."
        )));
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}
