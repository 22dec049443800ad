//! `sluice logs`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{bail, ensure};
use futures::future::join_all;
use sluice_proto::v1::{Job, JobView, ReadLogsRequest};

use crate::{
    client::Client,
    names::{self, Namespace},
    terminal::{self, is_closed, is_unprintable, printable},
};

/// As many streams as one connection carries, less a few.
const MOST_FOLLOWED: usize = 250;
/// A longer line is printed in pieces.
const LONGEST_LINE: usize = 1 << 20;
const PAUSE: Duration = Duration::from_millis(500);

const EXAMPLES: &str = "\
Examples:
  sluice logs train                     All its pods' output, each line after its pod's name
  sluice logs 17 -f --tail 10           By id, from the last ten lines until it ends
  sluice logs train --pod train-0-x7k2p -c setup";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The job's name or id
    #[arg(value_name = "NAME|ID", value_parser = names::job)]
    job: String,
    #[command(flatten)]
    namespace: Namespace,
    /// Only this one of the job's pods
    #[arg(long)]
    pod: Option<String>,
    /// The container [default: the pod's default, or else its first]
    #[arg(short, long)]
    container: Option<String>,
    /// Wait for the job to start, and go on until its containers end
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines before the end; -1 for all
    #[arg(long, value_name = "LINES", default_value = "-1", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    tail: i64,
}

fn pods_of(job: &Job) -> Vec<&str> {
    let pods = job.assignments.iter().map(|a| a.pod.as_str());
    let mut pods: Vec<_> = pods.filter(|pod| !pod.is_empty()).collect();
    pods.sort_unstable();
    pods.dedup();
    pods
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    let client = &Client::from_env()?;
    let mut job = (client.find_job(&args.namespace.name, &args.job, JobView::Full)).await?;
    let is_waiting = |job: &Job| job.start_time.is_none() && job.finish_time.is_none();
    if args.follow && is_waiting(&job) && io::stderr().is_terminal() {
        terminal::remark(&format!("Waiting for job/{} to start.", job.name));
    }
    while args.follow && is_waiting(&job) {
        tokio::time::sleep(PAUSE).await;
        job = client.job_by_id(job.id, JobView::Full).await?;
    }
    let pods = args
        .pod
        .as_deref()
        .map_or_else(|| pods_of(&job), |pod| vec![pod]);
    let (name, id) = (printable(&job.name), job.id);
    let copy = async |pod: &str| {
        let request = ReadLogsRequest {
            job_id: job.id,
            pod: pod.into(),
            container: args.container.clone().unwrap_or_default(),
            follow: args.follow,
            tail_lines: args.tail.try_into().ok(),
        };
        let prefix = (pods.len() > 1).then(|| format!("[{}] ", printable(pod)));
        copy(client, request, prefix).await
    };
    let report = |outcome: anyhow::Result<()>| match outcome {
        Err(error) if !is_closed(&error) => {
            terminal::report(&error);
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    };
    let mut outcomes = Vec::new();
    match pods[..] {
        [] if job.finish_time.is_some() => {
            bail!("the job {name} ended before it had a pod: `sluice why {id}` says how")
        }
        [] => bail!(
            "the job {name} has no pod on a node yet: `sluice why {id}` says why, and -f waits"
        ),
        [pod] => return copy(pod).await,
        _ if args.follow => {
            ensure!(
                pods.len() <= MOST_FOLLOWED,
                "at most {MOST_FOLLOWED} pods can be followed: choose one with --pod"
            );
            outcomes = join_all(pods.iter().map(async |pod| report(copy(pod).await))).await;
        }
        _ => {
            for pod in &pods {
                outcomes.push(Ok(report(copy(pod).await)?));
            }
        }
    }
    let outcomes = outcomes.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(
        !outcomes.contains(&false),
        "some of the logs of {name} could not be read"
    );
    Ok(())
}

async fn copy(
    client: &Client,
    request: ReadLogsRequest,
    prefix: Option<String>,
) -> anyhow::Result<()> {
    let is_terminal = io::stdout().is_terminal();
    let mut pending = Vec::new();
    let call = client.call(request, async |mut to, it| to.read_logs(it).await);
    let mut stream = call.await?;
    loop {
        let piece = stream
            .message()
            .await
            .map_err(|status| client.explain(&status));
        let is_last = !matches!(piece, Ok(Some(_)));
        pending.extend(piece.iter().flatten().flat_map(|piece| &piece.data));
        let is_verbatim = prefix.is_none() && !is_terminal;
        let whole = match pending.iter().rposition(|byte| *byte == b'\n') {
            _ if is_verbatim || is_last || pending.len() > LONGEST_LINE => pending.len(),
            end => end.map_or(0, |end| end + 1),
        };
        let ready: Vec<_> = pending.drain(..whole).collect();
        let mut out = io::stdout().lock();
        out.write_all(&dress(&ready, prefix.as_deref(), is_terminal))?;
        out.flush()?;
        if is_last {
            return Ok(piece.map(drop)?);
        }
    }
}

/// A terminal gets text only. A file or a pipe gets the bytes as they are.
fn dress(lines: &[u8], prefix: Option<&str>, is_terminal: bool) -> Vec<u8> {
    let mut dressed = Vec::with_capacity(lines.len());
    for line in lines.split_inclusive(|byte| *byte == b'\n') {
        dressed.extend(prefix.unwrap_or_default().bytes());
        if is_terminal {
            let drives = |c| is_unprintable(c) && c != '\n' && c != '\t';
            dressed.extend(String::from_utf8_lossy(line).replace(drives, " ").bytes());
        } else {
            dressed.extend(line);
        }
        if prefix.is_some() && !line.ends_with(b"\n") {
            dressed.push(b'\n');
        }
    }
    dressed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_cannot_drive_a_terminal_but_reaches_a_pipe_as_it_is() {
        let output = b"a\x1b[2J\tb\n\xff";
        assert_eq!(dress(output, None, false), output);
        let shown = String::from_utf8(dress(output, Some("[p] "), true)).unwrap();
        assert_eq!(shown, "[p] a [2J\tb\n[p] \u{fffd}\n");
    }
}
