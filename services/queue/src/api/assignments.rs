//! Adds their assignments to a page of jobs, as far as one response has room.

use sluice_proto::v1::Job;
use tonic::Status;

use crate::store::{JobAssignment, Jobs};

/// The most in one response, so that it stays within the 4 MiB that clients accept by default.
const MOST: u16 = 5000;

/// Fills in as many of `jobs`, which rise by id, as one response has room for, and says how many.
/// The first always counts, even if only some of its assignments fit.
pub(super) async fn add(store: &Jobs, jobs: &mut [Job]) -> Result<usize, Status> {
    let ids: Vec<i64> = jobs.iter().map(|job| job.id).collect();
    let rows = store.assignments(&ids, i64::from(MOST) + 1).await?;
    Ok(share_out(rows, jobs, MOST.into()))
}

fn share_out(mut rows: Vec<JobAssignment>, jobs: &mut [Job], room: usize) -> usize {
    let cut_short = rows.get(room).map(|row| row.job_id);
    rows.truncate(room);
    let mut rows = rows.into_iter().peekable();
    for (index, job) in jobs.iter_mut().enumerate() {
        job.assignments_truncated = cut_short == Some(job.id);
        while let Some(row) = rows.next_if(|row| row.job_id == job.id) {
            job.assignments.push(row.assignment);
        }
        job.assignments.sort_by_key(|assignment| {
            let time = assignment.assign_time.unwrap_or_default();
            (assignment.slot, time.seconds, time.nanos)
        });
        if job.assignments_truncated {
            return index.max(1);
        }
    }
    jobs.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each job that is kept, how many assignments it got and whether it has more.
    fn shared_out(counts: &[i64], room: usize) -> Vec<(usize, bool)> {
        let row = |job_id, slot| JobAssignment {
            job_id,
            assignment: sluice_proto::v1::Assignment {
                slot,
                ..Default::default()
            },
        };
        let jobs = || (1..).zip(counts);
        let rows = jobs().flat_map(|(id, &count)| (0..count).map(move |slot| row(id, slot)));
        let mut jobs: Vec<_> = jobs()
            .map(|(id, _)| Job {
                id,
                ..Job::default()
            })
            .collect();
        let kept = share_out(rows.take(room + 1).collect(), &mut jobs, room);
        let kept = jobs.iter().take(kept);
        kept.map(|job| (job.assignments.len(), job.assignments_truncated))
            .collect()
    }

    #[test]
    fn a_page_ends_before_a_job_whose_assignments_do_not_fit() {
        assert_eq!(
            shared_out(&[2, 0, 2], 4),
            [(2, false), (0, false), (2, false)]
        );
        assert_eq!(shared_out(&[2, 0, 3, 1], 4), [(2, false), (0, false)]);
    }

    #[test]
    fn a_job_too_large_for_any_page_is_cut_short() {
        assert_eq!(shared_out(&[9, 1], 4), [(4, true)]);
    }
}
