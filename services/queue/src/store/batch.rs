//! One statement for many rows, which travel as an array for each column.

use std::time::Duration;

use sluice_model::{JobId, State, Time};
use sqlx::{
    Connection, PgConnection, PgExecutor, Postgres,
    postgres::PgArguments,
    query::Query,
    types::{Json, JsonValue},
};

use super::{
    Error, Result,
    types::{Interval, Timestamp},
};

/// Builds a [`Batch`] in which each column's name, type and value stand together.
///
/// ```text
/// batch! {
///     for (node, streak) in rows;
///     parameters [cluster];                          // optional: $1, $2 and so on
///     write { "failures": "int4" = streak.len() }    // what COLUMNS and VALUES list
///     read { "name": "text" = node.as_str() }        // further columns of ROWS
///     sql {
///         "update sluice.nodes set (" COLUMNS ") = row(" VALUES ") from " ROWS
///         " where nodes.name = new.name and cluster = $1"
///     }
/// }
/// ```
///
/// `ROWS` is a table called `new`. The macro numbers the arrays and writes all the lists, so they
/// cannot disagree. It expands to `sqlx::query!`, which checks the statement against the schema,
/// while [`column`] checks each value against its type.
macro_rules! batch {
    (
        for $row:pat in $rows:expr;
        $(parameters [$($parameter:expr),*];)?
        $(write { $($written:literal: $written_type:tt = $written_value:expr),+ $(,)? })?
        $(read { $($read:literal: $read_type:tt = $read_value:expr),+ $(,)? })?
        sql $sql:tt
    ) => {{
        let rows = Vec::from_iter($rows);
        #[allow(unused_variables, reason = "each value uses only part of the pattern")]
        let query = batch!(@number
            { (rows.iter().copied()) ($row) [$($($parameter),*)?] [$($($written)+)?] $sql }
            ["$1" "$2" "$3" "$4" "$5" "$6" "$7" "$8" "$9" "$10" "$11" "$12" "$13" "$14" "$15" "$16"
             "$17" "$18" "$19" "$20" "$21" "$22" "$23" "$24" "$25" "$26" "$27" "$28" "$29"
             "$30" "$31" "$32" "$33" "$34" "$35" "$36" "$37" "$38" "$39" "$40" "$41" "$42"
             "$43" "$44" "$45" "$46" "$47" "$48"]
            []
            $($(($parameter))*)?
            $($({ $written $written_type $written_value })+)?
            $($({ $read $read_type $read_value })+)?
        );
        $crate::store::batch::Batch { rows: rows.len(), query }
    }};

    // Gives each parameter and column the next number, and each column the type that it travels as.
    // Postgres has no arrays of arrays, so a list travels as its literal, and is cast back. So does a
    // state, since a restore may change the ids of Sluice's own types under an open connection.
(@number $whole:tt [$number:literal $($numbers:literal)*] $done:tt ($parameter:expr) $($rest:tt)*) => {
        batch!(@number $whole [$($numbers)*] $done $($rest)*)
    };
    (@number $whole:tt $numbers:tt $done:tt { $name:literal "text[]" $value:expr } $($rest:tt)*) => {
        batch!(@column $whole $numbers $done { $name "text[]" $value } "text" [+ $name + "::text[]"] $($rest)*)
    };
    (@number $whole:tt $numbers:tt $done:tt { $name:literal "int8[]" $value:expr } $($rest:tt)*) => {
        batch!(@column $whole $numbers $done { $name "int8[]" $value } "text" [+ $name + "::int8[]"] $($rest)*)
    };
(@number $whole:tt $numbers:tt $done:tt { $name:literal "state" $value:expr } $($rest:tt)*) => {
        batch!(@column $whole $numbers $done { $name "state" $value } "text" [+ $name + "::sluice.state"] $($rest)*)
    };
    (@number $whole:tt $numbers:tt $done:tt { $name:literal $type:tt $value:expr } $($rest:tt)*) => {
        batch!(@column $whole $numbers $done { $name $type $value } $type [+ $name] $($rest)*)
    };
    (
        @column $whole:tt [$number:literal $($numbers:literal)*] [$($done:tt)*]
        { $name:literal $type:tt $value:expr } $travels_as:literal [$($expression:tt)*] $($rest:tt)*
    ) => {
        batch!(@number $whole [$($numbers)*] [$($done)* {
            [+ $name] [+ $number + "::" + $travels_as + "[]"] [$($expression)* + " as " + $name] $type $value
        }] $($rest)*)
    };

    // All are numbered: writes the lists.
    (
        @number { $rows:tt ($row:pat) [$($parameter:expr),*] [$($written:literal)*] { $($sql:tt)* } } $numbers:tt
        [$({ $name:tt $array:tt $expression:tt $type:tt $value:expr })+]
    ) => {
        batch!(@sql [] {
            [$([+ $written])*] [$([+ "new." + $written])*] [$($expression)+] [$($array)+] [$($name)+]
            [
                $($parameter,)*
                $($crate::store::batch::column::<batch!(@type $type), _>($rows.map(|$row| $value)) as _,)+
            ]
        } $($sql)*)
    };

    // Joins the pieces of the statement.
    (@sql [$($text:tt)*] $lists:tt $piece:literal $($rest:tt)*) => {
        batch!(@sql [$($text)* + $piece] $lists $($rest)*)
    };
    (@sql [$($text:tt)*] $lists:tt [[$($first:tt)*] $([$($item:tt)*])*] $($rest:tt)*) => {
        batch!(@sql [$($text)* $($first)* $(+ ", " $($item)*)*] $lists $($rest)*)
    };
    (@sql $text:tt { $columns:tt $($lists:tt)* } COLUMNS $($rest:tt)*) => {
        batch!(@sql $text { $columns $($lists)* } $columns $($rest)*)
    };
    (@sql $text:tt { $columns:tt $values:tt $($lists:tt)* } VALUES $($rest:tt)*) => {
        batch!(@sql $text { $columns $values $($lists)* } $values $($rest)*)
    };
    (@sql $text:tt { $columns:tt $values:tt $expressions:tt $arrays:tt $names:tt $bound:tt } ROWS $($rest:tt)*) => {
        batch!(@sql $text { $columns $values $expressions $arrays $names $bound }
            "(select " $expressions " from unnest(" $arrays ") as given(" $names ")) as new" $($rest)*)
    };
    (@sql [$($text:tt)*] { $columns:tt $values:tt $expressions:tt $arrays:tt $names:tt [$($bound:tt)*] }) => {
        sqlx::query!("" $($text)*, $($bound)*)
    };

    (@type "bool") => { bool };
    (@type "bytea") => { Vec<u8> };
    (@type "float8") => { f64 };
    (@type "int4") => { i32 };
    (@type "int8") => { i64 };
    (@type "int8[]") => { Vec<i64> };
    (@type "interval") => { $crate::store::types::Interval };
    (@type "jsonb") => { sqlx::types::JsonValue };
    (@type "state") => { sluice_model::State };
    (@type "text") => { String };
    (@type "text[]") => { Vec<String> };
    (@type "timestamptz") => { $crate::store::types::Timestamp };
}

