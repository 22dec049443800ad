//! The text in objects, on its way to a report.

/// No Kubernetes name is longer, not even a label's key with its prefix.
const LONGEST_NAME: usize = 317;

/// A name that any tenant can write, such as that in an owner reference. A real one is unchanged,
/// and any other is made short, and safe for Postgres and a terminal.
pub fn plain_name(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_NAME)].replace(char::is_control, " ")
}

/// An optional field of an object, which is empty if absent.
pub fn text<'a, T: From<&'a str>>(field: &'a Option<String>) -> T {
    field.as_deref().unwrap_or_default().into()
}
