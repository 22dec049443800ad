//! What a seed means: the cluster's settings, which work arrives when, and which faults strike.
//!
//! Each seed leaves out some kinds of work and of fault altogether. The rest then come often enough
//! to meet one another, which an even mix of everything seldom brings about.

use std::time::Duration;

use serde_json::json;
use sluice_checker::{Form, Tenant, Work};

use crate::{Fault, Link, Policy, Service, Settings, Trouble, Victim, dice::Dice};

pub(crate) const NODE_CPUS: u32 = 4;
/// Work arrives, and faults begin, within this many milliseconds.
pub(crate) const WINDOW: u32 = 12_000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Blow {
    Fault(Fault),
    /// Another takes its place when the strike ends.
    RemoveNode,
}

#[derive(Debug)]
pub(crate) struct Strike {
    pub(crate) blow: Blow,
    pub(crate) at: Duration,
    pub(crate) lasts: Duration,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) nodes: u32,
    pub(crate) work: Vec<Work>,
    pub(crate) strikes: Vec<Strike>,
}

fn blows() -> Vec<Blow> {
    use Trouble::{Cut, LoseAnswers, Repeat, Stall};
    let mut faults = vec![
        Fault::Kill(Service::Controller, Victim::Standby),
        Fault::Freeze(Service::Controller, Victim::Standby),
        Fault::ExpireWatches,
        Fault::Admission(Policy::RefuseAll),
        Fault::Admission(Policy::RefuseSome),
    ];
    for service in [Service::Controller, Service::Queue, Service::Matcher] {
        faults.extend([Fault::Kill, Fault::Freeze].map(|fault| fault(service, Victim::Leader)));
    }
    // A matcher's stream runs in lockstep, and the store's calls are never sent twice.
    let troubles: [(Link, &[Trouble]); 7] = [
        (Link::Queue, &[Cut, Stall, Repeat]),
        (Link::Matcher, &[Cut, Stall]),
        (Link::Store, &[Cut, Stall, LoseAnswers]),
        (
            Link::ApiServer,
            &[Cut, Stall, LoseAnswers, LoseAnswers, Repeat],
        ),
        (Link::PodWatch, &[Stall, Stall, Repeat]),
        (Link::JobWatch, &[Stall, Repeat]),
        (Link::NodeWatch, &[Stall]),
    ];
    for (link, troubles) in troubles {
        faults.extend(
            troubles
                .iter()
                .map(|&trouble| Fault::Network(link, trouble)),
        );
    }
    (faults.into_iter().map(Blow::Fault))
        .chain([Blow::RemoveNode; 2])
        .collect()
}

/// Up to `count` of them, which may repeat.
fn some<T: Copy>(dice: &Dice, all: &[T], count: u32) -> Vec<T> {
    (0..dice.number(1..count + 1))
        .map(|_| dice.pick(all))
        .collect()
}

impl Plan {
    pub(crate) fn of(seed: u64) -> Self {
        let dice = &Dice::new(!seed);
        let queue = json!({
            "assume_timeout": dice.pick(&["1s", "2s", "6s", "1m"]),
            "lost_node_grace": dice.pick(&["1s", "30s"]),
            "repair_timeout": dice.pick(&["15s", "2m"]),
        });
        let slow_odds = Some(dice.pick(&[10, 100, 1000]));
        let sorts = [Form::Pod, Form::Job, Form::Group].map(|form| [(form, false), (form, true)]);
        let sorts = some(dice, sorts.as_flattened(), 8);
        let work = (0..dice.number(3..13)).map(|number| work(dice, number, dice.pick(&sorts)));
        let work = work.collect();
        let blows = some(dice, &blows(), 10);
        let strike = |_| Strike {
            blow: dice.pick(&blows),
            at: dice.millis(0..WINDOW),
            // The long ones outlast a lease, and the time that a gang has to start.
            lasts: dice.millis(dice.pick(&[10..1500, 1500..6000, 6000..14_000])),
        };
        Self {
            strikes: (0..dice.number(2..11)).map(strike).collect(),
            settings: Settings {
                queue,
                slow_odds,
                ..Settings::default()
            },
            nodes: dice.number(1..4),
            work,
        }
    }
}

fn work(dice: &Dice, number: u32, (form, by_grpc): (Form, bool)) -> Work {
    let pods = if form == Form::Pod {
        1
    } else {
        dice.number(2..5)
    };
    Work {
        name: format!("w{number:02}"),
        form,
        by_grpc,
        on_slurm: false,
        urgent: dice.one_in(3),
        tenant: dice.pick(&Tenant::ALL),
        pods,
        cpus: dice.number(1..NODE_CPUS / pods + 1),
        at: dice.millis(0..WINDOW),
        lasts: dice.millis(dice.pick(&[10..300, 200..2000, 2000..6000])),
    }
}
