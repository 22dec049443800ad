//! Sends submissions in as few batches as the API allows, and retries what is safe to.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use prost::Message;
use sluice_proto::v1::{BatchSubmitJobsRequest, SubmitJobResponse};
use tonic::Code;

use super::{
    Args,
    plan::{Planned, locate},
};
use crate::{
    client::{Client, Failure},
    show::words::count,
    terminal::{self, Problems},
};

pub(super) const MOST_JOBS: i32 = 100_000;
const MOST_SUBMISSIONS: usize = 1000;
/// The API's limit on a message, less room for the key and the framing.
const MOST_BYTES: usize = (16 << 20) - (16 << 10);
/// The API takes 128, and the later batches of a run add their number.
const LONGEST_KEY: usize = 120;
const RETRIES: usize = 10;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(super) fn key(text: &str) -> Result<String, String> {
    let is_printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    (is_printable && (1..=LONGEST_KEY).contains(&text.len()))
        .then(|| text.into())
        .ok_or_else(|| format!("expected 1 to {LONGEST_KEY} printable ASCII characters"))
}

/// The results of the batches that went through, even if a later one did not.
pub(super) async fn send(
    client: &Client,
    planned: &[Planned],
    args: &Args,
) -> (Vec<SubmitJobResponse>, anyhow::Result<()>) {
    let key = args.idempotency_key.clone();
    let key = key.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    let batches = split(planned);
    if batches.len() > 1 && !args.dry_run {
        terminal::warn(&format!(
            "this is too much for one batch, so it goes in {}, each of them all or none",
            batches.len()
        ));
    }
    let mut results = Vec::new();
    for (batch, number) in batches.into_iter().zip(1..) {
        let request = BatchSubmitJobsRequest {
            joint: None,
            submissions: batch.iter().map(|it| it.submission.clone()).collect(),
            idempotency_key: match number {
                _ if args.dry_run => String::new(),
                1 => key.clone(),
                number => format!("{key}/{number}"),
            },
            validate_only: args.dry_run,
        };
        let mut in_doubt = false;
        let failure = match persist(client, &request, &mut in_doubt).await {
            Ok(more) => {
                results.extend(more);
                continue;
            }
            Err(failure) => failure,
        };
        let mut problems = worded(&failure, batch, args);
        let again = format!("repeat the command with `--idempotency-key {key}`");
        match (results.len(), in_doubt) {
            _ if args.dry_run => {}
            (_, true) => problems.add(format!(
                "it may have been submitted all the same: {again}, which submits nothing twice"
            )),
            (0, _) if planned.len() > 1 => problems.add("nothing was submitted"),
            (0, _) => {}
            (done, _) => problems.add(format!(
                "only the first {done} of {} went through: for the rest, {again}",
                count(planned.len(), "submission")
            )),
        }
        return (results, problems.finish());
    }
    (results, Ok(()))
}

/// `in_doubt` is set if any try went unanswered.
async fn persist(
    client: &Client,
    request: &BatchSubmitJobsRequest,
    in_doubt: &mut bool,
) -> Result<Vec<SubmitJobResponse>, Failure> {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(SHORTEST_PAUSE)
        .with_max_delay(LONGEST_PAUSE)
        .with_max_times(RETRIES)
        .with_jitter();
    let attempt = || {
        client.call(request.clone(), async |mut to, it| {
            to.batch_submit_jobs(it).await
        })
    };
    let mut warned = false;
    let response = attempt
        .retry(pauses)
        .when(|failure| failure.is_unanswered() || failure.retry_after.is_some())
        .adjust(|failure, pause| Some(pause?.max(failure.retry_after.unwrap_or_default())))
        .notify(|failure, _| {
            *in_doubt |= failure.leaves_doubt();
            if !std::mem::replace(&mut warned, true) {
                terminal::warn(&format!("{failure}. Trying again"));
            }
        })
        .await;
    *in_doubt |= response.as_ref().is_err_and(Failure::leaves_doubt);
    Ok(response?.results)
}

fn worded(failure: &Failure, batch: &[Planned], args: &Args) -> Problems {
    let mut problems = Problems::default();
    for violation in &failure.violations {
        let place = locate(batch, &violation.field, args);
        problems.add(format!("{place}: {}", violation.description));
    }
    if failure.violations.is_empty() {
        problems.add(match failure.code {
            Code::AlreadyExists => {
                format!("{failure}. Give other work another --idempotency-key, or leave it out")
            }
            _ => failure.to_string(),
        });
    }
    problems
}

fn split(mut planned: &[Planned]) -> Vec<&[Planned]> {
    let mut batches = Vec::new();
    while !planned.is_empty() {
        let (mut jobs, mut bytes) = (0, 0);
        let fitting = planned.iter().take(MOST_SUBMISSIONS).take_while(|it| {
            jobs += it.submission.array_size.max(1);
            bytes += it.submission.encoded_len();
            jobs <= MOST_JOBS && bytes <= MOST_BYTES
        });
        // One that is too large alone is for the server to refuse.
        let (batch, rest) = planned.split_at(fitting.count().max(1));
        batches.push(batch);
        planned = rest;
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::{super::plan::tests::planned, *};

    #[test]
    fn a_batch_is_split_only_at_one_of_the_apis_limits() {
        let sizes = |pods: usize, spec: &str, flags: &str| {
            let text = format!("{{\"kind\": \"Pod\", \"spec\": \"{spec}\"}}").repeat(pods);
            let plan = planned(&text, flags).unwrap();
            Vec::from_iter(split(&plan).iter().map(|batch| batch.len()))
        };
        assert_eq!(sizes(1000, "", "--array 100"), [1000]);
        assert_eq!(sizes(2001, "", ""), [1000, 1000, 1]);
        assert_eq!(sizes(3, "", "--array 50000"), [2, 1]);
        assert_eq!(sizes(3, &"x".repeat(MOST_BYTES * 2 / 5), ""), [2, 1]);
    }
}
