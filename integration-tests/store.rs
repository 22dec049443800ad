//! Postgres keeps the contract that the model store is tested against.

use std::time::Duration;

use prost::Message;
use sluice_model::{ClusterName, JobId, NodeReservation, Report, Time};
use sluice_model_store::contract::{CASES, Fixture};
use sluice_proto::{internal, v1};
use sluice_queue::{
    term::{Phase, Store, Verdict, Wakes},
    testing::{Control, Postgres, Submission},
};
use sqlx::{AssertSqlSafe, PgPool};
use tokio::sync::watch;

use crate::harness::{PATIENCE, Scope};

/// Empties every table but those that always have a row.
const EMPTY: &str = "do $$ begin execute (
    select 'truncate ' || string_agg(format('sluice.%I', tablename), ', ') from pg_tables
    where schemaname = 'sluice' and tablename not in ('migrations', 'tenancy', 'log_clock'));
    end $$";

/// The columns that leaders compare with the database's clock.
const TIMES: [(&str, &str); 6] = [
    ("clusters", "expires_at"),
    ("dependencies", "created_at"),
    ("history", "at"),
    ("holdings", "since"),
    ("matchers", "expires_at"),
    ("questions", "at"),
];

struct Real {
    postgres: Postgres,
    db: PgPool,
}

#[tokio::test]
async fn postgres_keeps_the_contract() {
    let t = Scope::shared().await;
    let create = sqlx::raw_sql("create database contract");
    create.execute(&t.database).await.unwrap();
    let url = t
        .stack
        .var("DATABASE_URL")
        .replace("/sluice?", "/contract?");
    let real = Real {
        postgres: Postgres::open(&url).await.unwrap(),
        db: PgPool::connect(&url).await.unwrap(),
    };
    t.eventually("notifications to be heard", async || {
        sqlx::raw_sql("notify sluice")
            .execute(&real.db)
            .await
            .unwrap();
        real.wakes().borrow().controls > 0
    })
    .await;
    for case in CASES {
        println!("{}", case.name);
        sqlx::raw_sql(EMPTY).execute(&real.db).await.unwrap();
        tokio::time::timeout(PATIENCE, (case.run)(&real))
            .await
            .unwrap();
    }
}

#[tonic::async_trait]
impl Fixture for Real {
    fn store(&self) -> &dyn Store {
        self.postgres.store()
    }

    fn now(&self) -> Time {
        sluice_runtime::now()
    }

    async fn age(&self, by: Duration) {
        for (table, column) in TIMES {
            let sql = format!(
                "update sluice.{table} set {column} = {column} - make_interval(secs => $1)"
            );
            let update = sqlx::query(AssertSqlSafe(sql)).bind(by.as_secs_f64());
            update.execute(&self.db).await.unwrap();
        }
    }

    fn wakes(&self) -> watch::Receiver<Wakes> {
        self.postgres.wakes()
    }

    async fn submit(&self, submission: Submission) -> JobId {
        self.postgres.submit(submission).await.unwrap()
    }

    async fn control(&self, job: JobId, control: Control) {
        self.postgres.control(job, control).await.unwrap();
    }

    async fn pause_queue(&self, queue: &str) {
        self.postgres.pause_queue(queue).await.unwrap();
    }

    async fn reserve_nodes(&self, cluster: ClusterName, reservation: NodeReservation) {
        self.postgres
            .reserve_nodes(&cluster, &reservation)
            .await
            .unwrap();
    }

    async fn set_verdict(&self, parties: &[JobId], verdict: &Verdict) {
        let join = sqlx::query(
            "with joint as (
                 insert into sluice.joints (id, quorum, hold_timeout, retry_interval, ends_at, phase, round, message)
                 values ($1[1], 1, '1 min', '1 min', now() + '1 hour', $2, $3, $4)
             )
             update sluice.jobs set joint = $1[1] where id = any($1)",
        );
        let phase = match verdict.phase {
            Phase::Gathering => "gathering",
            Phase::Resting => "resting",
            Phase::Agreed => "agreed",
            Phase::Failed => "failed",
        };
        let join = join
            .bind(Vec::from_iter(parties.iter().map(|id| id.0)))
            .bind(phase);
        join.bind(verdict.round)
            .bind(&verdict.message)
            .execute(&self.db)
            .await
            .unwrap();
    }

    async fn enlist(&self, address: &str, is_leaving: bool) {
        self.postgres.enlist(address, is_leaving).await.unwrap();
    }

    async fn ask_dry_run(&self, cluster: ClusterName, reports: Vec<Report>) -> i64 {
        let reports = reports
            .iter()
            .map(|it| internal::Report::from(it).encode_to_vec());
        let ask = sqlx::query_scalar(
            "insert into sluice.questions (cluster, reports) values ($1, $2) returning id",
        );
        let ask = ask.bind(cluster.as_str()).bind(Vec::from_iter(reports));
        ask.fetch_one(&self.db).await.unwrap()
    }

    async fn dry_run_answer(&self, id: i64) -> Option<Vec<v1::Forecast>> {
        let read = sqlx::query_scalar("select answers from sluice.questions where id = $1");
        let answers: Option<Vec<Vec<u8>>> = read.bind(id).fetch_one(&self.db).await.unwrap();
        Some(
            answers?
                .iter()
                .map(|it| v1::Forecast::decode(&**it).unwrap())
                .collect(),
        )
    }
}
