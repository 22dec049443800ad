//! The record of who did what.

use sqlx::PgTransaction;

pub(super) struct AuditRecord<'a> {
    pub(super) actor: &'a str,
    pub(super) action: &'static str,
    /// The id and the namespace of the job, if it is about one.
    pub(super) job: Option<(i64, &'a str)>,
    /// The name of the job, queue or reservation.
    pub(super) target: &'a str,
    pub(super) detail: &'a str,
}

impl AuditRecord<'_> {
    /// Commits a control together with its record, and wakes the leaders.
    pub(super) async fn commit(self, mut db: PgTransaction<'_>) -> sqlx::Result<()> {
        let (job, namespace) = self.job.unzip();
        let insert = sqlx::query!(
            "with recorded as (
                 insert into sluice.controls (actor, action, job_id, namespace, target, detail)
                 values ($1, $2, $3, $4, $5, $6)
             )
             select pg_notify('sluice', '')",
            self.actor,
            self.action,
            job,
            namespace,
            self.target,
            self.detail,
        );
        insert.execute(&mut *db).await?;
        db.commit().await
    }
}
