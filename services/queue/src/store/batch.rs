//! One statement for many rows, which travel as an array for each column.

use sqlx::{
    Connection, Encode, PgConnection, Postgres, Type,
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

    pub(super) fn statement(self) -> Statement {
        Statement {
            rows: self.rows.len(),
            query: self.query,
        }
    }

    pub(super) async fn write(self, db: &mut PgConnection) -> Result<(), Error> {
        write_all(db, vec![self.statement()]).await
    }
}

/// A batch that is ready to be written.
pub(super) struct Statement {
    rows: usize,
    query: Query<'static, Postgres, PgArguments>,
}

pub(super) async fn write_all(
    db: &mut PgConnection,
    statements: Vec<Statement>,
) -> Result<(), Error> {
    for Statement { rows, query } in statements {
        if rows > 0 && query.execute(&mut *db).await?.rows_affected() != rows as u64 {
            return Err(Error::Conflict);
        }
    }
    Ok(())
}

/// Writes all the rows but those that Postgres refuses, which it finds by halving, and returns.
pub(super) async fn write_sparing<'a, Row>(
    db: &mut PgConnection,
    rows: &'a [Row],
    statements: impl Fn(&'a [Row]) -> Vec<Statement>,
) -> Result<Vec<(&'a Row, Error)>, Error> {
    let (mut parts, mut refused) = (vec![rows], Vec::new());
    while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
        let mut savepoint = db.begin().await?;
        match write_all(&mut savepoint, statements(part)).await {
            Ok(()) => savepoint.commit().await?,
            Err(error) if error.is_refusal() => {
                savepoint.rollback().await?;
                match part {
                    [row] => refused.push((row, error)),
                    _ => parts.extend(part.rchunks(part.len().div_ceil(2))),
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(refused)
}
