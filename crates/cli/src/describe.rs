//! `sluice describe`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use anyhow::{Context, anyhow, bail};
use jiff::Timestamp;
use sluice_model::State;
use sluice_proto::v1::{self, JobView};

use crate::{
    client::Client,
    names::{Kind, Namespace},
    show::{
        Cell, Columns, Fields,
        record::{Moment, moment},
        words,
    },
    terminal::{BAD, BOLD, Palette, Problems, WARY, style_of},
    why::{self, Explanation},
};

const EXAMPLES: &str = "\
Examples:
  sluice describe train -n research  A job, with its pods, nodes and history
  sluice describe job 42             By id
  sluice describe queue research     A queue, with its usage against its quota";

const MOST_ASSIGNMENTS: usize = 50;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "sluice describe [job|queue] NAME|ID... [OPTIONS]")]
pub(crate) struct Args {
    /// Jobs' names or ids, or `queue` and queues' names; job/NAME and queue/NAME will do too
    #[arg(value_name = "NAME|ID", required = true)]
    words: Vec<String>,
    #[command(flatten)]
    namespace: Namespace,
}

/// A type's word alone is a job's name.
fn targets(words: &[String]) -> anyhow::Result<Vec<(Kind, String)>> {
    let stated = match words {
        [first, rest @ ..] if !rest.is_empty() => Kind::parse(first).map(|kind| (kind, rest)),
        _ => None,
    };
    let (usual, names) = stated.unwrap_or((Kind::Job, words));
    let target = |word: &String| {
        let kind = Kind::split(word).map_or(usual, |(kind, _)| kind);
        let name = kind.name(word).map_err(|it| anyhow!("{word:?}: {it}"))?;
        if !matches!(kind, Kind::Job | Kind::Queue) {
            let kind = kind.as_str();
            bail!("only jobs and queues are described: try `sluice get {kind} {name} -o yaml`");
        }
        Ok((kind, name))
    };
    names.iter().map(target).collect()
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    let targets = targets(&args.words)?;
    let (client, palette) = (&Client::from_env()?, Palette::stdout());
    let (mut problems, mut separator) = (Problems::default(), "");
    for (kind, name) in targets {
        let mut page = Vec::new();
        let outcome = match kind {
            Kind::Queue => queue(client, &name, &mut page, palette).await,
            _ => job(client, &args.namespace.name, &name, &mut page, palette).await,
        };
        if problems.check(outcome).is_some() {
            io::stdout().write_all(&[separator.as_bytes(), &page].concat())?;
            separator = "\n\n";
        }
    }
    problems.finish()
}

async fn job(
    client: &Client,
    namespace: &str,
    name: &str,
    out: &mut Vec<u8>,
    palette: Palette,
) -> anyhow::Result<()> {
    let found = client.find_job(namespace, name, JobView::Full).await?;
    let (job, response) = why::fetch(client, found).await?;
    let explanation = Explanation::new(&job, &response);
    job_fields(&job, &explanation).write(out, "", palette)?;

    let time = |time: Option<Moment>| Cell::from(time.map(|it| it.to_string()).unwrap_or_default());
    let places = job.assignments.iter().take(MOST_ASSIGNMENTS).map(|place| {
        vec![
            place.slot.to_string().into(),
            place.pod.as_str().into(),
            place.node.as_str().into(),
            time(place.assign_time.and_then(moment)),
            time(place.release_time.and_then(moment)),
        ]
    });
    let titles = ["SLOT", "POD", "NODE", "ASSIGNED", "RELEASED"];
    section(out, "Assignments:", &titles, places.collect(), palette)?;
    if job.assignments.len() > MOST_ASSIGNMENTS {
        writeln!(out, "  `sluice get job {} -o yaml` has more.", job.id)?;
    }
    let steps = explanation.transitions.iter().map(|step| {
        vec![
            time(step.at),
            Cell::styled(style_of(State::parse(step.to_state)), step.to_state),
            step.attempt.to_string().into(),
            step.reason.as_deref().unwrap_or_default().into(),
        ]
    });
    let titles = ["TIME", "STATE", "ATTEMPT", "REASON"];
    Ok(section(out, "History:", &titles, steps.collect(), palette)?)
}

