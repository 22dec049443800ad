//! Keeps a leader's pools with the matchers that the `deal` gives them.

use std::{collections::HashMap, time::Duration};

use sluice_model::{PoolName, Time};
use sluice_runtime::{Context, Service};
use tonic::transport::Channel;

use crate::{
    cluster::Cluster,
    deal::{Hand, deal},
    matcher::Matchers,
    store::{Error, Hands, Lease},
};

const PERIOD: Duration = Duration::from_secs(1);
/// Loads are taken no more often than this, so that a burst of jobs does not shuffle the pools.
const WEIGHING_PERIOD: Duration = Duration::from_secs(30);
/// How long a matcher that is alive, but that this replica cannot reach, is left out.
const SHUNNED_FOR: Duration = Duration::from_secs(20);

pub(crate) struct Dealer {
    context: Context,
    channels: HashMap<String, Channel>,
    shunned: HashMap<String, Time>,
    live: Vec<String>,
    due_at: Time,
    weighed_at: Time,
}

impl Dealer {
    pub(crate) fn new(context: Context) -> Self {
        Self {
            context,
            channels: HashMap::new(),
            shunned: HashMap::new(),
            live: Vec::new(),
            due_at: Time(0),
            weighed_at: Time(0),
        }
    }

    pub(crate) fn due_at(&self) -> Time {
        self.due_at
    }

    pub(crate) async fn run(
        &mut self,
        cluster: &Cluster,
        matchers: &mut Matchers,
        lease: &Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.due_at && cluster.pools().all(|pool| matchers.has(pool)) {
            return Ok(());
        }
        self.due_at = now + PERIOD;
        let live = self.without_shunned(lease.live_matchers().await?, matchers, now);
        let Hands { ours, others } = lease.hands().await?;
        let before: HashMap<_, _> = ours.into_iter().map(|it| (it.pool.clone(), it)).collect();
        let is_weighing = self.weighed_at + WEIGHING_PERIOD <= now
            || live != self.live
            || cluster.pools().any(|pool| !before.contains_key(pool));
        let loads = is_weighing.then(|| cluster.loads());
        if is_weighing {
            self.weighed_at = now;
        }
        let hand = |pool: &PoolName| {
            let (old, load) = (
                before.get(pool),
                loads.as_ref().and_then(|it| it.get(pool).copied()),
            );
            Hand {
                pool: pool.clone(),
                load: load.or(old.map(|it| it.load)).unwrap_or(1),
                matcher: old.and_then(|it| it.matcher.clone()),
            }
        };
        let mut hands: Vec<_> = cluster.pools().map(hand).chain(others).collect();
        deal(&mut hands, &live);
        hands.retain(|hand| cluster.pools().any(|pool| *pool == hand.pool));
        if hands.len() != before.len() || hands.iter().any(|it| before.get(&it.pool) != Some(it)) {
            lease.put_hands(&hands).await?;
        }
        self.channels.retain(|matcher, _| live.contains(matcher));
        self.live = live;
        for hand in hands {
            let dealt = hand
                .matcher
                .and_then(|matcher| Some((self.channel(&matcher)?, matcher)));
            matchers.give(hand.pool, dealt, now);
        }
        Ok(())
    }

    /// Leaves out the matchers that this replica cannot reach, unless that would leave none.
    fn without_shunned(
        &mut self,
        mut live: Vec<String>,
        matchers: &Matchers,
        now: Time,
    ) -> Vec<String> {
        // One that has expired and enlisted again has been restarted, and deserves another try.
        self.shunned
            .retain(|matcher, until| now < *until && live.contains(matcher));
        self.shunned.extend(
            matchers
                .unreachable(now)
                .map(|matcher| (matcher, now + SHUNNED_FOR)),
        );
        if !live
            .iter()
            .all(|matcher| self.shunned.contains_key(matcher))
        {
            live.retain(|matcher| !self.shunned.contains_key(matcher));
        }
        live
    }

    fn channel(&mut self, address: &str) -> Option<Channel> {
        if !self.channels.contains_key(address) {
            let channel = self.context.dial(address, Service::Matcher).ok()?;
            self.channels.insert(address.into(), channel);
        }
        self.channels.get(address).cloned()
    }
}
