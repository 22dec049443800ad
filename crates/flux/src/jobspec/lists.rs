//! Flux's compact lists: of ids (RFC 22), as in `0-3,7`, and of hosts (RFC 29), as in `node[01-04]`.

use std::ops::RangeInclusive;

/// As long as a DNS name may be.
const LONGEST_NAME: usize = 253;

pub(super) fn idset(text: &str) -> Result<Vec<RangeInclusive<u64>>, String> {
    let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
    let items = bare.unwrap_or(text).split_terminator(',');
    items.map(range).collect()
}

fn range(item: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected numbers and rising ranges, as in 1-4,7".into()),
    }
}

/// One name, or several that differ by a number.
pub(super) enum Hosts<'a> {
    One(&'a str),
    Numbered {
        prefix: &'a str,
        numbers: RangeInclusive<u64>,
        width: usize,
        suffix: &'a str,
    },
}

impl Hosts<'_> {
    pub(super) fn count(&self) -> u64 {
        match self {
            Self::One(_) => 1,
            Self::Numbered { numbers, .. } => (numbers.end() - numbers.start()).saturating_add(1),
        }
    }

    pub(super) fn expand_into(self, names: &mut Vec<String>) {
        match self {
            Self::One(name) => names.push(name.to_owned()),
            Self::Numbered {
                prefix,
                numbers,
                width,
                suffix,
            } => names.extend(numbers.map(|number| format!("{prefix}{number:0width$}{suffix}"))),
        }
    }
}

pub(super) fn hostlist(text: &str) -> Result<Vec<Hosts<'_>>, String> {
    let mut within_brackets = false;
    let expressions = text.split(|c| {
        within_brackets = c == '[' || (within_brackets && c != ']');
        c == ',' && !within_brackets
    });
    let mut hosts = Vec::new();
    for expression in expressions.map(str::trim).filter(|e| !e.is_empty()) {
        add_expression(expression, &mut hosts)?;
    }
    Ok(hosts)
}

fn add_expression<'a>(expression: &'a str, hosts: &mut Vec<Hosts<'a>>) -> Result<(), String> {
    if !expression.contains(['[', ']']) {
        hosts.push(Hosts::One(expression));
        return Ok(());
    }
    let parts = expression.split_once('[').and_then(|(prefix, rest)| {
        let (ids, suffix) = rest.split_once(']')?;
        (!prefix.contains(']') && !suffix.contains(['[', ']'])).then_some((prefix, ids, suffix))
    });
    let (prefix, ids, suffix) = parts.ok_or("expected one pair of brackets, as in node[01-04]")?;
    // The first id's leading zeros pad the whole list, unless a later one has its own.
    let list_width = padding(ids).unwrap_or(0);
    for item in ids.split(',') {
        let width = padding(item).unwrap_or(list_width);
        if prefix.len() + width + suffix.len() > LONGEST_NAME {
            return Err(format!("a name is longer than {LONGEST_NAME} bytes"));
        }
        hosts.push(Hosts::Numbered {
            prefix,
            numbers: range(item)?,
            width,
            suffix,
        });
    }
    Ok(())
}

fn padding(ids: &str) -> Option<usize> {
    let first = ids.split([',', '-']).next()?.trim();
    (first.len() > 1 && first.starts_with('0')).then_some(first.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let mut names = Vec::new();
        for hosts in hostlist(text)? {
            hosts.expand_into(&mut names);
        }
        Ok(names.join(" "))
    }

    #[test]
    fn host_lists_keep_their_padding_and_suffixes() {
        for (list, names) in [
            ("", ""),
            ("a, b", "a b"),
            ("n[08-10],gpu[9-10]-ib", "n08 n09 n10 gpu9-ib gpu10-ib"),
            ("n[007,12]", "n007 n012"),
            ("n[12,03]", "n12 n03"),
        ] {
            assert_eq!(expand(list).unwrap(), names);
        }
    }

    #[test]
    fn a_malformed_host_list_says_what_was_expected() {
        for list in ["n[1-2", "n1]", "r[1-2]n[1-2]"] {
            assert!(expand(list).unwrap_err().contains("one pair of brackets"));
        }
        for list in ["n[4-1]", "n[]", "n[a]"] {
            assert!(expand(list).unwrap_err().contains("rising ranges"));
        }
    }
}