fn job_fields(job: &v1::Job, explanation: &Explanation<'_>) -> Fields {
    let (record, now) = (&explanation.job, Timestamp::now());
    let past = |time: Moment| format!("{time} ({} ago)", words::between(time, now));
    let mut fields = Fields::default();
    fields.add("Name", &job.name);
    fields.add("Namespace", &job.namespace);
    fields.add("Id", job.id.to_string());
    fields.add("Kind", &job.kind);
    fields.each("Array index", job.array_index.map(|it| it.to_string()));
    fields.each("Labels", words::pairs(&job.labels));
    fields.add("Submitter", &job.submitter);
    fields.add("Queue", &job.queue);
    fields.add("Priority", job.priority.to_string());
    fields.add("Cluster", &job.cluster);
    fields.add("Pool", &job.pool);
    if job.pools_tried.len() > 1 {
        fields.add("Pools tried", job.pools_tried.join(","));
    }
    fields.each("Needs", explanation.needs());
    fields.add("Time limit", record.time_limit.as_deref().unwrap_or("none"));
    fields.styled("State", style_of(State::parse(record.state)), record.state);
    fields.each("Reason", record.reason.clone());
    explanation.add_outlook(&mut fields, now);
    fields.add("Attempt", job.attempt.to_string());
    fields.each("Submitted", record.submitted_at.map(past));
    fields.each("Started", record.started_at.map(past));
    fields.each("Backfilled", job.backfilled.then(|| "yes".into()));
    fields.each("Finished", record.finished_at.map(past));
    fields.each("Waited", record.waited.map(|it| it.to_string()));
    fields.each("Ran", record.time_run().map(|it| it.to_string()));
    fields.each("Exit code", job.exit_code.map(|it| it.to_string()));
    fields
}

async fn queue(
    client: &Client,
    name: &str,
    out: &mut Vec<u8>,
    palette: Palette,
) -> anyhow::Result<()> {
    let queues = client.list_queues().await?;
    let queue = (queues.iter().find(|queue| queue.name == name))
        .with_context(|| format!("no queue is named {name:?}. `sluice get queues` lists them"))?;
    let children = queues.iter().filter(|child| child.parent == name);
    let mut fields = Fields::default();
    fields.add("Name", &queue.name);
    fields.add("Parent", &queue.parent);
    fields.each("Children", children.map(|child| child.name.clone()));
    fields.add("Weight", queue.weight.to_string());
    match queue.paused {
        true => fields.styled("Paused", WARY, "yes"),
        false => fields.add("Paused", "no"),
    }
    fields.styled("Problem", BAD, &queue.problem);
    fields.add("Waiting", words::count(queue.waiting_jobs, "job"));
    fields.add("Running", words::count(queue.running_jobs, "job"));
    fields.write(out, "", palette)?;

    let lists = [&queue.usage, &queue.guaranteed, &queue.limit];
    let resources = BTreeSet::from_iter(lists.iter().flat_map(|list| list.keys()));
    let rows = resources.into_iter().map(|resource| {
        let [used, guaranteed, limit] = lists.map(|list| list.get(resource).map(String::as_str));
        let cells = [
            Some(resource.as_str()),
            used.or(Some("0")),
            guaranteed,
            limit,
        ];
        Vec::from(cells.map(|cell| Cell::from(cell.unwrap_or_default())))
    });
    let titles = ["RESOURCE", "USED", "GUARANTEED", "LIMIT"];
    Ok(section(
        out,
        "Resources:",
        &titles,
        rows.collect(),
        palette,
    )?)
}

/// Nothing, if there are no rows.
fn section(
    out: &mut Vec<u8>,
    heading: &str,
    titles: &[&'static str],
    rows: Vec<Vec<Cell>>,
    palette: Palette,
) -> io::Result<()> {
    if !rows.is_empty() {
        writeln!(out, "\n{}", palette.paint(BOLD, heading))?;
    }
    let mut columns = Columns::new(titles.iter().copied(), palette).indented();
    columns.write(out, rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_optional_and_a_job_may_be_named_like_one() {
        let read = |line: &str| targets(&Vec::from_iter(line.split(' ').map(String::from)));
        let (job, queue) = (
            |it: &str| (Kind::Job, it.into()),
            |it: &str| (Kind::Queue, it.into()),
        );
        assert_eq!(read("job a 7").unwrap(), [job("a"), job("7")]);
        assert_eq!(read("queue").unwrap(), [job("queue")]);
        assert_eq!(read("queues a").unwrap(), [queue("a")]);
        assert_eq!(read("a queue/b").unwrap(), [job("a"), queue("b")]);
        assert!(read("node a").is_err());
    }
}
