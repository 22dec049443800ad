//! Decisions a second with one matcher and with two, on jobs that are costly to place.
//!
//! A matcher plans each pool on a thread of its own, so each is held to one core, as a pod's CPU
//! limit would hold it. The queue and Postgres get no core of their own unless there is a third.

mod feed;

use std::{
    fs::{self, File},
    net::TcpListener,
    process::{Child, Command},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::{
    harness::{Launch, Output, SLUICE, Stack, signal},
    usage,
};
use feed::Feed;

const TARGET: f64 = 1.6;
const POOLS: usize = 8;

#[derive(clap::Args)]
#[group(id = "matchers")]
pub(crate) struct Flags {
    /// matchers: nodes in each of the eight pools
    #[arg(long, default_value_t = 1000)]
    matchers_nodes: usize,
    /// matchers: the length of each of the four rounds, in seconds
    #[arg(long, default_value_t = 10)]
    matchers_seconds: u64,
}

/// Summed over the rounds with one number of matchers.
#[derive(Default)]
struct Tally {
    seconds: f64,
    decisions: u64,
    /// Seconds of the first matcher, the second, the queue, Postgres and this process.
    cpu: [f64; 5],
}

impl Tally {
    fn rate(&self) -> f64 {
        self.decisions as f64 / self.seconds
    }
}

pub(crate) async fn run(flags: &Flags) {
    let [first_core, second_core, ..] = cores()[..] else {
        return println!("Comparing matchers takes two cores.\n");
    };
    let stack = Launch::private().await.config("").start();
    let mut pin = Command::new("taskset");
    pin.args(["-apc", &first_core.to_string()]);
    Output::of(pin.arg(stack.pid("matcher").to_string())).ok();
    let feed = Feed::start(&stack, flags.matchers_nodes).await;

    let mut tallies = [Tally::default(), Tally::default()];
    // One matcher goes both first and last, so that a drift favours neither.
    for (matchers, rounds) in [(1, 1), (2, 2), (1, 1)] {
        let second = (matchers == 2).then(|| SecondMatcher::start(&stack, second_core));
        until_assigned(&stack, &feed, matchers).await;
        let length = Duration::from_secs(flags.matchers_seconds * rounds);
        let tally = &mut tallies[matchers - 1];
        measure(&stack, &feed, second.as_ref(), length, tally).await;
    }
    drop(feed);
    print(flags, &tallies);
}

async fn measure(
    stack: &Stack,
    feed: &Feed,
    second: Option<&SecondMatcher>,
    length: Duration,
    tally: &mut Tally,
) {
    let cpu = || {
        [
            usage::cpu(stack, &["matcher"]),
            usage::cpu_of(second.map(|second| second.0.id())),
            usage::cpu(stack, &["queue"]),
            usage::cpu(stack, &["postgres"]),
            usage::cpu_of([std::process::id()]),
        ]
    };
    let decisions = || feed.decisions().iter().sum::<u64>();
    let (began, decided, used) = (Instant::now(), decisions(), cpu());
    tokio::time::sleep(length).await;
    tally.seconds += began.elapsed().as_secs_f64();
    tally.decisions += decisions() - decided;
    for ((sum, after), before) in tally.cpu.iter_mut().zip(cpu()).zip(used) {
        *sum += after.saturating_sub(before).as_secs_f64();
    }
}

/// Returns once the pools are shared evenly, and each one's matcher has taken in its snapshot.
async fn until_assigned(stack: &Stack, feed: &Feed, matchers: usize) {
    let database = stack.database();
    let sql = "select count(*) from sluice.deals join sluice.matchers on address = matcher
               where expires_at > now() group by matcher";
    let is_even = async || {
        let hands: Vec<i64> = sqlx::query_scalar(sql).fetch_all(&database).await.unwrap();
        hands == vec![(POOLS / matchers) as i64; matchers]
    };
    stack.eventually("an even deal", is_even).await;
    let before = feed.decisions();
    let is_planned = async || {
        let mut pools = feed.decisions().into_iter().zip(before);
        pools.all(|(now, before)| now > before + feed::WAITING)
    };
    stack.eventually("plans for every pool", is_planned).await;
}

fn print(flags: &Flags, tallies: &[Tally; 2]) {
    println!(
        "{POOLS} pools of {} nodes. Each job spreads itself among its pool's {} other pods, by \
         zone, rack and host. Each matcher is held to one core.\n",
        flags.matchers_nodes,
        flags.matchers_nodes * feed::PODS_PER_NODE,
    );
    println!(
        "| Matchers | Decisions a second | Seconds | CPU seconds: first matcher | Second | Queue \
         | Postgres | Feeder |\n|---|---|---|---|---|---|---|---|"
    );
    for (matchers, tally) in (1..).zip(tallies) {
        let cpu = tally.cpu.map(|seconds| format!("{seconds:.1}")).join(" | ");
        let (rate, seconds) = (tally.rate(), tally.seconds);
        println!("| {matchers} | {rate:.0} | {seconds:.1} | {cpu} |");
    }
    let ratio = tallies[1].rate() / tallies[0].rate();
    println!("\nTwo matchers decide {ratio:.2} times as fast as one. The target is {TARGET}.\n");
}

/// The cores that this process may run on.
fn cores() -> Vec<u32> {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut lines = status.lines();
    let list = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let ranges = list.unwrap().trim().split(',').flat_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    });
    ranges.collect()
}

struct SecondMatcher(Child);

impl SecondMatcher {
    fn start(stack: &Stack, core: u32) -> Self {
        let listen = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
        let private = |file| stack.dir().join("private").join(file);
        let settings = [
            format!("matcher.queue={}", stack.var("SLUICE_ADDR")),
            format!("tls.ca={}", stack.var("SLUICE_CA")),
            format!("tls.cert={}", private("matcher.crt").display()),
            format!("tls.key={}", private("matcher.key").display()),
        ];
        let log = File::create(stack.dir().join("logs/second-matcher.log")).unwrap();
        let mut command = Command::new(SLUICE);
        command
            .args(["tether", "--parent", &std::process::id().to_string()])
            .args(["--signal", "SIGKILL", "--", "taskset", "-c"])
            .args([&core.to_string(), SLUICE, "serve", "matcher", "--listen"])
            .arg(listen.unwrap().to_string())
            .args(settings.iter().flat_map(|setting| ["--set", setting]))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        Self(command.spawn().unwrap())
    }
}

impl Drop for SecondMatcher {
    fn drop(&mut self) {
        signal(self.0.id(), Signal::SIGTERM);
        let _ = self.0.wait();
    }
}
