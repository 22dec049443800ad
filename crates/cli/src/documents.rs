//! Kubernetes objects from a file of YAML or JSON, read as kubectl reads them.

use std::{fmt::Display, io::Read};

use anyhow::{anyhow, ensure};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};
use sluice_input::printable;

const MOST_BYTES: u64 = 256 << 20;
const LONGEST_PROBLEM: usize = 400;

pub(crate) struct Document {
    pub(crate) value: Value,
    /// Counts from 1, leaving out those that are blank.
    pub(crate) number: usize,
    /// Where it begins, or the list that holds it.
    pub(crate) line: u64,
    /// Its index, if it is one of a list's items.
    pub(crate) item: Option<usize>,
}

pub(crate) fn read(source: impl Read) -> anyhow::Result<Vec<Document>> {
    let text = text(source)?;
    let mut documents = Vec::new();
    for ((line, mut value), number) in parse(&text)?.into_iter().zip(1..) {
        drop_idle_points(&mut value);
        let document = |item, value| Document {
            value,
            number,
            line,
            item,
        };
        match items(value) {
            Ok(items) => {
                let items = items.into_iter().enumerate();
                documents.extend(items.map(|(index, item)| document(Some(index), item)));
            }
            Err(value) if value["kind"].is_string() => documents.push(document(None, value)),
            Err(value) => match slip(&text) {
                Some(slip) => anyhow::bail!("document {number} has no kind; {slip}"),
                None => documents.push(document(None, value)),
            },
        }
    }
    Ok(documents)
}

fn text(source: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    (sluice_input::decode(source)?.take(MOST_BYTES + 1)).read_to_end(&mut bytes)?;
    let most = MOST_BYTES >> 20;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "it is larger than {most} MiB"
    );
    let text = String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = good.split(|byte| *byte == b'\n').count();
        anyhow!("line {line} is not UTF-8: save the file as UTF-8")
    })?;
    // Files that were joined with `cat` keep their byte-order marks.
    Ok(text.replace("\n\u{feff}", "\n"))
}

/// Each document that is not blank, after its first line.
fn parse(text: &str) -> anyhow::Result<Vec<(u64, Value)>> {
    let looks_like_json = text.trim_start().starts_with(['{', '[']);
    if let Some(Ok(documents)) = looks_like_json.then(|| json(text)) {
        return Ok(documents);
    }
    let options = serde_saphyr::options! {
        with_snippet: false,
        // To Kubernetes, `defaultMode: 0644` is octal.
        legacy_octal_numbers: true,
        // The defaults suit a configuration file. Those that bound what aliases can make are kept.
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: 50_000_000,
            max_nodes: 20_000_000,
            max_total_scalar_bytes: 1 << 30,
            max_aliases: 1_000_000,
            max_anchors: 1_000_000,
            max_merge_keys: 1_000_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Spanned<Value>> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| diagnosed(error.render_with_formatter(&UserMessageFormatter), text))?;
    let documents = documents.into_iter().filter(|it| !it.value.is_null());
    Ok(Vec::from_iter(
        documents.map(|it| (it.referenced.line(), it.value)),
    ))
}

/// Values may follow one another, as `jq` prints them.
fn json(text: &str) -> serde_json::Result<Vec<(u64, Value)>> {
    let newlines = |part: &str| part.matches('\n').count() as u64;
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let (mut documents, mut line, mut start) = (Vec::new(), 1, 0);
    while let Some(value) = values.next().transpose()? {
        let span = text.get(start..values.byte_offset()).unwrap_or_default();
        documents.push((line + newlines(span) - newlines(span.trim_start()), value));
        (line, start) = (line + newlines(span), values.byte_offset());
    }
    Ok(documents)
}

/// To kubectl, `3.0` is the whole number 3.
fn drop_idle_points(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_idle_points),
        Value::Object(fields) => fields.values_mut().for_each(drop_idle_points),
        Value::Number(number) if number.is_f64() => {
            let whole = number
                .as_f64()
                .and_then(|it| it.to_string().parse::<i64>().ok());
            if let Some(whole) = whole {
                *value = whole.into();
            }
        }
        _ => {}
    }
}

