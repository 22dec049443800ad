//! How much one call may make the database store.

use tonic::Status;

use super::{Path, draft::Draft};
use crate::{api::errors::invalid, store::CheckedSubmission};

/// A small request may expand, by YAML's aliases or by labels that every role of a gang gets.
const MOST_MANIFEST_BYTES: usize = 32 << 20;
/// Enough for ordinary labels and constraints, so that those may make the largest array.
const FREE_BYTES_FOR_EACH_JOB: usize = 3 << 10;
/// What all of a call's jobs may repeat beyond that.
const MOST_FURTHER_BYTES: usize = 32 << 20;

/// Reads no further than the limit.
pub(super) fn gather(
    drafts: impl Iterator<Item = Result<Draft, Status>>,
) -> Result<Vec<Draft>, Status> {
    let (mut all, mut bytes) = (Vec::new(), 0);
    for draft in drafts {
        let draft = draft?;
        let parts = draft.manifest.parts.iter();
        bytes += parts.map(|part| part.json.len()).sum::<usize>();
        if bytes > MOST_MANIFEST_BYTES {
            let rule = "brings the call's manifests to more than 32 MiB of JSON; \
                        send it and the rest in another call";
            return Err(invalid(draft.path(), rule));
        }
        all.push(draft);
    }
    Ok(all)
}

/// Each job's row repeats its labels and its spec, so an array multiplies them.
pub(super) fn check_rows(
    submissions: &[CheckedSubmission],
    path: fn(usize) -> Path,
) -> Result<(), Status> {
    let sizes = submissions
        .iter()
        .map(|it| (it.jobs(), it.bytes_for_each_job()));
    check(sizes, path)
}

/// Takes each submission's number of jobs, and the bytes that each of them repeats.
fn check(
    sizes: impl Iterator<Item = (usize, usize)>,
    path: fn(usize) -> Path,
) -> Result<(), Status> {
    let mut left = MOST_FURTHER_BYTES;
    for (index, (jobs, bytes)) in sizes.enumerate() {
        let further = bytes.saturating_sub(FREE_BYTES_FOR_EACH_JOB);
        let Some(rest) = left.checked_sub(further.saturating_mul(jobs)) else {
            let rule = format!(
                "each of its {jobs} jobs would store {bytes} bytes of labels, constraints and \
                 dependencies, but the limit for a call is 3 KiB a job and 32 MiB more, which leaves \
                 room for {} of them; use fewer of those, or submit fewer jobs in each call",
                left / further.max(1)
            );
            let field = if jobs > 1 { ".array_size" } else { "" };
            return Err(invalid(format_args!("{}{field}", path(index)), rule));
        };
        left = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::submit::MOST_JOBS;

    fn refusal(sizes: &[(usize, usize)]) -> Option<String> {
        let outcome = check(sizes.iter().copied(), Path::InBatch);
        outcome.err().map(|status| status.message().into())
    }

    #[test]
    fn many_ordinary_jobs_or_a_few_large_ones_fit_but_not_many_large_ones() {
        assert_eq!(refusal(&[(MOST_JOBS, 3 << 10)]), None);
        assert_eq!(refusal(&[(1024, 35 << 10)]), None);
        let told = refusal(&[(20_000, 35 << 10)]).unwrap();
        assert!(told.starts_with("submissions[0].array_size: each of its 20000 jobs"));
        assert!(told.contains("room for 1024 of them"), "{told}");
        let told = refusal(&[(1, 35 << 10); 1025]).unwrap();
        assert!(told.starts_with("submissions[1024]: "), "{told}");
    }
}
