//! Positions in the log of transitions, and the tokens that name them.

use sha2::{Digest, Sha256};

use crate::store::LogKey;

/// How far a watcher has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cursor {
    /// Everything before this has been dealt with.
    pub(super) next: LogKey,
    /// Nothing that the watcher is owed is older, in milliseconds by the database's clock.
    pub(super) since: i64,
}

impl Cursor {
    /// Never goes back.
    pub(super) fn advance(&mut self, next: LogKey, since: i64) {
        self.next = self.next.max(next);
        self.since = self.since.max(since);
    }

    /// The checksum catches mistakes. A token grants nothing, so it needs no signature.
    pub(super) fn token(self) -> String {
        let Self { next, since } = self;
        let fields = format!(
            "{:x}-{:x}-{:x}-{since:x}",
            next.position, next.job_id, next.step
        );
        let digest = Sha256::digest(&fields);
        let checksum = (digest.iter().take(4)).fold(0, |sum, &byte| sum << 8 | u32::from(byte));
        format!("{fields}-{checksum:08x}")
    }

    pub(super) fn parse(token: &str) -> Option<Self> {
        let mut fields = token.split('-');
        let mut field = || i64::from_str_radix(fields.next()?, 16).ok();
        let cursor = Self {
            next: LogKey {
                position: field()?,
                job_id: field()?,
                step: field()?.try_into().ok()?,
            },
            since: field()?,
        };
        (cursor.token() == token).then_some(cursor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CURSOR: Cursor = Cursor {
        next: LogKey {
            position: 1 << 40,
            job_id: 77,
            step: 3,
        },
        since: 1_800_000_000_000,
    };

    #[test]
    fn a_token_is_read_back_unless_it_was_altered() {
        let token = CURSOR.token();
        assert_eq!(Cursor::parse(&token), Some(CURSOR));
        let (cut, moved) = (&token[..token.len() - 1], token.replace("-4d-", "-4e-"));
        for bad in ["", "€", "1-1-1-1", cut, &moved, &format!("{token}-0")] {
            assert_eq!(Cursor::parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_replica_that_has_seen_less_does_not_take_a_cursor_back() {
        let mut cursor = CURSOR;
        cursor.advance(LogKey::start_of(5), 9);
        assert_eq!(cursor, CURSOR);
    }

    #[test]
    fn fuzz_tokens() {
        sluice_fuzz::text(&[CURSOR.token()], |token| {
            let is_unaltered = |cursor: &Cursor| assert_eq!(*cursor, CURSOR);
            Cursor::parse(token).inspect(is_unaltered).is_some()
        });
    }
}
