//! `sluice why`.

mod advice;
mod explanation;

use std::io::{self, Write};

use jiff::Timestamp;
use sluice_model::State;
use sluice_proto::v1::JobView;

pub(crate) use self::explanation::{Explanation, fetch};
use crate::{
    client::Client,
    names::{self, Namespace},
    show::{Documents, Fields, Syntax, record::Interval, words},
    terminal::{Palette, printable, style_of},
};

const EXAMPLES: &str = "\
Examples:
  sluice why train -n research  What it waits for, or how it ended
  sluice why 42 -o json         By id, for a program";

const MOST_NODES: usize = 8;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The newest job of this name in the namespace, or else the one with this id
    #[arg(value_name = "NAME|ID", value_parser = names::job)]
    job: String,
    #[command(flatten)]
    namespace: Namespace,
    /// Print this instead of plain words
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Syntax>,
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    let client = Client::from_env()?;
    let found = (client.find_job(&args.namespace.name, &args.job, JobView::Full)).await?;
    let (job, response) = fetch(&client, found).await?;
    let explanation = Explanation::new(&job, &response);
    match args.output {
        Some(syntax) => Documents::new(syntax).write(io::stdout(), &explanation),
        None => {
            let (now, palette) = (Timestamp::now(), Palette::stdout());
            Ok(write(&mut io::stdout(), &explanation, now, palette)?)
        }
    }
}

fn write(
    out: &mut impl Write,
    explanation: &Explanation<'_>,
    now: Timestamp,
    palette: Palette,
) -> io::Result<()> {
    let job = &explanation.job;
    let state = State::parse(job.state);
    let since = |time| Option::map(time, |time| words::between(time, now)).unwrap_or_default();
    // A server from before these totals sends none.
    let total =
        |total: Option<Interval>, start| total.map_or_else(|| since(start), |it| it.to_string());
    let in_all = if job.attempt > 1 { " in all" } else { "" };
    let (verb, phase, rest) = match state {
        Some(State::New | State::Pending | State::Dispatched) => {
            let rest = format!(
                " for {}{in_all} in the queue {}",
                total(job.waited, job.submitted_at),
                job.queue
            );
            ("has been ", "waiting", rest)
        }
        Some(State::Assumed) if words::waits_for_slurm(job.reason_code) => {
            ("is ", "waiting", " for Slurm to take it".into())
        }
        Some(State::Assumed) => ("is ", "starting", String::new()),
        Some(State::Running) => (
            "has been ",
            "running",
            format!(" for {}{in_all}", total(job.ran, job.started_at)),
        ),
        Some(State::Cancelled) => (
            "was ",
            job.state,
            format!(" {} ago", since(job.finished_at)),
        ),
        Some(_) => ("", job.state, format!(" {} ago", since(job.finished_at))),
        None => ("is in a state that is ", job.state, String::new()),
    };
    let (name, phase) = (printable(job.name), palette.paint(style_of(state), phase));
    writeln!(
        out,
        "job/{name} (id {}) {verb}{phase}{}.",
        job.id,
        printable(&rest)
    )?;

    let mut fields = Fields::default();
    if state != Some(State::Succeeded) {
        fields.each("Why", job.reason.clone());
    }
    if state.is_some_and(State::is_waiting) {
        fields.each("Needs", explanation.needs());
    }
    explanation.add_outlook(&mut fields, now);
    if job.attempt > 1 || job.finished_at.is_some() {
        fields.each("Waited", job.waited.map(|it| it.to_string()));
        fields.each("Ran", job.time_run().map(|it| it.to_string()));
    }
    fields.add("Nodes", words::few(&job.nodes(), MOST_NODES));
    fields.each("Exit code", job.exit_code.map(|code| code.to_string()));
    fields.add("Next", explanation.next.clone().unwrap_or_default());
    fields.write(out, "  ", palette)
}

#[cfg(test)]
mod tests {
    use sluice_proto::v1::{self, BlockerRelation, JobState};

    use super::*;

    #[test]
    fn a_wait_is_told_with_its_blockers_figures_place_and_estimate() {
        let at = |seconds| Some(prost_types::Timestamp { seconds, nanos: 0 });
        let job = v1::Job {
            id: 7,
            name: "big\u{1b}".into(),
            queue: "lab".into(),
            state: JobState::Dispatched.into(),
            reason: Some(v1::Reason {
                figures: Vec::new(),
                code: "Resources".into(),
                message: "2 of 8 cpu are free".into(),
            }),
            submit_time: at(0),
            estimated_start_time: at(900),
            ..Default::default()
        };
        let blocker = |job_id, name: &str| v1::Blocker {
            job_id,
            name: name.into(),
            state: JobState::Running.into(),
            relation: BlockerRelation::HoldsNodes.into(),
            estimated_end_time: at(900),
            ..Default::default()
        };
        let response = v1::ExplainJobResponse {
            place_in_line: 2,
            line_length: 5,
            blockers: vec![blocker(3, "hog"), blocker(4, "")],
            reserved_nodes: vec!["n1".into(), "n2".into()],
            needs: vec![v1::Need {
                pods: 2,
                requests: [("cpu".into(), "4".into())].into(),
            }],
            ..Default::default()
        };
        let (mut out, now) = (Vec::new(), Timestamp::from_second(300).unwrap());
        let explanation = Explanation::new(&job, &response);
        write(&mut out, &explanation, now, Palette::default()).unwrap();
        let text = String::from_utf8(out).unwrap();
        let expected = "\
job/big  (id 7) has been waiting for 5m in the queue lab.
  Why:        Resources: 2 of 8 cpu are free
  Needs:      2 pods, each with cpu=4
  Waits for:  job/hog (id 3, running) is using nodes that it needs, and is due to end in 10m
              a job that you may not see (id 4, running) is using nodes that it needs, and is due to end in 10m
  In line:    2 of 5
  Estimate:   starts in 10m (1970-01-01T00:15:00Z) on n1,n2
  Next:       ";
        assert!(text.starts_with(expected), "{text}");
    }

    #[test]
    fn a_job_that_waits_again_is_not_said_to_have_waited_while_it_ran() {
        let span = |seconds, nanos| Some(prost_types::Duration { seconds, nanos });
        let job = v1::Job {
            state: JobState::Pending.into(),
            attempt: 2,
            reason: Some(v1::Reason {
                figures: Vec::new(),
                code: "BrokenGang".into(),
                message: "1 of its 2 pods had a node".into(),
            }),
            submit_time: Some(Default::default()),
            waited: span(62, 0),
            ran: span(109, 250_000_000),
            ..Default::default()
        };
        let response = v1::ExplainJobResponse::default();
        let explanation = Explanation::new(&job, &response);
        let (mut out, now) = (Vec::new(), Timestamp::from_second(171).unwrap());
        write(&mut out, &explanation, now, Palette::default()).unwrap();
        let text = String::from_utf8(out).unwrap();
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        for part in [
            "waiting for 62s in all",
            "Ran: 109s",
            "start again as a whole",
        ] {
            assert!(text.contains(part), "{text}");
        }
        let json = serde_json::json!(explanation.job);
        assert_eq!([&json["waited"], &json["ran"]], ["00:01:02", "00:01:49.25"]);
    }
}
