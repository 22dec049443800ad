//! A job that needs whole nodes starts, though small jobs with no limits never stop arriving.

use std::time::Duration;

use proptest::{collection::vec, prelude::*, test_runner::Config};
use sluice_model::{JobId, Lifetime};
use sluice_scheduler::{Backfill, Settings};

use super::{
    random::{Machine, Request, Template, settings},
    world::{Event, World},
};

const TICK: u64 = 1800;
/// Small jobs run for up to this many ticks, and are expected to run for two.
const LONGEST: u64 = 10;
const WIDE: JobId = JobId(17);

proptest! {
    #![proptest_config(Config { cases: crate::config().cases / 8, ..crate::config() })]

    #[test]
    fn nodes_accumulate_for_a_wide_job(
        settings in settings(Backfill::ALL),
        width in 2..=4_u32,
        runtimes in vec(1..=LONGEST, 31),
    ) {
        // Under `small-first`, its turn may come only when it is a day old.
        let turn = if settings.backfill == Backfill::SmallFirst { 86_400 / TICK } else { 0 };
        let settings = Settings { default_estimate: Duration::from_secs(2 * TICK), ..settings };
        let machine = Machine { cpus: 4, gpus: 0, rack: Some(0), quirk: None };
        let mut world = World::new(settings, &vec![machine; 4]);
        (0..16).for_each(|_| submit(&mut world, 1, 1));
        submit(&mut world, 4, width);
        for _ in 0..turn + 4 * LONGEST {
            tick(&mut world, &runtimes);
            if world.starts.contains_key(&WIDE) {
                return Ok(());
            }
        }
        prop_assert!(false, "{:?}", world.waits[&WIDE]);
    }
}

/// Whenever a small job ends, another is waiting for its place.
fn tick(world: &mut World, runtimes: &[u64]) {
    world.step(&Event::Pass { seconds: TICK }, &mut |_| {});
    let is_over = |world: &World, id: JobId| {
        let runtime = Duration::from_secs(TICK * runtimes[id.0 as usize % runtimes.len()]);
        let started = world.starts.get(&id);
        started.is_some_and(|&at| at + runtime <= world.now)
    };
    loop {
        while world.waiting().len() < 3 {
            submit(world, 1, 1);
        }
        let Some(position) = world.jobs.keys().position(|&id| is_over(world, id)) else {
            return;
        };
        world.step(&Event::End(position), &mut |_| {});
    }
}

fn submit(world: &mut World, cpus: u64, pods: u32) {
    let template = Template {
        cpus,
        gpus: 0,
        app: "x",
        rules: Vec::new(),
    };
    let request = Request {
        namespace: "a",
        roles: vec![(template, pods)],
        optional: 0,
        priority: 0,
        lifetime: Lifetime::Open,
        grace_seconds: 0,
        may_reserve: true,
        required: None,
        prefers_closeness: false,
    };
    world.step(&Event::Submit(request), &mut |_| {});
}
