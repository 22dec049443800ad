//! The state machine: what each input changes, and which effects follow.

use std::{collections::VecDeque, time::Duration};

use serde_json::Value;
use sluice_model::{
    AttemptToken, Labels, Namespace, Notice, Order, Progress, QueueStatus, WorkloadKind,
};
use sluice_proto::internal;
use sluice_workloads::{keys::SLURM_POOL, slurm::SlurmOrder};

use crate::{
    adapter::Adapter,
    adapters::Adapters,
    cache::{Cache, Writer},
    creations::Creations,
    details::Detail,
    digest::{Digester, Size, TemplateId},
    in_flight::{InFlight, RequestId},
    io::{Effect, Input, LinkEvent, Observation, Seen},
    orders::{Orders, Task},
    pacing::{Pacer, not_at_once},
    request::{CleanupTask, Create, OrderWrite, Outcome, Request, Write},
    session::Session,
    settings::Settings,
    time::{Instant, Now},
    trial::{Trial, Verdict},
    view::View,
    watch::{self, Listings, Watch, Watcher},
};

const MOST_SIZINGS_IN_FLIGHT: usize = 8;
/// While orders are in flight, there is only one cleanup.
const MOST_CLEANUPS_IN_FLIGHT: usize = 8;
/// Of each writer.
const MOST_STATUSES_IN_FLIGHT: usize = 4;
/// How long a standby remembers a deletion, in case the active controller dies before reporting it.
const STANDBY_MEMORY: Duration = Duration::from_secs(60);
/// How soon to come back for work that is due already.
const AT_ONCE: Duration = Duration::from_millis(1);

/// What a request counts against while it is in flight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Budget {
    Orders,
    Sizings,
    Creations,
    Cleanups,
    Statuses(Writer),
}

/// What is remembered of a request until its outcome comes.
enum Pending {
    Order(Task),
    Sizing(TemplateId),
    Creation(AttemptToken),
    Cleanup(CleanupTask),
    Status(Writer, Option<Detail>),
}

/// Reports a cluster to the queue and carries out its orders.
///
/// Give it inputs with [`handle`](Self::handle), call [`next_effect`](Self::next_effect) until that
/// has nothing, and do both again on the next input or at [`next_wake`](Self::next_wake).
pub struct Controller {
    settings: Settings,
    cache: Cache,
    listings: Listings,
    orders: Orders,
    creations: Creations,
    in_flight: InFlight<Budget, Pending>,
    pacer: Pacer<Writer>,
    session: Option<Session>,
    /// If so, the queue may know of objects that our watches have yet to show.
    another_may_have_led: bool,
    has_connected: bool,
    /// As the shell was last told.
    leads: bool,
    effects: VecDeque<Effect>,
    wake: Option<Instant>,
}

impl Controller {
    /// Where two adapters would put one pod in a group, the earlier wins.
    pub fn new(settings: Settings, adapters: Vec<Box<dyn Adapter>>) -> Self {
        let cache = Cache::new(&settings, adapters);
        let mut watches = Vec::<Watch<Value>>::new();
        watch::all(
            cache.digester(),
            cache.adapters(),
            settings.serves_devices,
            &mut watches,
        );
        let budgets = [
            (Budget::Orders, settings.concurrent_writes),
            (Budget::Creations, settings.concurrent_writes),
            (Budget::Sizings, MOST_SIZINGS_IN_FLIGHT),
            (Budget::Cleanups, MOST_CLEANUPS_IN_FLIGHT),
        ];
        let statuses = cache
            .writers()
            .map(|it| (Budget::Statuses(it), MOST_STATUSES_IN_FLIGHT));
        Self {
            in_flight: InFlight::new(budgets.into_iter().chain(statuses)),
            listings: Listings::new(watches.len()),
            settings,
            cache,
            orders: Orders::default(),
            creations: Creations::default(),
            pacer: Pacer::new(),
            session: None,
            another_may_have_led: false,
            has_connected: false,
            leads: false,
            effects: VecDeque::new(),
            wake: None,
        }
    }

    /// Hands `to` the watch of every kind that must be listed.
    pub fn watches(&self, to: &mut impl Watcher) {
        watch::all(
            self.cache.digester(),
            self.cache.adapters(),
            self.settings.serves_devices,
            to,
        );
    }

    /// The same, as watches that take their objects as JSON.
    pub fn json_watches(&self) -> Vec<Watch<Value>> {
        let mut watches = Vec::new();
        self.watches(&mut watches);
        watches
    }

    /// What makes the digests of a [`Trial`].
    pub fn digester(&self) -> &Digester {
        self.cache.digester()
    }

