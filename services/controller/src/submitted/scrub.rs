//! Taking a manifest's `env` values out of a message that may quote them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::render::Work;

const HIDDEN: &str = "[hidden]";
/// A shorter value, such as `1` or `on`, is hidden only where it stands as a word.
const SHORTEST_DISTINCTIVE: usize = 4;

pub(super) fn scrub(work: &Work, message: &str) -> String {
    let mut hidden = vec![false; message.len()];
    for value in quotable_values(work) {
        for (start, _) in message.match_indices(&value) {
            let end = start + value.len();
            let is_in_word = message[..start].ends_with(char::is_alphanumeric)
                || message[end..].starts_with(char::is_alphanumeric);
            if value.len() >= SHORTEST_DISTINCTIVE || !is_in_word {
                hidden[start..end].fill(true);
            }
        }
    }
    let mut scrubbed = String::new();
    for (at, character) in message.char_indices() {
        if !hidden[at] {
            scrubbed.push(character);
        } else if at == 0 || !hidden[at - 1] {
            scrubbed.push_str(HIDDEN);
        }
    }
    scrubbed
}

/// Each value as it is, and as Go writes it in quotes and in JSON.
fn quotable_values(work: &Work) -> BTreeSet<String> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let specs = work
        .parts
        .iter()
        .map(|it| &work.pod_of(&it.written)["spec"]);
    let containers =
        specs.flat_map(|spec| items(&spec["initContainers"]).chain(items(&spec["containers"])));
    let entries = containers.flat_map(|container| items(&container["env"]));
    let mut forms = BTreeSet::new();
    for value in entries.filter_map(|entry| entry["value"].as_str()) {
        let quoted = Value::from(value).to_string();
        let quoted = &quoted[1..quoted.len() - 1];
        let in_json = ['<', '>', '&'].iter().fold(quoted.to_owned(), |text, c| {
            text.replace(*c, &format!("\\u{:04x}", u32::from(*c)))
        });
        forms.extend([value.trim().to_owned(), quoted.to_owned(), in_json]);
    }
    forms.remove("");
    forms
}
