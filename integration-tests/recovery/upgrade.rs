//! Databases that other releases wrote, and services of other versions.

mod versions;

use std::{collections::BTreeSet, path::Path};

use sluice_proto::v1;
use sqlx::{AssertSqlSafe, migrate::Migrator};

use crate::harness::{Launch, ReasonCode, Scope, State};

/// How the SHA-384 of each released migration begins. A queue refuses a database whose own differ.
const RELEASED: [&str; 10] = [
    "e6977fe6a393baf881f539bc1ed5fa93",
    "8e47c9eda64983212658ae2d701a3b73",
    "0557c1704d653e12a9f25ad5124a4924",
    "95475b9fe1e5877da9c13766cbef4e7e",
    "051104c01489d9b4a2a7898231f2040d",
    "d8df6581e18c06be75bfe598204dbb4e",
    "93c0a0b01e220a9d03489b68c4248a87",
    "7bbca5b284ec90cd91741770daa1d854",
    "2fff9ca6decd4ea9b5a1c96f9fbc765c",
    "dddf2690c56fd3e914fcebe6bb3f2c5b",
];

/// The last migration of the release whose rows `released.sql` has.
const FIXTURE_VERSION: usize = 7;

/// What an upgrade must leave as it is, even once a leader has moved the open jobs on.
const LASTING: &str = "
    select (id, namespace, name, kind, queue, priority, submitted_at, submitter, labels, array_index)::text
    from dashboard.jobs
    union all
    select (id, pool, state, submit_status, reason, pods, started_at, finished_at, attempt, exit_code)::text
    from dashboard.jobs where finished_at is not null
    union all
    select (job_id, at, from_state, to_state, submit_status, reason, step, attempt)::text
    from dashboard.transitions
    union all
    select (job_id, slot, node, assigned_at, attempt)::text from dashboard.assignments";

async fn migrator() -> Migrator {
    let migrations = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../migrations");
    Migrator::new(migrations).await.unwrap()
}

#[tokio::test]
async fn released_migrations_are_never_edited() {
    let migrator = migrator().await;
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let released = migrator.iter().take(RELEASED.len());
    let checksums = Vec::from_iter(released.map(|it| hex(&it.checksum[..16])));
    assert_eq!(checksums, RELEASED, "add a migration instead");
}

#[tokio::test]
async fn a_released_database_opens_whole_and_a_later_one_is_tolerated() {
    // The fixture's finished jobs grow no younger.
    let launch = Launch::private().await.nodes(1);
    let stack = launch.config("[queue]\nretention = \"36500d\"\n").start();
    let t = Scope::named(stack, "default").await;
    t.node("a").label("disk", "fast").create().await;
    t.stack.freeze("queue");
    install_released(&t).await;
    let before = lasting(&t).await;
    let states = BTreeSet::from_iter(t.rows().await.into_iter().map(|row| row.state));
    assert_eq!(states.len(), State::ALL.len());
    t.stack.kill("queue").await;

    // Its pods were in another cluster.
    t.until_reason("running", ReasonCode::OutcomeUnknown).await;
    for name in ["new", "pending-0", "pending-1", "dispatched", "assumed"] {
        t.until_state(name, State::Succeeded).await;
    }
    let after = lasting(&t).await;
    assert_eq!(Vec::from_iter(before.difference(&after)), [""; 0]);
    let applied = sqlx::query_scalar::<_, i64>("select count(*) from sluice.migrations");
    let applied = applied.fetch_one(&t.database).await.unwrap();
    assert_eq!(applied as usize, migrator().await.iter().count());
    let times = "select waited::text, ran::text from dashboard.jobs where name = 'failed'";
    let times = sqlx::query_as(times).fetch_one(&t.database).await;
    let times: (String, String) = times.unwrap();
    assert_eq!(times, ("00:00:00.295".into(), "00:00:00.347".into()));
    let request = v1::ListJobsRequest::default();
    let listed = t.queue_api().list_jobs(request).await.unwrap().into_inner();
    assert_eq!(listed.jobs.len(), 9);
    assert!(
        t.sluice(&["describe", "job", "failed"])
            .ok()
            .contains("code 3")
    );

    // As when a replica restarts in the middle of a rolling upgrade.
    let later = "alter table sluice.jobs add later integer not null default 0;
         insert into sluice.migrations (version, description, success, checksum, execution_time)
         values (9999, 'later', true, '', 0)";
    sqlx::raw_sql(later).execute(&t.database).await.unwrap();
    t.stack.kill("queue").await;
    t.job("next", 2).seconds(0.1).create().await;
    assert!(t.until_state("next", State::Succeeded).await.id > 9);

    versions::the_releases_controller_is_refused(&t).await;
}

async fn install_released(t: &Scope) {
    let mut db = t.database.acquire().await.unwrap();
    let empty = sqlx::raw_sql("drop schema sluice, dashboard cascade");
    empty.execute(&mut *db).await.unwrap();
    let released = migrator()
        .await
        .iter()
        .take(FIXTURE_VERSION)
        .cloned()
        .collect();
    let mut migrator = Migrator::with_migrations(released);
    migrator.create_schema("sluice");
    migrator.dangerous_set_table_name("sluice.migrations");
    migrator.run(&mut *db).await.unwrap();
    let rows = include_str!("released.sql");
    let rows = AssertSqlSafe(format!(
        "{rows} update sluice.clusters set expires_at = now()"
    ));
    sqlx::raw_sql(rows).execute(&mut *db).await.unwrap();
}

async fn lasting(t: &Scope) -> BTreeSet<String> {
    let rows = sqlx::query_scalar(LASTING).fetch_all(&t.database).await;
    rows.unwrap().into_iter().collect()
}
