//! What every [`Store`] must do, as tests that run against both the model and Postgres.
//!
//! Each case panics if the store breaks the contract. Together they call every method of the traits.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod commits;
mod federation;
mod leases;
mod records;
pub(crate) mod samples;
mod submissions;
mod tenancy;

use std::time::Duration;

use futures::future::BoxFuture;
use sluice_model::{ClusterName, JobId, NodeReservation, Report, Time};
use sluice_proto::v1;
use sluice_queue::term::{Store, Verdict, Wakes};
use tokio::sync::watch;
use tonic::async_trait;

use crate::{Control, Submission};

/// A store under test, with all who use it besides leaders.
#[async_trait]
pub trait Fixture: Sync {
    fn store(&self) -> &dyn Store;

    /// The store's own time.
    fn now(&self) -> Time;

    /// Makes all that is stored this much older. Leases that were taken before must not be used again.
    async fn age(&self, by: Duration);

    /// Its notifications.
    fn wakes(&self) -> watch::Receiver<Wakes>;

    async fn submit(&self, submission: Submission) -> JobId;

    /// As the user `operator`. It must be one that the API accepts.
    async fn control(&self, job: JobId, control: Control);

    /// As the user `operator`.
    async fn pause_queue(&self, queue: &str);

    async fn reserve_nodes(&self, cluster: ClusterName, reservation: NodeReservation);

    /// Makes these jobs the parties to a joint reservation that is in this state.
    async fn set_verdict(&self, parties: &[JobId], verdict: &Verdict);

    async fn enlist(&self, address: &str, is_leaving: bool);

    /// Returns the id of the dry run.
    async fn ask_dry_run(&self, cluster: ClusterName, reports: Vec<Report>) -> i64;

    async fn dry_run_answer(&self, id: i64) -> Option<Vec<v1::Forecast>>;
}

/// One rule of the contract. It must be given a store that is empty.
pub struct Case {
    pub name: &'static str,
    pub run: for<'a> fn(&'a dyn Fixture) -> BoxFuture<'a, ()>,
}

macro_rules! cases {
    ($($module:ident::$case:ident,)*) => {
        /// The whole contract.
        pub const CASES: &[Case] = &[
            $(Case { name: stringify!($case), run: |fixture| Box::pin($module::$case(fixture)) },)*
        ];

        #[cfg(test)]
        mod on_the_model {
            $(
                #[tokio::test(start_paused = true)]
                async fn $case() {
                    super::$module::$case(&crate::tests::Model::new()).await;
                }
            )*
        }
    };
}

cases! {
    leases::a_lease_passes_on_when_it_expires_or_is_released,
    leases::a_deposed_leader_can_change_nothing,
    leases::a_new_term_waits_for_the_last_commit,
    leases::a_frozen_leader_loses_its_transaction,
    commits::a_job_is_read_as_it_was_written,
    commits::a_stale_guard_fails_the_whole_commit,
    commits::a_row_that_breaks_a_constraint_is_left_out_whole,
    commits::a_workload_has_one_open_job,
    submissions::jobs_leave_their_shelf_oldest_first_and_once,
    submissions::a_token_finds_only_its_own_job,
    submissions::controls_stand_until_they_are_applied,
    submissions::a_restored_database_is_mended_from_tokens,
    submissions::a_name_means_one_job_for_good,
    tenancy::queues_are_read_again_only_when_they_change,
    tenancy::clusters_take_turns_to_charge_a_queue,
    tenancy::usage_decays_and_backlogs_add_up,
    federation::a_job_moves_once_its_own_cluster_has_told_it_to_wait,
    federation::whoever_locks_a_job_first_has_it,
    federation::pools_are_shared_between_live_matchers,
    records::a_successor_learns_of_bad_nodes_lanes_and_past_runs,
    records::a_waiting_job_has_its_own_times_or_its_lines,
    records::dry_runs_are_answered_in_order,
}
