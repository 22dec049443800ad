//! The names of queues and reservations, and pages in the order of names.

use tonic::Status;

use super::{errors::invalid, filter::page_size};

const TOKEN_PREFIX: &str = "after:";
/// Keeps a response within the 4 MiB that clients accept by default.
const PAGE_BYTES: usize = 3 << 20;

/// Kubernetes' rule for most names.
pub(super) fn checked<'a>(field: &str, name: &'a str) -> Result<&'a str, Status> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_good = name.len() <= 253
        && name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|c| plain(c) || c == '-' || c == '.');
    is_good.then_some(name).ok_or_else(|| {
        invalid(
            field,
            "must be 1 to 253 lower-case letters, digits, '-' and '.', \
             beginning and ending with a letter or digit",
        )
    })
}

/// How many of the first items fit in `room` bytes, but at least one, so that a listing gets on.
pub(super) fn fitting(sizes: impl Iterator<Item = usize>, room: usize) -> usize {
    let mut bytes = 0;
    let fitting = sizes.take_while(|size| {
        bytes += size;
        bytes <= room
    });
    fitting.count().max(1)
}

pub(super) struct Page<'a> {
    /// The name that the page before ended with.
    pub(super) after: &'a str,
    size: u16,
}

impl<'a> Page<'a> {
    pub(super) fn new(size: i32, token: &'a str) -> Result<Self, Status> {
        let name = token.strip_prefix(TOKEN_PREFIX);
        let name = name.filter(|name| !name.is_empty() && !name.contains(char::is_control));
        let after = name.or(token.is_empty().then_some("")).ok_or_else(|| {
            invalid(
                "page_token",
                "must be the next_page_token of the page before",
            )
        })?;
        let size = page_size(size)?;
        Ok(Self { after, size })
    }

    /// One row beyond the page tells whether another page follows.
    pub(super) fn rows(&self) -> i64 {
        i64::from(self.size) + 1
    }

    /// Shortens the page to as many items of these sizes as one response has room for.
    pub(super) fn fit(&mut self, sizes: impl Iterator<Item = usize>) {
        let most = fitting(sizes, PAGE_BYTES);
        self.size = self.size.min(u16::try_from(most).unwrap_or(u16::MAX));
    }

    /// Cuts `items` down to the page, and returns the token of the next.
    pub(super) fn finish<T>(&self, items: &mut Vec<T>, name: fn(&T) -> &str) -> String {
        let found = items.len();
        items.truncate(self.size.into());
        let last = items.last().filter(|_| items.len() < found);
        last.map_or_else(String::new, |last| format!("{TOKEN_PREFIX}{}", name(last)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_page_begins_after_the_last_and_a_made_up_token_is_refused() {
        let mut names = vec!["a", "b", "c"];
        let token = Page::new(2, "").unwrap().finish(&mut names, |name| name);
        let next = Page::new(2, &token).unwrap();
        assert_eq!((names, next.after), (vec!["a", "b"], "b"));
        assert_eq!(next.finish(&mut vec!["c"], |name| name), "");
        for token in ["b", "after:", "after:\0"] {
            assert!(Page::new(2, token).is_err(), "{token}");
        }
    }

    #[test]
    fn fuzz_page_tokens() {
        sluice_fuzz::text(&["after:node-1/home"], |token| {
            let Ok(page) = Page::new(1, token) else {
                return false;
            };
            let again = page.finish(&mut vec![page.after, "next"], |name| name);
            assert!(token.is_empty() || again == token);
            true
        });
    }
}