/// What a list holds, or else the value back.
fn items(mut value: Value) -> Result<Vec<Value>, Value> {
    let kind = value["kind"]
        .as_str()
        .and_then(|it| it.strip_suffix("List"));
    let (kind, version) = (kind.map(str::to_owned), value["apiVersion"].clone());
    let mut items = match (&kind, &mut value) {
        (_, Value::Array(items)) => std::mem::take(items),
        (Some(_), Value::Object(list)) => match list.get_mut("items") {
            Some(Value::Array(items)) => std::mem::take(items),
            Some(Value::Null) | None => Vec::new(),
            Some(_) => return Err(value),
        },
        _ => return Err(value),
    };
    // The items of a PodList do not repeat their kind.
    if let Some(kind) = kind.filter(|kind| !kind.is_empty()) {
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.entry("kind").or_insert_with(|| kind.as_str().into());
            item.entry("apiVersion").or_insert_with(|| version.clone());
        }
    }
    Ok(items)
}

/// A parser's complaint, with its likely cause if that is hard to see.
pub(crate) fn diagnosed(problem: impl Display, text: &str) -> anyhow::Error {
    let problem = printable(&problem.to_string(), LONGEST_PROBLEM);
    match slip(text) {
        Some(slip) => anyhow!("{problem}; {slip}"),
        None => anyhow!(problem),
    }
}

/// What copying from a web page or a chat leaves behind.
fn slip(text: &str) -> Option<String> {
    text.lines().zip(1..).find_map(|(line, number)| {
        let indent = &line[..line.len() - line.trim_start().len()];
        let slip = if line.starts_with("```") {
            "is a Markdown fence: remove it"
        } else if line.starts_with("//") {
            "is a // comment, which neither JSON nor YAML has: remove it"
        } else if indent.contains('\u{a0}') || line.contains(":\u{a0}") {
            "has a no-break space: type a plain one"
        } else {
            return None;
        };
        Some(format!("line {number} {slip}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn places(text: &str) -> Vec<(usize, u64, Option<usize>, Value)> {
        let place = |it: Document| (it.number, it.line, it.item, it.value["kind"].clone());
        read(text.as_bytes())
            .unwrap()
            .into_iter()
            .map(place)
            .collect()
    }

    #[test]
    fn blank_documents_are_passed_over_and_lists_are_opened() {
        let text = "\u{feff}# a note\r\n---\r\nkind: Pod\r\n---\r\n\r\n---\r\n# more\r\n---\r\n\
                    \u{feff}kind: JobList\r\nitems: [{}, {kind: Pod}]\r\n---\r\n";
        let expected = [
            (1, 3, None, json!("Pod")),
            (2, 9, Some(0), json!("Job")),
            (2, 9, Some(1), json!("Pod")),
        ];
        assert_eq!(places(text), expected);
    }

    #[test]
    fn json_values_may_follow_one_another() {
        let text = "\n{\"kind\":\n\t\"Pod\"}\n\n[{\"kind\": \"Job\"}]";
        let expected = [(1, 2, None, json!("Pod")), (2, 5, Some(0), json!("Job"))];
        assert_eq!(places(text), expected);
    }

    #[test]
    fn scalars_mean_what_they_do_to_kubectl() {
        let text = "mode: 0644\nhost: yes\nname: \"0644\"\ncpu: 0.5\n<<: {merged: 1.0}";
        let expected = json!({"mode": 420, "host": true, "name": "0644", "cpu": 0.5, "merged": 1});
        assert_eq!(read(text.as_bytes()).unwrap()[0].value, expected);
    }

    #[test]
    fn a_file_may_hold_thousands_of_documents() {
        assert_eq!(places(&"---\nkind: Pod\n".repeat(3000)).len(), 3000);
    }

    #[test]
    fn slips_that_are_hard_to_see_are_named() {
        for (bytes, named) in [
            ("```yaml\nkind: Pod\n```".as_bytes(), "line 1 is a Markdown"),
            ("a: b\nkind:\u{a0}Pod".as_bytes(), "line 2 has a no-break"),
            (b"// a pod\n{\n\"kind\": \"Pod\"}", "line 1 is a // comment"),
            (b"kind: Pod\n# caf\xe9\n", "line 2 is not UTF-8"),
        ] {
            let error = read(bytes).err().unwrap().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn fuzz_documents() {
        let samples = [
            "# a\n---\nkind: Pod\nmetadata: &m {mode: 0644, cpu: 1.0}\nspec:\n  <<: *m\n  a: |\n    b\n\
             ---\nkind: JobList\nitems: [{}, {kind: Pod}]\n",
            "{\"kind\":\n\t\"Pod\", \"a\": 1e3}\n\n[{\"kind\": \"Job\"}]",
        ];
        sluice_fuzz::bytes(&samples, |bytes| {
            let is_safe = |error: &anyhow::Error| assert!(!error.to_string().contains('\u{1b}'));
            read(bytes).inspect_err(is_safe).is_ok()
        });
    }
}
