//! Checks what a request asks for, and makes and reads page tokens.

use std::time::Duration;

use sha2::{Digest, Sha256};
use sluice_model::State;
use sluice_proto::v1::{JobState, ListJobsRequest};
use tonic::Status;

use super::{errors::invalid, selector};
use crate::store::{JobFilter, Timestamp};

const DEFAULT_PAGE: u16 = 100;
const LARGEST_PAGE: u16 = 1000;
pub(super) const LONGEST_SPAN: Duration = Duration::from_hours(3650 * 24);
/// Kubernetes' limits.
const LONGEST_NAMESPACE: usize = 63;
const LONGEST_NAME: usize = 253;

/// Which jobs a listing has.
pub(super) struct Filter<'a> {
    pub(super) jobs: JobFilter<'a>,
    selector_text: &'a str,
}

impl<'a> Filter<'a> {
    pub(super) fn of(request: &'a ListJobsRequest) -> Result<Self, Status> {
        let states = request.states.iter();
        let mut states = states
            .map(|&state| JobState::read("states", state).map(State::as_str))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| {
                invalid(
                    "states",
                    "must be states of a job, such as JOB_STATE_RUNNING",
                )
            })?;
        states.sort_unstable();
        states.dedup();
        let min_finish = request.min_finish_time.map(|time| {
            Timestamp::from_proto(time)
                .ok_or_else(|| invalid("min_finish_time", "must be in the years 1 to 9999"))
        });
        Ok(Self {
            jobs: JobFilter {
                namespace: namespace(&request.namespace)?,
                queue: name("queue", &request.queue)?,
                states,
                min_finish: min_finish.transpose()?,
                selector: selector::checked("label_selector", &request.label_selector)?,
            },
            selector_text: &request.label_selector,
        })
    }

    /// Holds a position, and a checksum that ties it to these filters. It grants nothing.
    pub(super) fn page_token(&self, after: i64) -> String {
        // The selector is covered by its text.
        let JobFilter {
            namespace,
            queue,
            states,
            min_finish,
            selector: _,
        } = &self.jobs;
        let (namespace, queue) = (namespace.unwrap_or_default(), queue.unwrap_or_default());
        let states = states.join(",");
        let min_finish = min_finish.map_or(u64::MAX, |time| time.micros().cast_unsigned());
        let digest = Sha256::digest(format!(
            "{after}\n{namespace}\n{queue}\n{states}\n{min_finish}\n{}",
            self.selector_text
        ));
        let checksum = digest
            .iter()
            .take(8)
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        format!("{checksum:016x}{after:x}")
    }

    fn position(&self, token: &str) -> Option<i64> {
        let after = i64::from_str_radix(token.get(16..)?, 16).ok()?;
        (self.page_token(after) == token).then_some(after)
    }
}

pub(super) fn page_size(asked: i32) -> Result<u16, Status> {
    match asked {
        ..0 => Err(invalid("page_size", "must not be negative")),
        0 => Ok(DEFAULT_PAGE),
        size => Ok(u16::try_from(size).unwrap_or(u16::MAX).min(LARGEST_PAGE)),
    }
}

pub(super) struct Page {
    /// The id that the page before ended with.
    pub(super) after: i64,
    pub(super) size: u16,
}

impl Page {
    pub(super) fn of(request: &ListJobsRequest, filter: &Filter<'_>) -> Result<Self, Status> {
        let size = page_size(request.page_size)?;
        let after = match request.page_token.as_str() {
            "" => 0,
            token => filter.position(token).ok_or_else(|| {
                invalid(
                    "page_token",
                    "must be the next_page_token of a listing with the same namespace and filters",
                )
            })?,
        };
        Ok(Self { after, size })
    }
}

/// Empty is absent.
pub(super) fn namespace(text: &str) -> Result<Option<&str>, Status> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if text.len() > LONGEST_NAMESPACE || !text.chars().all(allowed) {
        return Err(invalid(
            "namespace",
            format_args!(
                "must be at most {LONGEST_NAMESPACE} lower-case letters, digits and hyphens"
            ),
        ));
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// Empty is absent.
pub(super) fn name<'a>(field: &str, text: &'a str) -> Result<Option<&'a str>, Status> {
    if text.len() > LONGEST_NAME || text.contains(char::is_control) {
        return Err(invalid(
            field,
            format_args!("must be at most {LONGEST_NAME} bytes, with no control characters"),
        ));
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}

pub(super) fn span(field: &str, given: prost_types::Duration) -> Result<Duration, Status> {
    let allowed = Duration::from_secs(1)..=LONGEST_SPAN;
    let span = Duration::try_from(given).ok();
    span.filter(|span| allowed.contains(span))
        .ok_or_else(|| invalid(field, "must be from 1 second to 3650 days"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(change: impl FnOnce(&mut ListJobsRequest)) -> Result<Page, String> {
        let mut request = ListJobsRequest {
            namespace: "team".into(),
            states: vec![JobState::Running.into(), JobState::New.into()],
            ..Default::default()
        };
        request.page_token = Filter::of(&request).unwrap().page_token(42);
        change(&mut request);
        let page = Filter::of(&request).and_then(|filter| Page::of(&request, &filter));
        page.map_err(|status| status.message().to_owned())
    }

    fn refused(field: &str, change: impl FnOnce(&mut ListJobsRequest)) {
        let message = page(change).err().expect("refused");
        assert!(message.starts_with(&format!("{field}: ")), "{message}");
    }

    #[test]
    fn a_page_token_continues_only_its_own_listing() {
        assert_eq!(page(|request| request.states.reverse()).unwrap().after, 42);
        refused("page_token", |request| request.namespace.clear());
        refused("page_token", |request| request.states.clear());
        refused("page_token", |request| request.queue = "other".into());
        refused("page_token", |request| request.label_selector = "a".into());
        refused("page_token", |request| request.page_token.push('0'));
        refused("page_token", |request| request.page_token = "€".repeat(9));
    }

    #[test]
    fn the_page_size_is_bounded() {
        for (asked, given) in [(0, 100), (7, 7), (1001, 1000), (i32::MAX, 1000)] {
            assert_eq!(
                page(|request| request.page_size = asked).unwrap().size,
                given
            );
        }
        refused("page_size", |request| request.page_size = -1);
    }

    #[test]
    fn a_bad_filter_is_named() {
        refused("namespace", |request| request.namespace = "Team A".into());
        refused("queue", |request| request.queue = "a\0".into());
        refused("label_selector", |request| {
            request.label_selector = "a b".into()
        });
        refused("states", |request| request.states.push(99));
        refused("min_finish_time", |request| {
            request.min_finish_time.get_or_insert_default().seconds = i64::MAX;
        });
    }

    #[test]
    fn fuzz_listings() {
        let mut request = ListJobsRequest {
            namespace: "team".into(),
            queue: "physics".into(),
            states: vec![JobState::Running.into()],
            label_selector: "a=b".into(),
            page_size: 7,
            ..Default::default()
        };
        request.min_finish_time.get_or_insert_default().seconds = 1;
        request.page_token = Filter::of(&request).unwrap().page_token(42);
        sluice_fuzz::messages(&[request], |request| {
            let Ok(filter) = Filter::of(&request) else {
                return false;
            };
            assert_eq!(
                filter.position(&filter.page_token(i64::MAX)),
                Some(i64::MAX)
            );
            let page = Page::of(&request, &filter);
            page.inspect(|page| assert!([0, 42].contains(&page.after)))
                .is_ok()
        });
    }
}
