//! What the database itself guarantees.

use std::{collections::BTreeSet, path::Path};

use sluice_proto::v1;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, migrate::Migrator};

use crate::harness::{Launch, ReasonCode, Scope, State};

/// The constraint that refuses a statement about the job `$1`. Nothing is ever committed.
async fn refusal(t: &Scope, sql: &str, job: i64) -> Option<String> {
    let mut transaction = t.database.begin().await.unwrap();
    let result = transaction
        .execute(sqlx::query(AssertSqlSafe(sql)).bind(job))
        .await;
    let error = result.err()?.into_database_error().unwrap();
    Some(error.constraint().unwrap_or(error.message()).to_owned())
}

/// The last migration of the release.
const RELEASED: usize = 7;

/// Every column of Sluice's tables and views, with its type.
async fn columns(db: &mut PgConnection) -> BTreeSet<String> {
    let columns = sqlx::query_scalar(
        "select concat_ws(' ', table_schema, table_name, column_name, udt_name)
         from information_schema.columns where table_schema in ('sluice', 'dashboard')",
    );
    columns.fetch_all(db).await.unwrap().into_iter().collect()
}

async fn migrate(db: &mut PgConnection, count: usize) {
    let migrations = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../migrations");
    let all = Migrator::new(migrations).await.unwrap();
    let mut migrator = Migrator::with_migrations(all.iter().take(count).cloned().collect());
    migrator.create_schema("sluice");
    migrator.run(db).await.unwrap();
}

#[tokio::test]
async fn an_upgrade_gives_open_jobs_their_causes_and_keeps_what_a_rollback_needs() {
    let t = Scope::shared().await;
    let create = sqlx::raw_sql(AssertSqlSafe(format!(
        r#"create database "{}""#,
        t.namespace
    )));
    create.execute(&t.database).await.unwrap();
    let options = (*t.database.connect_options())
        .clone()
        .database(&t.namespace);
    let mut db = PgConnection::connect_with(&options).await.unwrap();
    migrate(&mut db, RELEASED).await;
    let jobs = sqlx::raw_sql(include_str!("recovery/released.sql"));
    jobs.execute(&mut db).await.unwrap();
    let released = columns(&mut db).await;

    migrate(&mut db, usize::MAX).await;
    assert_eq!(
        Vec::from_iter(released.difference(&columns(&mut db).await)),
        [""; 0]
    );
    let causes = "select name || ' ' || cause from sluice.jobs where cause is not null order by id";
    let causes: Vec<String> = sqlx::query_scalar(causes).fetch_all(&mut db).await.unwrap();
    assert_eq!(causes, ["new awaits_dependency", "dispatched fits_no_node"]);
}

#[tokio::test]
async fn illegal_states_cannot_be_written() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.job("live", 2).create().await;
    t.pod("done").seconds(0.1).create().await;
    let live = t.until_state("live", State::Running).await.id;
    let done = t.until_state("done", State::Succeeded).await.id;
    let update = |change: &str| format!("update sluice.jobs set {change} where id = $1");
    let assign = |serial_slot_pod: &str| {
        format!(
            "insert into sluice.assignments
                 (serial, slot, pod, pod_uid, job_id, attempt, role, node, draining, assigned_at)
             select {serial_slot_pod}, job_id, attempt, role, 'other', draining, assigned_at
             from sluice.assignments where job_id = $1 and slot = 0"
        )
    };
    let moved = "update sluice.assignments set node = 'other' where job_id = $1".into();
    for (sql, job, constraint) in [
        (
            update("state = 'succeeded'"),
            live,
            "only_finished_has_an_end",
        ),
        (
            update("state = 'failed', finished_at = now()"),
            live,
            "failure_has_a_reason",
        ),
        (update("state = 'pending'"), live, "waiting_has_not_started"),
        (update("closed = true"), live, "only_finished_is_closed"),
        (update("cause = 'whim'"), live, "cause_is_known"),
        (update("kind = ''"), live, "kind_is_named"),
        (
            update("state = 'running', finished_at = null"),
            done,
            "results_are_final",
        ),
        (assign("9, 0, null, null"), live, "a_slot_is_on_one_node"),
        (assign("9, 9, pod, pod_uid"), live, "a_pod_is_in_one_slot"),
        (moved, live, "assignments_never_move"),
    ] {
        assert_eq!(
            refusal(&t, &sql, job).await.as_deref(),
            Some(constraint),
            "{sql}"
        );
    }

    for from in State::ALL {
        for &to in State::ALL {
            let sql = format!(
                "insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state)
                 values ($1, now(), 99, 1, '{from}', '{to}')"
            );
            let expected = (!from.may_become(to)).then_some("step_is_legal");
            assert_eq!(
                refusal(&t, &sql, live).await.as_deref(),
                expected,
                "{from} to {to}"
            );
        }
        let status = sqlx::query_scalar("select sluice.submit_status($1::sluice.state)");
        let status: String = status
            .bind(from.as_str())
            .fetch_one(&t.database)
            .await
            .unwrap();
        assert_eq!(status, from.submit_status().as_str());
    }
}

#[tokio::test]
async fn finished_jobs_are_pruned_and_live_ones_kept() {
    let stack = Launch::private()
        .await
        .config("[queue]\nretention = \"2s\"\n")
        .start();
    let t = Scope::on(stack).await;
    t.node("a").create().await;
    t.pod("live").create().await;
    t.pod("done").create().await;
    let done = t.until_state("done", State::Running).await;
    t.finish("done", 0).await;
    t.eventually("it to be pruned", async || t.row("done").await.is_none())
        .await;
    assert!(t.transitions(&done).await.is_empty() && t.assignments(&done).await.is_empty());

    // Its pod still exists, and must not be taken for new work.
    t.stack.kill("controller").await;
    t.pod("later").create().await;
    t.until_bound("later").await;
    let names: Vec<_> = t.rows().await.into_iter().map(|row| row.name).collect();
    assert_eq!(names, ["live", "later"]);
}

#[tokio::test]
async fn a_reasons_figures_are_stored_with_its_job_and_its_transition() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("slow").key("duration", "1s").create().await;
    t.until_reason("slow", ReasonCode::TimeLimit).await;
    let request = v1::ExplainJobRequest {
        namespace: t.namespace.clone(),
        job: Some(v1::explain_job_request::Job::Name("slow".into())),
    };
    let mut explained = t
        .queue_api()
        .explain_job(request)
        .await
        .unwrap()
        .into_inner();
    let limit = [v1::Figure {
        measure: "limit".into(),
        resource: "seconds".into(),
        amount: 1,
    }];
    assert_eq!(explained.job.unwrap().reason.unwrap().figures, limit);
    assert_eq!(
        explained.transitions.pop().unwrap().reason.unwrap().figures,
        limit
    );
}
