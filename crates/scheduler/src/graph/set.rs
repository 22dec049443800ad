//! Sets of vertices, and searches of their intersections that skip 4,096 vertices at a step.

use std::ops::Range;

use smallvec::SmallVec;

use super::VertexId;

const BITS: usize = u64::BITS as usize;

#[derive(Clone, Debug, Default)]
pub(crate) struct Set {
    words: Vec<u64>,
    /// One bit for each word that is not zero.
    summary: Vec<u64>,
    len: usize,
}

fn word(words: &[u64], at: usize) -> u64 {
    words.get(at).copied().unwrap_or(0)
}

fn bit(at: usize) -> u64 {
    1 << (at % BITS)
}

impl Set {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn contains(&self, vertex: VertexId) -> bool {
        word(&self.words, vertex / BITS) & bit(vertex) != 0
    }

    pub(crate) fn set(&mut self, vertex: VertexId, present: bool) {
        if self.contains(vertex) == present {
            return;
        }
        let at = vertex / BITS;
        if at >= self.words.len() {
            self.words.resize(at + 1, 0);
            self.summary.resize(at / BITS + 1, 0);
        }
        self.words[at] ^= bit(vertex);
        if self.words[at] == 0 {
            self.summary[at / BITS] &= !bit(at);
        } else {
            self.summary[at / BITS] |= bit(at);
        }
        self.len = if present { self.len + 1 } else { self.len - 1 };
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = VertexId> {
        Filter::of(self).into_iter()
    }

    /// Applies a bitwise operation, which must map two zeros to zero.
    pub(crate) fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        let words: Vec<_> = (0..self.words.len().max(other.words.len()))
            .map(|at| operation(word(&self.words, at), word(&other.words, at)))
            .collect();
        let summarise = |chunk: &[u64]| {
            let used = chunk.iter().enumerate().filter(|&(_, &word)| word != 0);
            used.fold(0, |summary, (at, _)| summary | bit(at))
        };
        Self {
            summary: words.chunks(BITS).map(summarise).collect(),
            len: words.iter().map(|word| word.count_ones() as usize).sum(),
            words,
        }
    }
}

impl Extend<VertexId> for Set {
    fn extend<I: IntoIterator<Item = VertexId>>(&mut self, vertices: I) {
        for vertex in vertices {
            self.set(vertex, true);
        }
    }
}

impl FromIterator<VertexId> for Set {
    fn from_iter<I: IntoIterator<Item = VertexId>>(vertices: I) -> Self {
        let mut set = Self::default();
        set.extend(vertices);
        set
    }
}

/// The vertices that are in all of some sets and in none of some others.
#[derive(Clone, Debug)]
pub(crate) struct Filter<'a> {
    all: SmallVec<[&'a Set; 12]>,
    none: SmallVec<[&'a Set; 4]>,
}

impl<'a> Filter<'a> {
    pub(crate) fn of(set: &'a Set) -> Self {
        let mut all = SmallVec::new();
        all.push(set);
        let none = SmallVec::new();
        Self { all, none }
    }

    /// The same filter, able to take sets that do not live as long.
    pub(crate) fn fork(&self) -> Filter<'_> {
        Filter {
            all: SmallVec::from_slice(&self.all),
            none: SmallVec::from_slice(&self.none),
        }
    }

    pub(crate) fn and(mut self, sets: impl IntoIterator<Item = &'a Set>) -> Self {
        sets.into_iter().for_each(|set| self.all.push(set));
        self
    }

    pub(crate) fn without(mut self, set: Option<&'a Set>) -> Self {
        self.none.extend(set);
        self
    }

    fn word(&self, at: usize) -> u64 {
        let all = self.all.iter().map(|set| word(&set.words, at));
        let none = self.none.iter().map(|set| !word(&set.words, at));
        all.chain(none).fold(!0, |both, word| both & word)
    }

    fn summary(&self, at: usize) -> u64 {
        let all = self.all.iter().map(|set| word(&set.summary, at));
        all.fold(!0, |both, word| both & word)
    }

    /// No vertex at or past this one passes.
    fn end(&self) -> VertexId {
        let lengths = self.all.iter().map(|set| set.words.len());
        lengths.min().unwrap_or(0) * BITS
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first(0..VertexId::MAX).is_none()
    }

    pub(crate) fn first(&self, range: Range<VertexId>) -> Option<VertexId> {
        let end = range.end.min(self.end());
        let mut from = range.start;
        while from < end {
            let at = from / BITS;
            let words = self.summary(at / BITS) >> (at % BITS);
            if words == 0 {
                from = (at / BITS + 1) * BITS * BITS;
            } else if words & 1 == 0 {
                from = (at + words.trailing_zeros() as usize) * BITS;
            } else {
                match self.word(at) >> (from % BITS) {
                    0 => from = (at + 1) * BITS,
                    bits => {
                        return Some(from + bits.trailing_zeros() as usize).filter(|&v| v < end);
                    }
                }
            }
        }
        None
    }

    pub(crate) fn last_before(&self, end: VertexId) -> Option<VertexId> {
        let mut from = end.min(self.end()).checked_sub(1)?;
        loop {
            let at = from / BITS;
            let skipped = if self.summary(at / BITS) == 0 {
                BITS * BITS
            } else {
                match self.word(at) << (BITS - 1 - from % BITS) {
                    0 => BITS,
                    bits => return Some(from - bits.leading_zeros() as usize),
                }
            };
            from = (from - from % skipped).checked_sub(1)?;
        }
    }
}

impl<'a> IntoIterator for Filter<'a> {
    type Item = VertexId;
    type IntoIter = Members<'a>;

    fn into_iter(self) -> Members<'a> {
        Members {
            filter: self,
            next_word: 0,
            bits: 0,
        }
    }
}

pub(crate) struct Members<'a> {
    filter: Filter<'a>,
    next_word: usize,
    /// What is left of the word before `next_word`.
    bits: u64,
}

impl Iterator for Members<'_> {
    type Item = VertexId;

    fn next(&mut self) -> Option<VertexId> {
        if self.bits == 0 {
            let at = self.filter.first(self.next_word * BITS..VertexId::MAX)? / BITS;
            (self.next_word, self.bits) = (at + 1, self.filter.word(at));
        }
        let offset = self.bits.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        Some((self.next_word - 1) * BITS + offset)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_filter_finds_what_a_scan_finds(
            kept in btree_set(0..20_000usize, 0..40),
            step in 1..4usize,
            from in 0..21_000usize,
        ) {
            let sparse: Set = kept.iter().copied().collect();
            let dense: Set = (0..15_000).step_by(step).collect();
            let barred: Set = (0..20_000).step_by(5).collect();
            let filter = Filter::of(&sparse).and([&dense]).without(Some(&barred));
            let passes = |v: &usize| *v < 15_000 && v.is_multiple_of(step) && !v.is_multiple_of(5);
            let expected: Vec<_> = kept.into_iter().filter(passes).collect();

            let after = expected.iter().copied().find(|&v| v >= from);
            prop_assert_eq!(filter.first(from..VertexId::MAX), after);
            let before = expected.iter().copied().rfind(|&v| v < from);
            prop_assert_eq!(filter.last_before(from), before);
            let both = sparse.combine(&dense, |a, b| a & b).combine(&barred, |a, b| a & !b);
            prop_assert_eq!(both.len(), expected.len());
            prop_assert_eq!(&both.iter().collect::<Vec<_>>(), &expected);
            prop_assert_eq!(filter.into_iter().collect::<Vec<_>>(), expected);
        }
    }
}