    /// What job a submission would be. Absent until the watch has shown its namespace.
    pub fn judge(&mut self, trial: Trial, now: Now) -> Option<Verdict> {
        self.has_connected.then(|| self.cache.judge(trial, now))?
    }

    pub fn handle(&mut self, input: Input, now: Now) {
        match input {
            Input::Watch(Observation(seen)) => self.see(*seen, now),
            Input::Link(event) => self.follow_link(event, now),
            Input::Outcome(id, outcome) => self.finish(id, outcome, now),
        }
        self.cache.propagate(now);
    }

    /// The next thing for the shell to do. Give it every message that has come from the queue first,
    /// so that no write starts for an order that has been replaced.
    pub fn next_effect(&mut self, now: Now) -> Option<Effect> {
        if self.effects.is_empty() {
            self.act(now);
        }
        let message = || self.session.as_mut()?.next_message().map(Effect::Send);
        self.effects.pop_front().or_else(message)
    }

    /// When to call [`next_effect`](Self::next_effect) again, if no input comes first.
    pub fn next_wake(&self) -> Option<Instant> {
        self.wake
    }

    fn see(&mut self, seen: Seen, now: Now) {
        match &seen {
            Seen::Listed(round) if self.listings.count(*round) => {
                if !std::mem::replace(&mut self.has_connected, true) {
                    self.effects.push_back(Effect::Connect);
                }
                if self.is_in_term() {
                    self.cache.open_stream(now);
                }
            }
            Seen::Job(change) => self.orders.revisit(&change.id().job_key()),
            _ => {}
        }
        self.cache.observe(seen, now);
    }

    fn is_in_term(&self) -> bool {
        self.session.as_ref().is_some_and(Session::has_begun)
    }

    fn follow_link(&mut self, event: LinkEvent, now: Now) {
        match event {
            LinkEvent::Heard(response) => self.hear(response, now),
            LinkEvent::Sent => self.session.iter_mut().for_each(Session::sent),
            LinkEvent::Opened | LinkEvent::Closed | LinkEvent::StandingBy => {
                // That stream has ended by itself, and the shell would end the next in its place.
                self.effects.retain(|it| !matches!(it, Effect::HangUp(_)));
                self.end_session(now);
                if let LinkEvent::Opened = event {
                    self.session = Some(Session::new(self.settings.largest_message, now.instant));
                } else if let LinkEvent::StandingBy = event {
                    self.another_may_have_led = true;
                    self.cache.forget_deletions(STANDBY_MEMORY, now);
                }
            }
        }
    }

    fn hear(&mut self, response: internal::SyncResponse, now: Now) {
        // After this process was frozen, what lay in its buffers is too old to act on.
        self.check_lease(now);
        let was_in_term = self.is_in_term();
        let Some(session) = &mut self.session else {
            return;
        };
        let orders = response.orders.into_iter().map(Order::try_from);
        let orders = match orders.collect::<Result<Vec<_>, _>>() {
            Ok(orders) => orders,
            Err(invalid) => return self.hang_up(invalid.to_string(), now),
        };
        session.renew(response.lease_millis, now.instant);
        let committed = session.commit(response.committed);
        if !was_in_term {
            self.begin_term(now);
        }
        for order in orders {
            let (view, _, dirty) = self.cache.lend();
            if self.settings.has_slurm {
                self.effects
                    .push_back(Effect::Slurm(slurm_order(&order, view)));
            }
            self.orders.receive(order, dirty);
        }
        for creation in response.creations {
            let replaced = self.creations.receive(creation);
            replaced.into_iter().for_each(|id| self.abort(id));
        }
        // These only inform, so one that cannot be read is passed over.
        for progress in response.progress.into_iter().flat_map(Progress::try_from) {
            self.cache.hear_progress(progress);
        }
        for notice in response.notices.into_iter().flat_map(Notice::try_from) {
            self.cache.hear_notice(notice, now);
        }
        for status in response.queues.into_iter().flat_map(QueueStatus::try_from) {
            self.cache.hear_queue_status(status);
        }
        if let Some(batch) = committed {
            self.cache.commit(batch, now);
        }
    }

    fn begin_term(&mut self, now: Now) {
        self.effects
            .extend(self.settings.has_slurm.then_some(Effect::TermBegan));
        // What a snapshot lacks is taken to have vanished, so it must not be out of date.
        if std::mem::take(&mut self.another_may_have_led) {
            self.effects
                .push_back(Effect::Relist(self.listings.start_over()));
        } else if self.listings.are_complete() {
            self.cache.open_stream(now);
        }
    }

    fn check_lease(&mut self, now: Now) {
        if self
            .session
            .as_ref()
            .is_some_and(|it| now.instant >= it.lease_until())
        {
            self.hang_up("the queue has gone silent".into(), now);
        }
    }

