//! What to write next for a group. No I/O, no clock.
//!
//! An outcome is written to the group first, and its TaskResources then follow. So any prefix of
//! the writes leaves a state from which the next decision carries on.

use std::collections::BTreeSet;

use serde_json::Value;
use sluice_model::Time;
use sluice_workloads::pod_group::kuscia::TaskPhase;

use super::{
    group::{Group, Groups, Member},
    objects::{Partners, Pods, Task, Tasks, stamp, unstamp},
    provide::provide,
    status::{Phase, Status, Topic, Truth},
    write::Write,
};

/// The protocol whose groups have only one attempt.
const BFIA: &str = "bfia";

#[derive(Clone, Copy)]
pub(super) struct Seen<'a> {
    pub(super) tasks: &'a Tasks,
    /// Absent if they have not been read. Nothing is then created or linked.
    pub(super) pods: Option<&'a Pods>,
    pub(super) partners: &'a Partners,
    /// Whether it is the one that may retry now.
    pub(super) has_turn: bool,
    pub(super) now: Time,
}

pub(super) fn decide(group: &Group, seen: &Seen) -> Vec<Write> {
    if group.is_settled() {
        return Vec::new();
    }
    let members = group.members(seen.partners);
    let case = Case {
        group,
        members,
        seen,
        now: seen.now,
    };
    let phase = group.status.phase;
    let validity = group.validate(seen.partners);
    if let Some(spec) = validity.is_ok().then(|| group.with_names()).flatten() {
        return vec![Write::Name(spec)];
    }
    match (phase, validity) {
        (Phase::Reserved, _) => case.let_bind(),
        (Phase::Failed, _) => case.wind_up(),
        (_, Err(fault)) => case.fail(case.say(Topic::Validated, Truth::False, &fault), &fault),
        _ if group.has_expired(seen.now) => case.expire(),
        (Phase::Pending, _) => {
            case.enter(Phase::Creating, case.say(Topic::Validated, Truth::True, ""))
        }
        (Phase::Creating, _) => case.create(),
        (Phase::Reserving, _) => case.reserve(),
        (Phase::ReserveFailed, _) if seen.has_turn => case.retry(),
        (Phase::ReserveFailed, _) => {
            let why = group.status.reason(Topic::Reserved, Truth::False);
            case.move_all(
                TaskPhase::Failed,
                why.unwrap_or("its group's attempt failed"),
            )
        }
    }
}

/// Notes that the API server refused to create or link something.
pub(super) fn obstructed(group: &Group, why: &str, now: Time) -> Option<Write> {
    let status = group
        .status
        .clone()
        .say(Topic::Created, Truth::False, why, now);
    (status.phase == Phase::Creating && status != group.status).then_some(Write::Status(status))
}

/// Groups that each hold what the other needs time out together. If they also retried together
/// they might do so for ever, so they take turns.
pub(super) fn next_to_retry<'a>(
    groups: &'a Groups,
    partners: &Partners,
    now: Time,
) -> Option<&'a String> {
    let live = || {
        let live = groups
            .values()
            .filter(|it| !it.is_settled() && !it.has_expired(now));
        live.filter(|it| it.is_judged_here(partners))
    };
    let has_turn = |group: &Group| {
        let status = &group.status;
        let is_trying = status.held_since().is_some() || now < status.since() + group.wait();
        status.phase == Phase::Reserving && status.retry_count > 0 && is_trying
    };
    if live().any(|group| has_turn(group)) {
        return None;
    }
    let failed = live().filter(|it| it.status.phase == Phase::ReserveFailed);
    let due = failed.filter(|it| it.status.since() + it.retry_interval() <= now);
    let first = due.min_by_key(|it| (it.status.since(), it.created_at));
    first.map(|group| &group.name)
}

