//! Which of users' names and paths are safe to use.

use std::path::{Component, Path, PathBuf};

/// What comes before the first `at`, and what comes after it if there is one.
pub(crate) fn split(text: &str, at: char) -> (&str, Option<&str>) {
    text.split_once(at)
        .map_or((text, None), |(head, tail)| (head, Some(tail)))
}

/// Safe as a file name, a host name in a hosts file, and an argument.
pub(crate) fn is_word(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

pub(crate) fn is_variable(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| matches!(byte, b' '..=b'~') && byte != b'=')
}

pub(crate) fn stays_inside(path: &Path) -> bool {
    let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    path.components().all(plain) && !path.as_os_str().as_encoded_bytes().contains(&0)
}

/// The widest of `roots` that holds `path`, and the rest of the path.
pub(crate) fn under<'a>(path: &'a Path, roots: &'a [PathBuf]) -> Option<(&'a Path, &'a Path)> {
    let roots = roots.iter().filter(|root| root.is_absolute());
    roots
        .filter_map(|root| Some((root.as_path(), path.strip_prefix(root).ok()?)))
        .filter(|(_, rest)| stays_inside(rest))
        .min_by_key(|(root, _)| root.components().count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allow_lists_match_whole_components_and_no_parents() {
        let roots = ["/data".into()];
        assert!(under(Path::new("/data/a"), &roots).is_some());
        for path in ["/database", "/data/../etc", "data/a", "/"] {
            assert_eq!(under(Path::new(path), &roots), None, "{path}");
        }
    }
}
