//! Which jobs count as alike.

use sluice_model::{Fingerprint, SimilarityKey};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The label of the similarity key whose id is a job's [`program`].
const SAME_PROGRAM: &str = "the same image and command";
/// Kubernetes ends a generated name with five of these.
const SUFFIX_LETTERS: &str = "bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;

/// A hash of what a pod runs: its containers' images, commands and arguments, in order.
pub fn program<'a>(words: impl IntoIterator<Item = &'a str>) -> Fingerprint {
    let add = |hash, word: &str| xxh3_64_with_seed(word.as_bytes(), hash);
    Fingerprint(words.into_iter().fold(xxh3_64(b"program"), add))
}

/// A job's similarity keys, closest first. Its `family` is the name of its CronJob or array, or else
/// the [`stem`] of its own name.
pub fn similarity_keys(
    family: &str,
    program: Option<Fingerprint>,
    submitter: &str,
) -> Vec<SimilarityKey> {
    let hash = |kind: &[u8], text: &str| xxh3_64_with_seed(text.as_bytes(), xxh3_64(kind));
    let mut similarity_keys = Vec::with_capacity(SimilarityKey::MOST);
    let mut add = |id, label: &str| {
        let (id, label) = (Fingerprint(id), label.into());
        similarity_keys.push(SimilarityKey { id, label });
    };
    if !family.is_empty() {
        if let Some(program) = program {
            add(hash(&program.0.to_le_bytes(), family), family);
        }
        add(hash(b"family", family), family);
    }
    if let Some(program) = program {
        add(program.0, SAME_PROGRAM);
    }
    // Kubernetes' own controllers create work for everybody.
    let is_shared = submitter.starts_with("system:serviceaccount:kube-system:")
        || submitter == "system:kube-controller-manager";
    if !submitter.is_empty() && !is_shared {
        add(hash(b"submitter", submitter), &format!("user {submitter}"));
    }
    similarity_keys
}

/// The program that was given to [`similarity_keys`].
pub fn program_of(similarity_keys: &[SimilarityKey]) -> Option<Fingerprint> {
    let found = similarity_keys
        .iter()
        .find(|key| &*key.label == SAME_PROGRAM);
    found.map(|key| key.id)
}

/// A name without its numbers and generated parts, so `train-17-x7k2q` gives `train`. It may be
/// empty.
pub fn stem(name: &str) -> String {
    let is_suffix = |text: &str| text.chars().all(|c| SUFFIX_LETTERS.contains(c));
    let is_generated = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let is_hex = word.bytes().all(|it| it.is_ascii_hexdigit());
        digits == word.len()
            || (word.len() >= SUFFIX_LENGTH && (is_hex || is_suffix(word)))
            || (word.len() == 4 && is_hex && digits > 0)
    };
    let mut words = Vec::from_iter(name.split(['-', '.', '_']));
    // A `generateName` need not end with a hyphen.
    if let Some(last) = words.last_mut().filter(|last| !is_generated(last))
        && let Some(at) = last.len().checked_sub(SUFFIX_LENGTH)
        && let Some((start, end)) = last.split_at_checked(at)
        && is_suffix(end)
    {
        *last = start;
    }
    words.retain(|word| !is_generated(word));
    if let Some(last) = words.last_mut() {
        *last = last.trim_end_matches(|c: char| c.is_ascii_digit());
    }
    words.join("-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stem_has_nothing_that_is_one_jobs_own() {
        for (name, expected) in [
            ("nightly-etl", "nightly-etl"),
            ("nightly-etl-29312345", "nightly-etl"),
            ("train-17-x7k2q", "train"),
            ("trainx7k2q", "train"),
            ("flow-bzzkq-align-1234567", "flow-align"),
            ("s3-sync-2026-01-05", "s3-sync"),
            ("job17", "job"),
            ("run-0b9e4c1a-77f2-4e0d-9c3b-5a1f0e6d2c48", "run"),
            ("12345", ""),
            ("éééé", "éééé"),
        ] {
            assert_eq!(stem(name), expected, "{name}");
        }
    }

    #[test]
    fn a_changed_command_keeps_the_family_and_the_submitter() {
        let of = |command| similarity_keys("etl", Some(program(["image", command])), "alice");
        let (old, new) = (of("load"), of("reload"));
        let shared = Vec::from_iter(old.iter().zip(&new).map(|(old, new)| old == new));
        assert_eq!(shared, [false, true, false, true]);
        assert_eq!(program_of(&old), Some(program(["image", "load"])));
        let controller = "system:serviceaccount:kube-system:cronjob-controller";
        assert_eq!(similarity_keys("", None, controller), []);
    }
}