/// The TaskResources that have held room for their whole wait with no group here to judge them,
/// each with the status that fails it.
pub(super) fn lapses<'a>(
    groups: &Groups,
    tasks: &'a Tasks,
    partners: &Partners,
    now: Time,
) -> Vec<(&'a Task, Value)> {
    let is_judged = |task: &Task| {
        let group = task.group.as_ref().and_then(|name| groups.get(name));
        group.is_some_and(|group| {
            let is_listed = || group.members(partners).iter().any(|it| it.id == task.id);
            let is_its_own = task.group_uid.as_ref() == Some(&group.uid);
            !group.is_settled() && group.is_judged_here(partners) && is_its_own && is_listed()
        })
    };
    let is_late = |task: &Task| {
        let since = unstamp(task.status["lastTransitionTime"].as_str());
        since.is_none_or(|since| since + task.wait <= now)
    };
    let held = tasks
        .values()
        .filter(|it| it.phase() == TaskPhase::Reserved);
    held.filter(|it| !it.is_remote && !partners.contains_key(&it.id.0))
        .filter(|it| is_late(it) && !is_judged(it))
        .map(|task| {
            let why = format!("nobody made it Schedulable within {}s", task.wait.as_secs());
            (
                &**task,
                TaskPhase::Failed.enter(&task.status, &why, &stamp(now)),
            )
        })
        .collect()
}

struct Case<'a> {
    group: &'a Group,
    members: Vec<Member<'a>>,
    seen: &'a Seen<'a>,
    now: Time,
}

