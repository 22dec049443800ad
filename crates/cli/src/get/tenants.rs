//! `sluice get queues` and `sluice get reservations`.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use serde::Serialize;
use sluice_proto::v1::{self, node_reservation::Expiration};

use super::{
    Options,
    jobs::remark,
    output::Output,
    record::{Moment, moment},
    table::{GAP, NOTHING},
};
use crate::client::{Client, Failure, printable};

const WATCH_PAUSE: Duration = Duration::from_secs(1);
const MOST_NODES: usize = 3;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Only the one with this name
    name: Option<String>,
}

/// A kind that has a name, and no namespace.
pub(super) trait Item: Serialize + PartialEq + Sized {
    const PLURAL: &str;
    const TITLES: &[&str];

    fn cells(&self) -> Vec<String>;
    async fn get(client: &Client, name: String) -> Result<Self, Failure>;
    /// With the next page's token.
    async fn page(client: &Client, page_token: String) -> Result<(Vec<Self>, String), Failure>;
}

async fn fetch<T: Item>(client: &Client, args: &Args) -> Result<Vec<T>, Failure> {
    if let Some(name) = &args.name {
        return Ok(vec![T::get(client, name.clone()).await?]);
    }
    let (mut all, mut token) = T::page(client, String::new()).await?;
    while !token.is_empty() {
        let (more, next) = T::page(client, token).await?;
        all.extend(more);
        token = next;
    }
    Ok(all)
}

pub(super) async fn run<T: Item>(args: &Args, options: &Options) -> anyhow::Result<()> {
    let client = Client::from_env()?;
    let mut output = Output::new(options, io::stdout());
    let (mut shown, mut items) = (Vec::new(), fetch::<T>(&client, args).await?);
    let mut header_due = !options.no_headers;
    if items.is_empty() && output.is_table() && !options.watch {
        remark(&format!("No {} found.", T::PLURAL));
    }
    loop {
        let changed: Vec<_> = items.iter().filter(|it| !shown.contains(*it)).collect();
        if output.is_table() {
            write_table(&changed, &mut header_due)?;
        } else if options.watch || args.name.is_some() {
            changed.iter().try_for_each(|item| output.document(item))?;
        } else {
            output.document(&BTreeMap::from([("items", changed)]))?;
        }
        if !options.watch {
            return Ok(());
        }
        shown = items;
        items = loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            match fetch(&client, args).await {
                Err(failure) if failure.is_worth_retrying() => {}
                outcome => break outcome?,
            }
        };
    }
}

fn write_table<T: Item>(items: &[&T], header_due: &mut bool) -> io::Result<()> {
    if items.is_empty() {
        return Ok(());
    }
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING);
    // The titles set the columns' least widths, even when they are not printed.
    table.add_row(T::TITLES);
    for item in items {
        table.add_row(item.cells().iter().map(|cell| match cell.as_str() {
            "" => NOTHING.into(),
            text => printable(text),
        }));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, GAP));
    }
    let mut lines = table.lines().skip((!std::mem::take(header_due)).into());
    lines.try_for_each(|line| writeln!(io::stdout(), "{}", line.trim_end()))
}