    fn hang_up(&mut self, why: String, now: Now) {
        self.end_session(now);
        self.effects.push_back(Effect::HangUp(why));
    }

    fn end_session(&mut self, now: Now) {
        let Some(session) = self.session.take().filter(Session::has_begun) else {
            return;
        };
        self.another_may_have_led |= now.instant >= session.lease_until();
        self.effects
            .extend(self.settings.has_slurm.then_some(Effect::TermEnded));
        self.cache.close_stream();
        self.orders.withdraw_all();
        for id in self.creations.withdraw_all() {
            self.abort(id);
        }
    }

    fn abort(&mut self, id: RequestId) {
        self.in_flight.end(id);
        self.effects.push_back(Effect::Abort(id));
    }

    fn finish(&mut self, id: RequestId, outcome: Outcome, now: Now) {
        let succeeded = !matches!(outcome, Outcome::Failed | Outcome::NotCreated { .. });
        match (self.in_flight.end(id), outcome) {
            (Some(Pending::Order(task)), outcome) => {
                match outcome {
                    Outcome::Patched(job) => {
                        self.cache
                            .mark_written(&task.key, &task.write, Some(&job), now)
                    }
                    _ if succeeded => self.cache.mark_written(&task.key, &task.write, None, now),
                    _ => {}
                }
                self.orders
                    .finish(task, succeeded, self.cache.lend().2, now.instant);
            }
            (Some(Pending::Sizing(template)), Outcome::Sized(pod, refusal)) => {
                let size = Size {
                    refusal,
                    ..self.cache.digester().size(*pod)
                };
                self.cache.sized(template, size, now);
            }
            (Some(Pending::Creation(token)), outcome) => {
                self.creations.finish(&token);
                if let (Outcome::NotCreated { reason, lasting }, Some(session)) =
                    (outcome, &mut self.session)
                {
                    session.enqueue_failure(internal::CreationFailure {
                        attempt_token: Some((&token).into()),
                        reason: Some((&reason).into()),
                        lasting,
                    });
                }
            }
            (Some(Pending::Cleanup(task)), _) => self.cache.finish_cleanup(task, succeeded, now),
            (Some(Pending::Status(writer, Some(tag))), _) if !succeeded => {
                self.cache.status_failed(writer, &tag, now)
            }
            (Some(Pending::Status(..) | Pending::Sizing(_)) | None, _) => {}
        }
    }

    /// Starts whatever can start, and notes when to come back.
    ///
    /// Orders go first, since they start pods, and may echo attempts for the flush that follows. A
    /// flush may free cleanups and ask for sizes. Statuses come last, and give way to orders in flight.
    fn act(&mut self, now: Now) {
        self.check_lease(now);
        self.cache.tick(now);
        self.orders.tick(now.instant);
        let leads = self.is_in_term();
        if std::mem::replace(&mut self.leads, leads) != leads {
            self.effects.push_back(Effect::Leading(leads));
        }
        if leads {
            self.start_orders(now);
            self.start_creations();
        }
        let next_flush = self.flush(now);
        self.start_sizings();
        let wakes = [
            next_flush,
            leads.then(|| self.start_cleanups(now)).flatten(),
            leads.then(|| self.start_statuses(now)).flatten(),
            self.cache.next_wake(now.instant),
            self.orders.next_wake(),
            self.session.as_ref().map(Session::lease_until),
        ];
        let wake = wakes.into_iter().flatten().min();
        self.wake = wake.map(|at| {
            if at > now.instant {
                at
            } else {
                now.instant + AT_ONCE
            }
        });
    }

    fn start(&mut self, budget: Budget, namespace: Namespace, pending: Pending, request: Request) {
        let id = self.in_flight.start(budget, namespace, pending);
        self.effects.push_back(Effect::Request(id, request));
    }

    fn start_orders(&mut self, now: Now) {
        loop {
            let (view, adapters, dirty) = self.cache.lend();
            let slots = self.in_flight.slots(Budget::Orders);
            let Some(task) = self
                .orders
                .start_next(slots, view, adapters, dirty, now.instant)
            else {
                break;
            };

            let request = Request::Order(Box::new(OrderWrite {
                key: task.key.clone(),
                write: task.write.clone(),
                annotations: annotations(&task.write, view, adapters).unwrap_or_default(),
                trace: task.trace,
                at: now.wall,
            }));
            self.pacer
                .note_order(matches!(task.write, Write::BindToSlurm(..)), now.instant);
            self.start(
                Budget::Orders,
                task.key.namespace.clone(),
                Pending::Order(task),
                request,
            );
        }
        self.cache.propagate(now);
    }