impl Case<'_> {
    fn task(&self, member: &Member) -> Option<&Task> {
        self.group.task(member, self.seen.tasks)
    }

    fn count(&self, phase: TaskPhase) -> usize {
        let tasks = self.members.iter().filter_map(|it| self.task(it));
        tasks.filter(|task| task.phase() == phase).count()
    }

    fn domains(&self, test: impl Fn(Option<TaskPhase>) -> bool) -> String {
        let members = self.members.iter();
        let chosen = members.filter(|it| test(self.task(it).map(Task::phase)));
        let domains: BTreeSet<_> = chosen.map(|it| it.party.domain.as_str()).collect();
        format!("domain [{}]", Vec::from_iter(domains).join(","))
    }

    fn laggards(&self) -> String {
        self.domains(|phase| phase != Some(TaskPhase::Reserved))
    }

    fn say(&self, topic: Topic, truth: Truth, reason: &str) -> Status {
        self.group
            .status
            .clone()
            .say(topic, truth, reason, self.now)
    }

    fn write(&self, status: Status) -> Vec<Write> {
        Vec::from_iter((status != self.group.status).then_some(Write::Status(status)))
    }

    fn enter(&self, phase: Phase, status: Status) -> Vec<Write> {
        self.write(status.enter(phase, self.now))
    }

    fn fail(&self, status: Status, why: &str) -> Vec<Write> {
        self.enter(
            Phase::Failed,
            status.say(Topic::Failed, Truth::True, why, self.now),
        )
    }

    /// Schedulable is final, since binds may be under way.
    fn move_all(&self, phase: TaskPhase, why: &str) -> Vec<Write> {
        let tasks = self.members.iter().filter_map(|it| self.task(it));
        let astray = tasks.filter(|it| ![phase, TaskPhase::Schedulable].contains(&it.phase()));
        let patch = |task: &Task| phase.enter(&task.status, why, &stamp(self.now));
        astray
            .map(|task| Write::Move(task.clone().into(), patch(task)))
            .collect()
    }

    fn needs(&self, pods: &Pods) -> impl Iterator<Item = Result<Vec<Write>, String>> {
        let members = self.members.iter();
        members.map(move |it| provide(self.group, it, self.seen.tasks, pods, self.now))
    }

    /// Nothing is made until all can be, so that no party holds room for one that cannot come.
    fn create(&self) -> Vec<Write> {
        let created = || self.enter(Phase::Reserving, self.say(Topic::Created, Truth::True, ""));
        // Only Reserving has a timeout.
        if self.count(TaskPhase::Reserved) > 0
            && self.members.iter().all(|it| self.task(it).is_some())
        {
            return created();
        }
        let Some(pods) = self.seen.pods else {
            return Vec::new();
        };
        let mut writes: Vec<_> = match self.needs(pods).collect::<Result<Vec<_>, _>>() {
            Ok(needs) => needs.into_iter().flatten().collect(),
            Err(obstacle) => return self.write(self.say(Topic::Created, Truth::False, &obstacle)),
        };
        let is_creation = |write: &Write| matches!(write, Write::Create(..));
        if writes.iter().any(is_creation) {
            writes.retain(is_creation);
        }
        if writes.is_empty() { created() } else { writes }
    }

    fn reserve(&self) -> Vec<Write> {
        let verdict = match self.group.is_judged_here(self.seen.partners) {
            true => self.judge(),
            false => self.follow(),
        };
        match self.seen.pods {
            Some(pods) if verdict.is_empty() => self.needs(pods).flatten().flatten().collect(),
            _ => verdict,
        }
    }

    fn judge(&self) -> Vec<Write> {
        let (group, reserved) = (self.group, self.count(TaskPhase::Reserved));
        let (quorum, parties) = (group.spec.min_reserved_members, self.members.len());
        let held_since = group.status.held_since();
        if reserved >= quorum {
            let why = format!("{reserved} of its {parties} parties held room");
            self.enter(
                Phase::Reserved,
                self.say(Topic::Reserved, Truth::True, &why),
            )
        } else if parties - self.count(TaskPhase::Failed) < quorum {
            self.give_up(&self.domains(|phase| phase == Some(TaskPhase::Failed)))
        } else if held_since.is_some_and(|since| since + group.wait() <= self.now) {
            self.give_up(&self.laggards())
        } else if reserved > 0 || held_since.is_some() {
            let why = format!("waiting for {}", self.laggards());
            self.write(self.say(Topic::Reserved, Truth::Unknown, &why))
        } else {
            Vec::new()
        }
    }

    /// One TaskResource never speaks for another, since its namespace's users can write it.
    fn follow(&self) -> Vec<Write> {
        if self.count(TaskPhase::Schedulable) < self.members.len().max(1) {
            return Vec::new();
        }
        let why = "its initiator made every party here Schedulable";
        self.enter(Phase::Reserved, self.say(Topic::Reserved, Truth::True, why))
    }

    fn give_up(&self, laggards: &str) -> Vec<Write> {
        let why = cannot_reserve(laggards);
        let status = self.say(Topic::Reserved, Truth::False, &why);
        match self.group.protocol.as_deref() {
            Some(BFIA) => self.fail(status, &why),
            _ => self.enter(Phase::ReserveFailed, status),
        }
    }

    /// The TaskResources go first, so that a Failed one in a Reserving group is never left over.
    fn retry(&self) -> Vec<Write> {
        let mut status = self.group.status.clone();
        status.retry_count = status.retry_count.saturating_add(1);
        let mut writes = self.move_all(TaskPhase::Reserving, "its group is trying again");
        writes.extend(self.enter(Phase::Reserving, status));
        writes
    }

    fn expire(&self) -> Vec<Write> {
        let old = &self.group.status;
        let cause = match old.phase {
            Phase::Reserving if !self.group.is_judged_here(self.seen.partners) => {
                Some("its initiator did not let it bind".into())
            }
            Phase::Reserving => Some(cannot_reserve(&self.laggards())),
            Phase::ReserveFailed => old.reason(Topic::Reserved, Truth::False).map(Into::into),
            _ => old.reason(Topic::Created, Truth::False).map(Into::into),
        };
        let cause = cause.unwrap_or_else(|| "its TaskResources were not ready".into());
        let why = format!(
            "the group's lifetime of {}s ended: {cause}",
            self.group.lifetime().as_secs()
        );
        let status = self.say(Topic::Reserved, Truth::False, &cause);
        self.fail(
            status.say(Topic::Expired, Truth::True, &why, self.now),
            &why,
        )
    }

    fn let_bind(&self) -> Vec<Write> {
        let mut writes = self.move_all(TaskPhase::Schedulable, "a quorum of its group held room");
        let Some(pods) = self.seen.pods else {
            return writes;
        };
        // The quorum may have held before the other parties' pods were linked.
        let needs = self.needs(pods).flatten().flatten();
        writes.extend(needs.filter(|write| matches!(write, Write::Link(..))));
        self.complete(writes, self.say(Topic::Scheduled, Truth::True, ""))
    }

    fn wind_up(&self) -> Vec<Write> {
        let why = self.group.status.reason(Topic::Failed, Truth::True);
        let writes = self.move_all(TaskPhase::Failed, why.unwrap_or("its group failed"));
        self.complete(writes, self.group.status.clone())
    }

    fn complete(&self, mut writes: Vec<Write>, mut status: Status) -> Vec<Write> {
        status.completion_time = Some(stamp(self.now));
        writes.push(Write::Status(status));
        writes
    }
}

/// In Kuscia's words, which its users' tools may look for.
fn cannot_reserve(laggards: &str) -> String {
    format!("{laggards} can not reserve resources for pods")
}
