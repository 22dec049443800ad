//! Conversions between the model and its messages. Each module is named after its `.proto` file.

use std::time::Duration;

use crate::Invalid;

/// Pairs a model enum with a protobuf enum whose variants have the same names.
macro_rules! enumeration {
    ($model:ty, $wire:ty, [$($variant:ident),* $(,)?]) => {
        impl From<$model> for $wire {
            fn from(value: $model) -> Self {
                match value {
                    $(<$model>::$variant => Self::$variant,)*
                }
            }
        }

        impl $wire {
            /// Reads the number that `field` holds.
            pub fn read(field: &str, number: i32) -> Result<$model, $crate::Invalid> {
                match Self::try_from(number) {
                    $(Ok(Self::$variant) => Ok(<$model>::$variant),)*
                    Ok(Self::Unspecified) | Err(_) => Err($crate::convert::unknown(field, number)),
                }
            }
        }
    };
}

mod constraints;
mod inventory;
mod job;
mod planning;
mod reason;
mod resources;
mod spec;
mod tenants;
#[cfg(test)]
mod tests;
mod workload;

fn unknown(field: &str, number: i32) -> Invalid {
    match number {
        0 => Invalid::new(field, "is unspecified"),
        _ => Invalid::new(
            field,
            format!("{number} is not a value that this version knows"),
        ),
    }
}

fn read<W, M: TryFrom<W, Error = Invalid>>(field: &str, message: W) -> Result<M, Invalid> {
    M::try_from(message).map_err(|invalid| invalid.within(field))
}

fn required<W, M>(field: &str, message: Option<W>) -> Result<M, Invalid>
where
    M: TryFrom<W, Error = Invalid>,
{
    read(field, message.ok_or_else(|| Invalid::missing(field))?)
}

fn optional<W, M>(field: &str, message: Option<W>) -> Result<Option<M>, Invalid>
where
    M: TryFrom<W, Error = Invalid>,
{
    message.map(|message| read(field, message)).transpose()
}

fn repeated<W, M>(field: &str, messages: Vec<W>) -> Result<Vec<M>, Invalid>
where
    M: TryFrom<W, Error = Invalid>,
{
    let read_one = |(index, message)| {
        M::try_from(message).map_err(|invalid| invalid.within(&format!("{field}[{index}]")))
    };
    messages.into_iter().enumerate().map(read_one).collect()
}

fn messages<'a, M, W: From<&'a M>>(values: &'a [M]) -> Vec<W> {
    values.iter().map(W::from).collect()
}

fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}
