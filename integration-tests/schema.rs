//! What the database itself guarantees.

use sqlx::{AssertSqlSafe, Executor};

use crate::harness::{Launch, Scope, State};

/// The constraint that refuses a statement about the job `$1`. Nothing is ever committed.
async fn refusal(t: &Scope, sql: &str, job: i64) -> Option<String> {
    let mut transaction = t.database.begin().await.unwrap();
    let result = transaction
        .execute(sqlx::query(AssertSqlSafe(sql)).bind(job))
        .await;
    let error = result.err()?.into_database_error().unwrap();
    Some(error.constraint().unwrap_or(error.message()).to_owned())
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
    t.pod("done").seconds(0.1).create().await;
    let done = t.until_state("done", State::Succeeded).await;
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
