//! Pieces of the CRDs' schemas, which are derived from the types that read and write the objects.
//!
//! Use a type here in `#[schemars(with = "...")]`, for a field whose own type has no schema.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, transform::transform_subschemas};

macro_rules! fixed_schemas {
    ($($(#[$doc:meta])* $name:ident $schema:tt)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

fixed_schemas! {
    /// An object whose fields the API server keeps without checking them.
    AnyObject {"type": "object", "x-kubernetes-preserve-unknown-fields": true}
    /// A time, as RFC 3339.
    DateTime {"type": "string", "format": "date-time"}
    /// A whole number of any size.
    Integer {"type": "integer"}
    /// A whole number or a string, as a quantity is.
    IntOrString {"x-kubernetes-int-or-string": true}
}

/// Has the API server check only the types of fields, and fill none in. That is right for another
/// project's kind: its own CRD may be installed instead, so the reader checks values for itself.
pub fn types_only(schema: &mut Schema) {
    for keyword in ["default", "minimum", "maximum"] {
        schema.remove(keyword);
    }
    let signed = match schema.get("format").and_then(|format| format.as_str()) {
        Some("uint16" | "uint32") => Some("int32"),
        Some("uint64") => Some("int64"),
        _ => None,
    };
    if let Some(format) = signed {
        schema.insert("format".into(), format.into());
    }
    transform_subschemas(&mut types_only, schema);
}