pub(super) use batch;

/// What a batch can write into a column.
pub(super) trait Value {
    /// Stands for the column's type.
    type Column;
    type Bound;

    fn bound(self) -> Self::Bound;
}

/// Compiles only if the values suit a column of this type.
pub(super) fn column<Column, V>(values: impl Iterator<Item = V>) -> Vec<V::Bound>
where
    V: Value<Column = Column>,
{
    values.map(Value::bound).collect()
}

macro_rules! values {
    ($([$($generics:tt)*] $value:ty => $column:ty, $bound:ty, $convert:expr;)*) => {$(
        impl<$($generics)*> Value for $value {
            type Column = $column;
            type Bound = $bound;

            fn bound(self) -> $bound {
                let convert: fn(Self) -> $bound = $convert;
                convert(self)
            }
        }
    )*};
}

values! {
    [] bool => bool, bool, |it| it;
    [] f64 => f64, f64, |it| it;
    [] i32 => i32, i32, |it| it;
    [] u32 => i32, i32, |it| it.try_into().unwrap_or(i32::MAX);
    [] i64 => i64, i64, |it| it;
    [] usize => i64, i64, |it| it.try_into().unwrap_or(i64::MAX);
    [] JobId => i64, i64, |it| it.0;
    [] &str => String, Self, |it| it;
    [] String => String, Self, |it| it;
    [] &[u8] => Vec<u8>, Self, |it| it;
    [] Vec<u8> => Vec<u8>, Self, |it| it;
    [] Vec<&str> => Vec<String>, String, array_literal;
    [] Vec<i64> => Vec<i64>, String, |it| array_literal(it.iter().map(i64::to_string));
    [] State => State, &'static str, State::as_str;
    [] Timestamp => Timestamp, Timestamp, |it| it;
    [] Time => Timestamp, Timestamp, Into::into;
    [] Duration => Interval, Interval, Into::into;
    [T] Json<T> => JsonValue, Self, |it| it;
    [V: Value] Option<V> => V::Column, Option<V::Bound>, |it| it.map(V::bound);
}

