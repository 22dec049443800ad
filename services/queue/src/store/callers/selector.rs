//! Label selectors as SQL. The three statements that take one are built at run time, and bind every value.

use sluice_model::{LabelSelector, Operator};
use sqlx::{Postgres, QueryBuilder};

/// Appends ` AND …` for each requirement, on the jsonb column `labels`.
pub(super) fn push_tests(query: &mut QueryBuilder<Postgres>, selector: &LabelSelector) {
    for test in &selector.0 {
        query.push(" AND ((labels ->> ").push_bind(test.key.clone());
        match test.operator {
            Operator::Exists => query.push(") IS NOT NULL)"),
            Operator::DoesNotExist => query.push(") IS NULL)"),
            Operator::In => (query.push(") = ANY(").push_bind(test.values.clone())).push("))"),
            // A job that lacks the label passes.
            Operator::NotIn => {
                (query.push(") = ANY(").push_bind(test.values.clone())).push(")) IS NOT TRUE")
            }
            // The API takes no comparison of numbers.
            Operator::GreaterThan | Operator::LessThan => query.push(") IS NULL AND FALSE)"),
        };
    }
}
