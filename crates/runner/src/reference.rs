//! Registry references, and which credentials apply to them.

use std::fmt;

use crate::names::{is_word, split};

const DOCKER_HUB: &str = "docker.io";

/// An image in a registry, with Docker's defaults filled in.
#[derive(Debug, PartialEq)]
pub(crate) struct Reference {
    pub(crate) registry: String,
    repository: String,
    /// `:tag` or `@digest`.
    version: String,
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, digest) = split(text, '@');
        let (registry, rest) = match name.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (DOCKER_HUB, name),
        };
        let (repository, tag) = split(rest, ':');
        let valid = text.len() <= 1024
            && registry.split(':').all(is_word)
            && repository.split('/').all(is_word)
            && tag.is_none_or(is_word)
            && digest.is_none_or(|digest| digest.split(':').all(is_word));
        let registry = canonical(registry);
        let official = registry == DOCKER_HUB && !repository.contains('/');
        valid.then(|| Self {
            registry: registry.to_owned(),
            repository: format!("{}{repository}", if official { "library/" } else { "" }),
            version: match digest {
                Some(digest) => format!("@{digest}"),
                None => format!(":{}", tag.unwrap_or("latest")),
            },
        })
    }

    /// Whether a Docker configuration's entry with this key is meant for the image.
    pub(crate) fn is_covered_by(&self, key: &str) -> bool {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        let (host, path) = split(key.trim_end_matches('/'), '/');
        let same_host = match host.strip_prefix("*.") {
            Some(domain) => split(&self.registry, '.').1 == Some(domain),
            None => canonical(host) == self.registry,
        };
        let covers = |path| format!("{}/", self.repository).starts_with(&format!("{path}/"));
        same_host && path.is_none_or(|path| matches!(path, "v1" | "v2") || covers(path))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}", self.registry, self.repository, self.version)
    }
}

fn canonical(host: &str) -> &str {
    match host {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_filled_in_and_a_digest_beats_a_tag() {
        for (text, whole) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("team/app:1", "docker.io/team/app:1"),
            ("localhost:5000/app", "localhost:5000/app:latest"),
            ("r.example/a/b:1@sha256:ab", "r.example/a/b@sha256:ab"),
        ] {
            assert_eq!(Reference::parse(text).unwrap().to_string(), whole);
        }
    }

    #[test]
    fn options_schemes_and_paths_are_not_references() {
        for text in [
            "",
            "--help",
            "oras://a/b",
            "../a.sif",
            "a b",
            "a/../b",
            "a:",
        ] {
            assert_eq!(Reference::parse(text), None, "{text}");
        }
    }

    #[test]
    fn credentials_go_only_to_their_registry_and_path() {
        let image = Reference::parse("eu.r.example/team/app").unwrap();
        for key in [
            "eu.r.example",
            "https://eu.r.example/v2/",
            "*.r.example",
            "eu.r.example/team",
        ] {
            assert!(image.is_covered_by(key), "{key}");
        }
        for key in [
            "r.example",
            "eu.r.example:5000",
            "*.example",
            "eu.r.example/tea",
        ] {
            assert!(!image.is_covered_by(key), "{key}");
        }
        assert!(
            Reference::parse("app")
                .unwrap()
                .is_covered_by("https://index.docker.io/v1/")
        );
    }

    #[test]
    fn fuzz_references() {
        let samples = ["busybox", "localhost:5000/a/b:1.2", "r.example/a@sha256:ab"];
        sluice_fuzz::text(&samples, |text| {
            let Some(image) = Reference::parse(text) else {
                return false;
            };
            let whole = image.to_string();
            assert!(!whole.contains("/../") && !whole.starts_with('-'));
            assert!(image.is_covered_by(&image.registry));
            image.is_covered_by(text);
            assert!(whole.len() > 1024 || Reference::parse(&whole) == Some(image));
            true
        });
    }
}