fn present(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

#[derive(PartialEq, Serialize)]
pub(super) struct Queue {
    name: String,
    parent: Option<String>,
    weight: i32,
    paused: bool,
    guaranteed: BTreeMap<String, String>,
    limit: BTreeMap<String, String>,
    usage: BTreeMap<String, String>,
    waiting: i64,
    running: i64,
    problem: Option<String>,
}

impl From<v1::QueueInfo> for Queue {
    fn from(queue: v1::QueueInfo) -> Self {
        Self {
            name: queue.name,
            parent: present(queue.parent),
            weight: queue.weight,
            paused: queue.paused,
            guaranteed: queue.guaranteed,
            limit: queue.limit,
            usage: queue.usage,
            waiting: queue.waiting_jobs,
            running: queue.running_jobs,
            problem: present(queue.problem),
        }
    }
}

impl Item for Queue {
    const PLURAL: &str = "queues";
    const TITLES: &[&str] = &[
        "NAME",
        "PARENT",
        "WEIGHT",
        "GUARANTEED",
        "LIMIT",
        "USAGE",
        "WAITING",
        "RUNNING",
        "PROBLEM",
    ];

    fn cells(&self) -> Vec<String> {
        let list = |amounts: &BTreeMap<String, String>| {
            let parts = amounts.iter().map(|(name, it)| format!("{name}={it}"));
            parts.collect::<Vec<_>>().join(",")
        };
        let paused = self.paused.then(|| "paused".into());
        vec![
            self.name.clone(),
            self.parent.clone().unwrap_or_default(),
            self.weight.to_string(),
            list(&self.guaranteed),
            list(&self.limit),
            list(&self.usage),
            self.waiting.to_string(),
            self.running.to_string(),
            self.problem.clone().or(paused).unwrap_or_default(),
        ]
    }

    async fn get(client: &Client, name: String) -> Result<Self, Failure> {
        let request = v1::GetQueueRequest { name };
        let call = client.call(request, async |mut to, it| to.get_queue(it).await);
        Ok(call.await?.into())
    }

    async fn page(client: &Client, page_token: String) -> Result<(Vec<Self>, String), Failure> {
        let request = v1::ListQueuesRequest {
            page_size: i32::MAX,
            page_token,
        };
        let call = client.call(request, async |mut to, it| to.list_queues(it).await);
        let page = call.await?;
        let items = page.queues.into_iter().map(Into::into);
        Ok((items.collect(), page.next_page_token))
    }
}

#[derive(PartialEq, Serialize)]
pub(super) struct Reservation {
    name: String,
    cluster: String,
    nodes: Vec<String>,
    node_selector: Option<String>,
    starts_at: Option<Moment>,
    ends_at: Option<Moment>,
    queue: Option<String>,
    actor: String,
}

impl From<v1::NodeReservation> for Reservation {
    fn from(it: v1::NodeReservation) -> Self {
        Self {
            name: it.name,
            cluster: it.cluster,
            nodes: it.nodes,
            node_selector: present(it.node_selector),
            starts_at: it.start_time.and_then(moment),
            ends_at: match it.expiration {
                Some(Expiration::EndTime(time)) => moment(time),
                _ => None,
            },
            queue: present(it.queue),
            actor: it.creator,
        }
    }
}

impl Item for Reservation {
    const PLURAL: &str = "reservations";
    const TITLES: &[&str] = &["NAME", "CLUSTER", "START", "END", "QUEUE", "BY", "NODES"];

    fn cells(&self) -> Vec<String> {
        let time = |time: Option<Moment>| time.map(|Moment(time)| format!("{time:.0}"));
        let (named, others) = self.nodes.split_at(self.nodes.len().min(MOST_NODES));
        let named = match others.len() {
            0 => named.join(","),
            more => format!("{},+{more}", named.join(",")),
        };
        vec![
            self.name.clone(),
            self.cluster.clone(),
            time(self.starts_at).unwrap_or_default(),
            time(self.ends_at).unwrap_or_default(),
            self.queue.clone().unwrap_or_default(),
            self.actor.clone(),
            self.node_selector.clone().unwrap_or(named),
        ]
    }

    async fn get(client: &Client, name: String) -> Result<Self, Failure> {
        let request = v1::GetNodeReservationRequest { name };
        let call = client.call(request, async |mut to, it| {
            to.get_node_reservation(it).await
        });
        Ok(call.await?.into())
    }

    async fn page(client: &Client, page_token: String) -> Result<(Vec<Self>, String), Failure> {
        let request = v1::ListNodeReservationsRequest {
            page_size: i32::MAX,
            page_token,
        };
        let call = client.call(request, async |mut to, it| {
            to.list_node_reservations(it).await
        });
        let page = call.await?;
        let items = page.node_reservations.into_iter().map(Into::into);
        Ok((items.collect(), page.next_page_token))
    }
}
