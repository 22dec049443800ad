//! Label selectors as kubectl takes them.

use sluice_model::{LabelSelector, Operator, Requirement};
use tonic::Status;

use super::errors::invalid;

pub(super) const LONGEST: usize = 4096;
/// Each is a clause for Postgres to plan, and to try on every row.
const MOST_TESTS: usize = 64;

/// Empty is absent.
pub(super) fn checked(field: &str, text: &str) -> Result<Option<LabelSelector>, Status> {
    if text.is_empty() {
        return Ok(None);
    }
    let selector = parse(text).filter(|selector| selector.0.len() <= MOST_TESTS);
    selector.map(Some).ok_or_else(|| {
        invalid(
            field,
            format_args!(
                "must be a label selector of at most {LONGEST} bytes and {MOST_TESTS} tests, \
                 such as \"team=a,size in (s,m)\""
            ),
        )
    })
}

/// Absent unless it is a selector of at least one test.
pub(super) fn parse(text: &str) -> Option<LabelSelector> {
    if text.len() > LONGEST || text.contains(char::is_control) {
        return None;
    }
    let mut in_set = false;
    let parts = text.split(move |c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    let tests = parts.map(|part| requirement(part.trim()));
    tests.collect::<Option<_>>().map(LabelSelector)
}

fn requirement(text: &str) -> Option<Requirement> {
    let signs = [
        ("!=", Operator::NotIn),
        ("==", Operator::In),
        ("=", Operator::In),
    ];
    let mut signs = signs.into_iter();
    let comparison = signs.find_map(|(sign, operator)| Some((text.split_once(sign)?, operator)));
    let (key, operator, values) = if let Some((head, set)) = text.split_once('(') {
        let values = set.strip_suffix(')')?.split(',').collect();
        match head
            .trim()
            .split_once(' ')
            .map(|(key, word)| (key, word.trim()))?
        {
            (key, "in") => (key, Operator::In, values),
            (key, "notin") => (key, Operator::NotIn, values),
            _ => return None,
        }
    } else if let Some(((key, value), operator)) = comparison {
        (key, operator, vec![value])
    } else if let Some(key) = text.strip_prefix('!') {
        (key, Operator::DoesNotExist, Vec::new())
    } else {
        (text, Operator::Exists, Vec::new())
    };
    let made_of = |text: &str, signs: &str| {
        (text.chars()).all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
    };
    let key = key.trim();
    let values: Vec<String> = values.into_iter().map(|it| it.trim().into()).collect();
    let is_good =
        !key.is_empty() && made_of(key, "-_./") && values.iter().all(|it| made_of(it, "-_."));
    is_good.then(|| Requirement {
        key: key.into(),
        operator,
        values,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_test_is_read() {
        let labels = [("a.io/rack", "r1"), ("gpu", "h100")].map(|(k, v)| (k.into(), v.into()));
        let matches = |text| parse(text).unwrap().matches(&labels.clone().into());
        assert!(matches(
            "a.io/rack = r1, gpu in (a100, h100),!spot,gpu,x!=y,gpu==h100"
        ));
        for text in ["gpu notin (a100,h100)", "!gpu", "spot", "gpu!=h100", "gpu="] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_selector_is_refused() {
        for text in [
            "", " ", "a,", "=b", "a=b=c", "a in (b", "a on (b)", "in (b)", "a b", "!",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn fuzz_selectors() {
        let print = |Requirement {
                         key,
                         operator,
                         values,
                     }: &Requirement| match operator {
            Operator::In => format!("{key} in ({})", values.join(",")),
            Operator::NotIn => format!("{key} notin ({})", values.join(",")),
            Operator::DoesNotExist => format!("!{key}"),
            _ => key.to_string(),
        };
        sluice_fuzz::text(
            &["a.io/b = 1, c in (d, e),!f,g,h!=i,j notin (k)"],
            move |text| {
                let Some(selector) = parse(text) else {
                    return false;
                };
                let again = Vec::from_iter(selector.0.iter().map(print)).join(",");
                assert!(again.len() > LONGEST || parse(&again) == Some(selector));
                true
            },
        );
    }
}
