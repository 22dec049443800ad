//! What a seed means: which work arrives when, and which faults strike.

use std::time::Duration;

use rand::{
    RngExt, SeedableRng,
    rngs::Xoshiro256PlusPlus as Dice,
    seq::{IndexedRandom, SliceRandom},
};
use sluice_checker::{Form, Tenant, Work};

pub(super) const NODES: u32 = 3;
/// What a node has for work, beside its daemon.
pub(super) const NODE_CPUS: u32 = 4;
pub(super) const DAEMON_CPUS: u32 = 1;

/// Work arrives, and faults begin, within this many seconds.
pub(super) const WINDOW: f64 = 12.0;
const SEEDS_TO_A_DECK: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Process {
    Queue,
    Controller,
    Matcher,
    Webhook,
    Bridge,
}

/// The way to something, from all that call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Link {
    Queue,
    Controller,
    Matcher,
    Webhook,
    Bridge,
    Postgres,
    ApiServer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Kill(Process),
    Terminate(Process),
    Freeze(Process),
    CrashPostgres,
    RestartPostgres,
    /// Connections are closed, and new ones too.
    Cut(Link),
    /// Bytes are held, and arrive late.
    Stall(Link),
    ExpireWatches,
    RemoveNode,
    RevokeRights,
    /// A policy refuses the controller's writes to about half of the objects.
    RefuseSome,
    RefuseAll,
}

pub(super) const DECK: [Fault; 30] = [
    Fault::Kill(Process::Queue),
    Fault::Kill(Process::Controller),
    Fault::Kill(Process::Matcher),
    Fault::Kill(Process::Webhook),
    Fault::Kill(Process::Bridge),
    Fault::Terminate(Process::Queue),
    Fault::Terminate(Process::Controller),
    Fault::Freeze(Process::Queue),
    Fault::Freeze(Process::Controller),
    Fault::Freeze(Process::Matcher),
    Fault::Freeze(Process::Webhook),
    Fault::Freeze(Process::Bridge),
    Fault::CrashPostgres,
    Fault::RestartPostgres,
    Fault::Cut(Link::Queue),
    Fault::Cut(Link::Controller),
    Fault::Cut(Link::Matcher),
    Fault::Cut(Link::Webhook),
    Fault::Cut(Link::Bridge),
    Fault::Cut(Link::Postgres),
    Fault::Cut(Link::ApiServer),
    Fault::Stall(Link::Queue),
    Fault::Stall(Link::Postgres),
    Fault::Stall(Link::ApiServer),
    Fault::ExpireWatches,
    Fault::RemoveNode,
    Fault::RemoveNode,
    Fault::RevokeRights,
    Fault::RefuseSome,
    Fault::RefuseAll,
];

#[derive(Debug)]
pub(super) struct Strike {
    pub(super) fault: Fault,
    pub(super) at: Duration,
    pub(super) lasts: Duration,
    /// Whether a fault of a process is of the replica that does not lead.
    pub(super) on_standby: bool,
}

fn random_work(number: usize, form: Form, by_grpc: bool, on_slurm: bool, dice: &mut Dice) -> Work {
    let pods = match form {
        Form::Pod => 1,
        _ if on_slurm => 2,
        _ => dice.random_range(2..=4),
    };
    Work {
        name: format!("w{number:02}"),
        form,
        by_grpc,
        on_slurm,
        urgent: !on_slurm && dice.random_ratio(1, 4),
        tenant: *Tenant::ALL.choose(dice).unwrap(),
        pods,
        cpus: dice.random_range(1..=NODE_CPUS / pods),
        at: seconds(dice, 0.0, WINDOW),
        lasts: seconds(dice, 0.2, 2.0),
    }
}

pub(super) struct Plan {
    pub(super) work: Vec<Work>,
    pub(super) strikes: Vec<Strike>,
}

impl Plan {
    pub(super) fn of(seed: u64) -> Self {
        let dice = &mut Dice::seed_from_u64(seed);
        let forms = [Form::Pod, Form::Job, Form::Group];
        let mut work = Vec::new();
        for form in forms {
            for by_grpc in [false, true].repeat(2) {
                work.push(random_work(work.len(), form, by_grpc, false, dice));
            }
        }
        for form in [Form::Pod, *forms[1..].choose(dice).unwrap()] {
            work.push(random_work(work.len(), form, dice.random(), true, dice));
        }
        let strike = |fault| Strike {
            fault,
            at: seconds(dice, 1.0, WINDOW),
            // The long ones outlast a lease, and the time that a gang has to start.
            lasts: match dice.random_ratio(1, 4) {
                true => seconds(dice, 6.0, 11.0),
                false => seconds(dice, 0.1, 1.5),
            },
            on_standby: dice.random_ratio(1, 8),
        };
        let mut strikes: Vec<_> = hand(seed).into_iter().map(strike).collect();
        strikes.sort_by_key(|strike| strike.at);
        Self { work, strikes }
    }

    pub(super) fn describe_faults(&self) -> String {
        let describe = |it: &Strike| format!("{:?} {:.1}s", it.fault, it.lasts.as_secs_f64());
        Vec::from_iter(self.strikes.iter().map(describe)).join(", ")
    }
}

/// Seeds 1 to 3 share one shuffled deck, 4 to 6 the next, and so on.
fn hand(seed: u64) -> Vec<Fault> {
    let (mut deck, number) = (DECK, seed.wrapping_sub(1));
    deck.shuffle(&mut Dice::seed_from_u64(!(number / SEEDS_TO_A_DECK)));
    let mut hands = deck.chunks(DECK.len() / SEEDS_TO_A_DECK as usize);
    let hand = hands.nth((number % SEEDS_TO_A_DECK) as usize);
    hand.unwrap().to_vec()
}

fn seconds(dice: &mut Dice, least: f64, most: f64) -> Duration {
    Duration::from_secs_f64(dice.random_range(least..most))
}
