//! Cancelling. A shelved job is ended here and now; any other by its leader, as a control.

use sluice_model::{LabelSelector, Reason, ReasonCode};
use sluice_proto::v1::{self, Job, JobState};
use sqlx::{PgConnection, QueryBuilder};
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    audit::Entry,
    controls::{Control, Which},
    errors::missing,
    filter,
    jobs::{self, status},
    selector,
};
use crate::store;

/// In one transaction.
const MOST_AT_ONCE: i64 = 2000;

fn cancelled_by(user: &str) -> Reason {
    Reason::new(ReasonCode::Cancelled, format!("by {user}"))
}

impl Api {
    pub(super) async fn cancel_one(
        &self,
        token: &Token,
        request: v1::CancelJobRequest,
    ) -> Result<Job, Status> {
        let which = request.job.map(Which::from);
        let is_by_name = matches!(which, Some(Which::Name(_)));
        let mut job = self
            .find(token, filter::namespace(&request.namespace)?, which)
            .await?;
        let user = self
            .access
            .require(token, Verb::Delete, Some(&job.namespace))
            .await?
            .name;
        if is_by_name && job.finish_time.is_some() {
            job = self.unfinished_namesake(&job).await?.unwrap_or(job);
        }
        if job.state() == JobState::Cancelled {
            return Ok(job);
        }
        let mut db = self.db.begin().await.map_err(status)?;
        let ended = store::cancel_shelved(&mut db, &[job.id], &cancelled_by(&user)).await;
        if ended.map_err(status)?.is_empty() {
            db.rollback().await.map_err(status)?;
            return self
                .control(
                    token,
                    &job.namespace,
                    Some(Which::Id(job.id)),
                    Control::Cancel,
                )
                .await;
        }
        let entry = Entry {
            actor: &user,
            action: "cancel",
            job: Some(&job),
            target: &job.name,
            detail: "",
        };
        entry.commit(db).await?;
        Ok(jobs::by_id(&self.db, job.id).await?.unwrap_or(job))
    }

    async fn unfinished_namesake(&self, job: &Job) -> Result<Option<Job>, Status> {
        let sql = "select max(id) from sluice.jobs where namespace = $1 and name = $2 and finished_at is null";
        let id = sqlx::query_scalar(sql).bind(&job.namespace).bind(&job.name);
        match id.fetch_one(&self.db).await.map_err(status)? {
            Some(id) => jobs::by_id(&self.db, id).await,
            None => Ok(None),
        }
    }

    pub(super) async fn cancel_many(
        &self,
        token: &Token,
        request: v1::CancelJobsRequest,
    ) -> Result<v1::CancelJobsResponse, Status> {
        let namespace =
            filter::namespace(&request.namespace)?.ok_or_else(|| missing("namespace"))?;
        let selector = selector::checked("label_selector", &request.label_selector)?;
        let selector = selector.ok_or_else(|| missing("label_selector"))?;
        self.access
            .require(token, Verb::List, Some(namespace))
            .await?;
        let user = self
            .access
            .require(token, Verb::Delete, Some(namespace))
            .await?
            .name;

        let mut clusters = vec![self.home_cluster.clone()];
        for cluster in self.controllers.abroad().await?.keys() {
            let may = |verb| self.access.allows_in(cluster, token, verb, namespace);
            if matches!(
                tokio::join!(may(Verb::List), may(Verb::Delete)),
                (Ok(true), Ok(true))
            ) {
                clusters.push(cluster.clone());
            }
        }

        // The newest go first, so that cancelling one does not let the next of them start.
        let (mut before, mut cancelled_count, mut asked) = (i64::MAX, 0, Vec::new());
        loop {
            let mut db = self.db.begin().await.map_err(status)?;
            let chosen = matching(&mut db, &clusters, namespace, &selector, before)
                .await
                .map_err(status)?;
            let Some(&oldest) = chosen.last() else { break };
            before = oldest;
            cancelled_count += chosen.len() as i64;
            if !request.validate_only {
                asked.extend(cancel(&mut db, &chosen, &user).await.map_err(status)?);
                let detail = format!("{} jobs in the namespace {namespace}", chosen.len());
                let entry = Entry {
                    actor: &user,
                    action: "cancel",
                    job: None,
                    target: &request.label_selector,
                    detail: &detail,
                };
                entry.commit(db).await?;
            }
        }
        self.until_applied(&asked).await;
        Ok(v1::CancelJobsResponse { cancelled_count })
    }
}

async fn matching(
    db: &mut PgConnection,
    clusters: &[String],
    namespace: &str,
    selector: &LabelSelector,
    before: i64,
) -> sqlx::Result<Vec<i64>> {
    let mut query = QueryBuilder::new(
        "select id from sluice.jobs where finished_at is null
         and not exists (select from sluice.overrides where job_id = id and cancelled) and namespace = ",
    );
    query
        .push_bind(namespace)
        .push(" and id < ")
        .push_bind(before);
    query
        .push(" and (submission is not null or cluster = any(")
        .push_bind(clusters)
        .push("))");
    selector::push_tests(&mut query, selector);
    query
        .push(" order by id desc limit ")
        .push_bind(MOST_AT_ONCE);
    query.build_query_scalar().fetch_all(db).await
}

/// Returns the jobs that are left to their leaders.
async fn cancel(db: &mut PgConnection, jobs: &[i64], user: &str) -> sqlx::Result<Vec<i64>> {
    store::cancel_shelved(db, jobs, &cancelled_by(user)).await?;
    sqlx::query_scalar(
        "insert into sluice.overrides (job_id, actor, cancelled)
         select id, $2, true from sluice.jobs where id = any($1) and finished_at is null order by id
         on conflict (job_id) do update set cancelled = true, actor = $2, version = overrides.version + 1
         returning job_id",
    )
    .bind(jobs)
    .bind(user)
    .fetch_all(db)
    .await
}
