//! The schema's constraints on jobs, transitions and assignments, each under its name there.

use sluice_model::{ClusterName, State};
use sluice_queue::term::{Assignment, Error, JobStatus, Record, Transition};

use super::JobRow;

fn require(name: &str, holds: bool) -> Result<(), Error> {
    match holds {
        true => Ok(()),
        false => Err(Error::Refused(format!(
            "it violates the constraint \"{name}\""
        ))),
    }
}

/// `others` are all jobs but the new one.
pub(super) fn check_insert<'a>(
    new: &Record,
    cluster: &ClusterName,
    others: impl Iterator<Item = &'a JobRow>,
) -> Result<(), Error> {
    for other in others {
        require("jobs_pkey", other.record.id != new.id)?;
        let are_open = !(new.status.closed || other.record.status.closed);
        let are_alike = other.record.key == new.key
            && other.record.kind == new.kind
            && other.cluster == *cluster;
        require("jobs_one_for_each_workload", !(are_open && are_alike))?;
    }
    Ok(())
}

pub(super) fn check_update(old: &JobStatus, new: &JobStatus) -> Result<(), Error> {
    let keeps_result = !old.state.is_finished() || new.state == old.state;
    require(
        "results_are_final",
        keeps_result && new.attempt >= old.attempt && !old.closed,
    )
}

pub(super) fn check_row(row: &JobRow) -> Result<(), Error> {
    let status = &row.record.status;
    let (state, is_finished) = (status.state, status.state.is_finished());
    let is_placed = matches!(state, State::Dispatched | State::Assumed);
    let may_have_started = state == State::Running || is_finished;
    require("jobs_attempt_check", status.attempt.0 > 0)?;
    require(
        "failure_has_a_reason",
        state != State::Failed || status.reason.is_some(),
    )?;
    require(
        "only_assumed_has_a_deadline",
        (state == State::Assumed) == status.assumed_at.is_some(),
    )?;
    require("placed_has_a_pool", !is_placed || status.pool.is_some())?;
    require(
        "running_has_started",
        state != State::Running || status.started_at.is_some(),
    )?;
    require(
        "waiting_has_not_started",
        may_have_started || status.started_at.is_none(),
    )?;
    require(
        "only_finished_has_an_end",
        is_finished == status.finished_at.is_some(),
    )?;
    require("only_finished_is_closed", is_finished || !status.closed)?;
    require(
        "finished_holds_no_floor",
        !is_finished || status.admitted_at.is_none(),
    )?;
    require(
        "shelved_has_not_moved",
        !row.shelved || matches!(state, State::New | State::Pending),
    )
}

pub(super) fn check_transition(new: &Transition, earlier: &[Transition]) -> Result<(), Error> {
    let begins_with_new = match new.step {
        0 => new.from.is_none() && new.to == State::New,
        _ => new.from.is_some(),
    };
    require("transitions_attempt_check", new.attempt.0 > 0)?;
    require("history_begins_with_new", begins_with_new)?;
    require(
        "step_is_legal",
        new.from.is_none_or(|from| from.may_become(new.to)),
    )?;
    require(
        "transitions_pkey",
        earlier.iter().all(|it| it.step != new.step),
    )
}

pub(super) fn check_unreleased(old: &Assignment) -> Result<(), Error> {
    require("assignments_never_move", old.released_at.is_none())
}

/// Checks the one with this serial, which has just been written, against the rest of its job's.
pub(super) fn check_assignment(serial: u32, all: &[Assignment]) -> Result<(), Error> {
    let open = || all.iter().filter(|it| it.released_at.is_none());
    let Some(new) = open().find(|it| it.serial == serial) else {
        return Ok(());
    };
    require("assignments_attempt_check", new.attempt.0 > 0)?;
    for other in open().filter(|it| it.serial != serial) {
        let pods = new.pod.as_ref().zip(other.pod.as_ref());
        require("a_slot_is_on_one_node", other.slot != new.slot)?;
        require(
            "a_pod_is_in_one_slot",
            pods.is_none_or(|(a, b)| a.uid != b.uid),
        )?;
    }
    Ok(())
}