    fn start_creations(&mut self) {
        while let Some((token, creation)) = self.creations.next(
            self.in_flight.slots(Budget::Creations),
            self.in_flight.next_id(),
        ) {
            let namespace = creation.namespace.as_str().into();
            let is_managed = self.cache.view().inventory.is_managed(&namespace);
            let request = Request::Create(Box::new(Create {
                attempt_token: token.clone(),
                creation,
                is_managed,
            }));
            self.start(
                Budget::Creations,
                namespace,
                Pending::Creation(token),
                request,
            );
        }
    }

    /// Returns when to flush again, if there is more to tell and nothing else will prompt that.
    fn flush(&mut self, now: Now) -> Option<Instant> {
        let is_ready = |it: &&mut Session| it.is_idle() && self.cache.has_news(now.instant);
        let session = self.session.as_mut().filter(is_ready)?;
        let turn = self.pacer.flush_turn(self.orders.backlog());
        if now.instant < turn {
            return Some(turn);
        }
        let Some(batch) = self.cache.flush(now) else {
            return self.cache.has_news(now.instant).then_some(now.instant);
        };
        session.enqueue(&batch);
        self.pacer.note_flush(now.instant);
        None
    }

    fn start_sizings(&mut self) {
        while let Some(template) = self
            .cache
            .next_to_size(self.in_flight.slots(Budget::Sizings))
        {
            let (namespace, pending) = (template.namespace.clone(), Pending::Sizing(template.id));
            self.start(Budget::Sizings, namespace, pending, Request::Size(template));
        }
    }

    fn has_orders_in_flight(&self) -> bool {
        !self.in_flight.slots(Budget::Orders).is_empty()
    }

    fn start_cleanups(&mut self, now: Now) -> Option<Instant> {
        let most = if self.has_orders_in_flight() {
            1
        } else {
            MOST_CLEANUPS_IN_FLIGHT
        };
        self.in_flight.set_most(Budget::Cleanups, most);
        while let Some((task, target)) = self
            .cache
            .next_cleanup(self.in_flight.slots(Budget::Cleanups), now)
        {
            let (namespace, pending) = (target.namespace.clone(), Pending::Cleanup(task.clone()));
            self.start(
                Budget::Cleanups,
                namespace,
                pending,
                Request::Cleanup(task, target),
            );
        }
        self.cache.next_cleanup_due(now)
    }

    /// Starts at most one write of each writer, and returns when the next may be due.
    fn start_statuses(&mut self, now: Now) -> Option<Instant> {
        let wakes = self.cache.writers().filter_map(|writer| {
            let budget = Budget::Statuses(writer);
            if self.status_turn(writer, now.instant)? <= now.instant
                && let Some(mut write) =
                    self.cache
                        .next_status(writer, self.in_flight.slots(budget), now)
            {
                let (namespace, pending) = (
                    write.namespace.clone(),
                    Pending::Status(writer, write.tag.take()),
                );
                self.start(budget, namespace, pending, Request::Status(write));
                self.pacer.note_status(writer, now.instant);
            }
            Some(not_at_once(
                self.status_turn(writer, now.instant)?,
                now.instant,
            ))
        });
        wakes.min()
    }

    fn status_turn(&self, writer: Writer, now: Instant) -> Option<Instant> {
        let (due, pace) = self.cache.next_status_due(writer, now)?;
        Some(
            due.max(
                self.pacer
                    .status_turn(&writer, pace, self.has_orders_in_flight(), now),
            ),
        )
    }
}

/// What to write on a pod in the same request that binds or pins it.
fn annotations(write: &Write, view: View, adapters: &Adapters) -> Option<Labels> {
    let to = write.binding()?;
    let pod = view.workloads.pod(&to.pod.uid)?;
    let mut all: Labels = adapters
        .hooks()
        .flat_map(|it| it.bind_annotations(pod, to, view))
        .collect();
    // By this the chart's policy knows a pod on Slurm, which no outage of the controller may evict.
    if let (Write::BindToSlurm(..), Some(node)) = (write, view.inventory.node(&to.node)) {
        all.insert(SLURM_POOL.into(), node.pool.to_string());
    }
    Some(all)
}

/// The part of an order that concerns Slurm.
fn slurm_order(order: &Order, view: View) -> SlurmOrder {
    let members = || view.workloads.members(&order.key);
    // A Job's own controller deletes the pods of one that has expired.
    let expires = order.expire && order.key.kind != WorkloadKind::Suspendable;
    let expired = expires.then(|| members().map(|pod| pod.digest.id.uid.clone()).collect());
    SlurmOrder {
        key: order.key.clone(),
        launches: order.launches.clone(),
        expired: expired.unwrap_or_default(),
        requires_topology: !order.launches.is_empty()
            && members().any(|pod| pod.asks.keys.topology_required.is_some()),
        trace: order.trace,
    }
}
