//! The read-only role, and the migration that makes it.

use std::{fs, path::Path};

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::harness::{Stack, until};

async fn run(db: &mut PgConnection, sql: &str) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(db)
        .await
        .map(drop)
}

#[tokio::test]
async fn the_dashboards_login_reads_every_view_and_nothing_else() {
    let stack = Stack::shared();
    let environment = fs::read_to_string(format!("/proc/{}/environ", stack.pid("dashboard")));
    let environment = environment.unwrap();
    let url = (environment.split('\0'))
        .find_map(|entry| entry.strip_prefix("SLUICE_DASHBOARD__DATABASE_URL="));
    let mut db = PgConnection::connect(url.unwrap()).await.unwrap();
    let relations = sqlx::query_scalar(
        "select relnamespace::regnamespace || '.' || relname from pg_class
         where relkind in ('r', 'v') and relnamespace::regnamespace::text in ('sluice', 'dashboard')",
    );
    let (views, tables): (Vec<String>, _) =
        (relations.fetch_all(&mut db).await.unwrap().into_iter())
            .partition(|name: &String| name.starts_with("dashboard."));
    assert!(views.len() > 10 && tables.contains(&"sluice.submissions".into()));
    for view in &views {
        run(&mut db, &format!("select * from {view}"))
            .await
            .unwrap();
    }
    let uses = |table| {
        [
            format!("select from {table}"),
            format!("delete from {table} where false"),
        ]
    };
    let others = [
        "update dashboard.jobs set priority = 1 where false",
        "delete from dashboard.assignments where false",
        "insert into dashboard.controls (actor) select '' where false",
        "create table dashboard.mine ()",
        "set role sluice",
    ];
    for sql in tables.iter().flat_map(uses).chain(others.map(Into::into)) {
        let refusal = run(&mut db, &sql).await.expect_err(&sql).to_string();
        assert!(refusal.contains("permission denied"), "{sql}: {refusal}");
    }
}

#[tokio::test]
async fn the_migration_needs_no_right_to_create_roles_and_may_race_for_the_role() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../migrations");
    let files = fs::read_dir(directory).unwrap();
    let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
    files.sort();
    let migrations = String::from_iter(files.iter().map(|it| fs::read_to_string(it).unwrap()));
    // The server has the real role already.
    let migrations = migrations.replace("sluice_dashboard", "raced_for");
    let migrate = format!("begin; create schema sluice; {migrations}");

    let stack = Stack::shared();
    let url = stack.var("DATABASE_URL");
    let mut server = PgConnection::connect(&url).await.unwrap();
    run(&mut server, "create role humble").await.unwrap();
    let mut database = async |name: &str| {
        run(&mut server, &format!("create database {name} owner humble"))
            .await
            .unwrap();
        let url = url.replace("/sluice?", &format!("/{name}?"));
        PgConnection::connect(&url).await.unwrap()
    };
    let mut humble = database("humble").await;
    let (mut first, mut second) = (database("first").await, database("second").await);

    run(&mut humble, &format!("set role humble; {migrate}; commit"))
        .await
        .unwrap();
    assert!(
        run(&mut humble, "select 'raced_for'::regrole")
            .await
            .is_err()
    );

    run(&mut first, &migrate).await.unwrap();
    let win = async {
        let waits =
            "select from pg_stat_activity where datname = 'second' and wait_event_type = 'Lock'";
        until("the second migration waits for the first", async || {
            sqlx::query(waits)
                .fetch_optional(&mut server)
                .await
                .unwrap()
        })
        .await;
        run(&mut first, "commit").await
    };
    tokio::try_join!(win, run(&mut second, &migrate)).unwrap();
    let read = "create view dashboard.later as select 1; set role raced_for;
                select * from dashboard.jobs, dashboard.later";
    for db in [&mut first, &mut second] {
        run(db, read).await.unwrap();
    }
}
