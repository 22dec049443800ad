//! Backing up and restoring with Postgres's own programs.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::harness::{Output, Scope, descendants, is_alive, signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// `pg_restore` as docs/operations.md has it, after which the services start afresh.
    Stopped,
    /// `pg_restore --clean` under services that keep their memory and their connections.
    Running,
    /// The files of `pg_basebackup`, which take transactions' ids back too. The services run on.
    Physical,
}

pub(super) struct Backup<'a> {
    t: &'a Scope,
    method: Method,
    home: TempDir,
}

impl<'a> Backup<'a> {
    pub(super) fn take(t: &'a Scope, method: Method) -> Self {
        let home = TempDir::new().unwrap();
        let backup = Self { t, method, home };
        let (program, flags) = match method {
            Method::Physical => ("pg_basebackup", ["--checkpoint=fast", "--pgdata"]),
            _ => ("pg_dump", ["--format=custom", "--file"]),
        };
        backup.run(program, &flags).ok();
        backup
    }

    /// The backup's path follows the flags.
    fn run(&self, program: &str, flags: &[&str]) -> Output {
        let stack = &self.t.stack;
        let psql = fs::canonicalize(stack.dir().join("bin/psql")).unwrap();
        let mut command = Command::new(psql.with_file_name(program));
        command.args(["--dbname", &stack.var("DATABASE_URL")]);
        Output::of(command.args(flags).arg(self.home.path().join("backup")))
    }

    pub(super) async fn restore(self) {
        let stack = &self.t.stack;
        match self.method {
            Method::Running => self.replace_schemas().await,
            Method::Physical => self.replace_files().await,
            Method::Stopped => {
                let services = ["controller", "queue"];
                services.iter().for_each(|name| stack.freeze(name));
                let empty = sqlx::raw_sql("drop schema sluice, dashboard cascade");
                empty.execute(&self.t.database).await.unwrap();
                self.run("pg_restore", &["--single-transaction"]).ok();
                for name in services {
                    stack.kill(name).await;
                }
            }
        }
    }

    async fn replace_schemas(&self) {
        let flags = ["--clean", "--if-exists", "--single-transaction"];
        let restored = async || {
            let output = self.run("pg_restore", &flags);
            assert!(
                output.success || output.stderr.contains("deadlock"),
                "{output:?}"
            );
            output.success
        };
        self.t
            .eventually("the restore to win its locks", restored)
            .await;
    }

    async fn replace_files(&self) {
        let (stack, backup) = (&self.t.stack, self.home.path().join("backup"));
        let data = stack.dir().join("postgres/data");
        // Frozen, the server is not restarted before its files are whole.
        stack.freeze("postgres");
        for backend in descendants(stack.pid("postgres")).into_iter().skip(1) {
            signal(backend, Signal::SIGKILL);
            stack
                .eventually("a backend to end", async || !is_alive(backend))
                .await;
        }
        let mut chown = Command::new("chown");
        Output::of(chown.args(["-R", "--reference"]).args([&data, &backup])).ok();
        fs::remove_dir_all(&data).unwrap();
        fs::rename(backup, data).unwrap();
        stack.kill("postgres").await;
    }
}
