//! One statement for many rows, which travel as an array for each column.

use sqlx::{
    Encode, PgConnection, Postgres, Type,
    postgres::{PgArguments, PgHasArrayType},
    query::Query,
};

use super::Error;

/// A statement that must write exactly one row for each of its own.
pub(super) struct Batch<Row> {
    rows: Vec<Row>,
    query: Query<'static, Postgres, PgArguments>,
}

impl<Row: Copy> Batch<Row> {
    pub(super) fn new(rows: impl Iterator<Item = Row>, sql: &'static str) -> Self {
        Self {
            rows: rows.collect(),
            query: sqlx::query(sql),
        }
    }

    pub(super) fn column<'a, T>(mut self, value: impl Fn(Row) -> T) -> Self
    where
        T: Encode<'a, Postgres> + Type<Postgres> + PgHasArrayType,
    {
        let values: Vec<T> = self.rows.iter().copied().map(value).collect();
        self.query = self.query.bind(values);
        self
    }

    /// For a statement that has further parameters, or writes some other number of rows.
    pub(super) fn into_query(self) -> Query<'static, Postgres, PgArguments> {
        self.query
    }

    pub(super) async fn write(self, db: &mut PgConnection) -> Result<(), Error> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let written = self.query.execute(db).await?.rows_affected();
        (written == self.rows.len() as u64)
            .then_some(())
            .ok_or(Error::Conflict)
    }
}