/// Postgres' text for an array. Each item is quoted, so it may hold any character.
fn array_literal(items: impl IntoIterator<Item: AsRef<str>>) -> String {
    let mut literal = String::from("{");
    for (index, item) in items.into_iter().enumerate() {
        literal.push_str(if index == 0 { "\"" } else { ",\"" });
        for character in item.as_ref().chars() {
            if matches!(character, '"' | '\\') {
                literal.push('\\');
            }
            literal.push(character);
        }
        literal.push('"');
    }
    literal + "}"
}

pub(super) struct Batch<Q> {
    pub(super) rows: usize,
    pub(super) query: Q,
}

/// A batch that returns nothing.
pub(super) type Statement = Batch<Query<'static, Postgres, PgArguments>>;

impl Statement {
    /// Fails with [`Error::Conflict`] unless it writes exactly one row for each of its own.
    pub(super) async fn write_each(self, db: &mut PgConnection) -> Result<()> {
        let rows = self.rows as u64;
        match self.write_any(db).await? == rows {
            true => Ok(()),
            false => Err(Error::Conflict),
        }
    }

    /// Returns how many rows it wrote. An empty batch is not sent.
    pub(super) async fn write_any(self, db: impl PgExecutor<'_>) -> sqlx::Result<u64> {
        if self.rows == 0 {
            return Ok(0);
        }
        Ok(self.query.execute(db).await?.rows_affected())
    }
}

pub(super) async fn write_all(db: &mut PgConnection, statements: Vec<Statement>) -> Result<()> {
    for statement in statements {
        statement.write_each(db).await?;
    }
    Ok(())
}

/// Writes all the rows but those that Postgres refuses, which it finds by halving, and returns.
pub(super) async fn write_sparing<'a, Row>(
    db: &mut PgConnection,
    rows: &'a [Row],
    statements: impl Fn(&'a [Row]) -> Vec<Statement>,
) -> Result<Vec<(&'a Row, Error)>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_of_a_list_stays_one_item_whatever_it_holds() {
        assert_eq!(Vec::<&str>::new().bound(), "{}");
        let odd = vec!["a,b", "", "NULL", r#"","#, r"{\}"];
        assert_eq!(odd.bound(), r#"{"a,b","","NULL","\",","{\\}"}"#);
        assert_eq!(vec![-1_i64, 7].bound(), r#"{"-1","7"}"#);
    }
}
