//! Reading the values of Gödel's and Katalyst's keys.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::keys::quoted;

/// An annotation, else a label. As in Gödel, an empty value is no value.
pub(super) fn value<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    let places = [&meta.annotations, &meta.labels].into_iter().flatten();
    let mut values = places.filter_map(|place| Some(place.get(key)?.trim()));
    values.find(|value| !value.is_empty())
}

/// Gathers a sentence for each value that cannot be read.
pub(crate) struct Reader<'a> {
    meta: &'a ObjectMeta,
    pub(crate) problems: Vec<String>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(meta: &'a ObjectMeta) -> Self {
        let problems = Vec::new();
        Self { meta, problems }
    }

    /// `good` completes "must be".
    pub(crate) fn read<T>(
        &mut self,
        key: &str,
        good: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = value(self.meta, key)?;
        let parsed = parse(text);
        if parsed.is_none() {
            let problem = format!("{key} is {}, but must be {good}", quoted(text));
            self.problems.push(problem);
        }
        parsed
    }
}
