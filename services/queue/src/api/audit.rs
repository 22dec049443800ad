//! The record of who did what.

use sluice_proto::v1::Job;
use sqlx::PgTransaction;
use tonic::Status;

use super::jobs::status;

pub(super) struct Entry<'a> {
    pub(super) actor: &'a str,
    pub(super) action: &'static str,
    pub(super) job: Option<&'a Job>,
    pub(super) target: &'a str,
    pub(super) detail: &'a str,
}

impl Entry<'_> {
    /// Commits a control together with its record, and wakes the leaders.
    pub(super) async fn commit(self, mut db: PgTransaction<'_>) -> Result<(), Status> {
        let insert = sqlx::query(
            "with recorded as (
                 insert into sluice.controls (actor, action, job_id, namespace, target, detail)
                 values ($1, $2, $3, $4, $5, $6)
             )
             select pg_notify('sluice', '')",
        )
        .bind(self.actor)
        .bind(self.action)
        .bind(self.job.map(|job| job.id))
        .bind(self.job.map(|job| &job.namespace))
        .bind(self.target)
        .bind(self.detail);
        insert.execute(&mut *db).await.map_err(status)?;
        db.commit().await.map_err(status)
    }
}
