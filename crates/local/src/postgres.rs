//! A private, durable Postgres.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder},
    net::SocketAddr,
    os::unix::fs::{DirBuilderExt, chown},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid, User},
};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::{process::Command, time::timeout};

use crate::{
    directory::{Directory, replace, unless_missing},
    supervisor::{Process, Supervisor, Tier},
    tether::{output, tethered},
    tools::Programs,
    wait,
};

/// The dashboard's login.
const READER: &str = "sluice_reader";

/// The major version that wrote the directory's data, if it has any.
pub(crate) fn major_version(directory: &Directory) -> Option<u32> {
    let text = fs::read_to_string(directory.path("postgres/data/PG_VERSION")).ok()?;
    text.trim().parse().ok()
}

/// One database, as the queue and as the dashboard reach it.
pub(crate) struct Urls {
    pub(crate) owner: String,
    pub(crate) reader: String,
}

impl Urls {
    /// No login is added to somebody else's server. The dashboard's transactions are read-only, and
    /// take the role `sluice_dashboard` if they may.
    pub(crate) fn given(url: &str) -> Self {
        Self {
            owner: url.to_owned(),
            reader: url.to_owned(),
        }
    }
}

/// Starts the server, and returns the URLs of its `sluice` database.
pub(crate) async fn start(
    directory: &Directory,
    supervisor: &Supervisor,
    programs: &Programs,
    address: SocketAddr,
) -> Result<Urls> {
    let (home, server) = (directory.path("postgres"), programs.path("postgres")?);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&home)?;
    let account = Account::choose(&home, &server).await?;
    let password = directory.secret("postgres.password")?;
    let data = home.join("data");
    if !data.exists() {
        initialise(&account, &programs.path("initdb")?, &data, &password)
            .await
            .context("initdb failed")?;
    }

    let mut command = account.command(&server)?;
    command.arg("-D").arg(&data).args([
        format!("--listen_addresses={}", address.ip()),
        format!("--port={}", address.port()),
        "--unix_socket_directories=".into(),
        "--max_connections=200".into(),
    ]);
    // SIGTERM would wait for every client to leave.
    let process = Process::new("postgres", Tier::Store, command).stopped_by(Signal::SIGINT);
    supervisor.start(process.swept_by(move || sweep(&data)));

    let url = |user, password, database| {
        format!("postgres://{user}:{password}@{address}/{database}?sslmode=disable")
    };
    let reader_password = directory.secret("dashboard.password")?;
    let server = url("sluice", &password, "postgres");
    wait::until("postgres", async || {
        furnish(&server, &reader_password).await
    })
    .await?;
    Ok(Urls {
        owner: url("sluice", &password, "sluice"),
        reader: url(READER, &reader_password, "sluice"),
    })
}

/// Fails at once on a database that was given but cannot be used.
pub(crate) async fn check(url: &str) -> Result<()> {
    let connection = timeout(Duration::from_secs(15), PgConnection::connect(url)).await;
    let connection = connection.context("--database-url does not answer")?;
    let connection = connection.map_err(|error| {
        anyhow!("cannot connect to --database-url (postgres://USER:PASSWORD@HOST/NAME): {error}")
    })?;
    Ok(connection.close().await?)
}

async fn initialise(account: &Account, initdb: &Path, data: &Path, password: &str) -> Result<()> {
    // Built aside, so that an interruption leaves no half-made data to resume.
    let unfinished = data.with_file_name("unfinished");
    unless_missing(fs::remove_dir_all(&unfinished))?;
    let password_file = data.with_file_name("password");
    replace(&password_file, password)?;
    account.give(&password_file)?;
    let mut command = account.command(initdb)?;
    command
        .args(["--username=sluice", "--auth=scram-sha-256"])
        .args(["--encoding=UTF8", "--locale=C", "--pwfile"])
        .arg(&password_file)
        .arg(&unfinished);
    output(&mut command).await?;
    fs::remove_file(password_file)?;
    Ok(fs::rename(unfinished, data)?)
}

/// Makes the database and the dashboard's login, whose role gets its rights from the migrations.
async fn furnish(url: &str, reader_password: &str) -> Result<()> {
    let mut connection = PgConnection::connect(url).await?;
    let existing = sqlx::query("SELECT FROM pg_database WHERE datname = 'sluice'");
    if existing.fetch_optional(&mut connection).await?.is_none() {
        let create = sqlx::raw_sql("CREATE DATABASE sluice");
        create.execute(&mut connection).await?;
    }
    let missing = sqlx::query_scalar(
        "SELECT statement FROM (VALUES
             (1, 'sluice_dashboard', 'CREATE ROLE sluice_dashboard NOLOGIN'),
             (2, $1, format('CREATE ROLE %I LOGIN PASSWORD %L IN ROLE sluice_dashboard', $1, $2))
         ) AS roles (step, name, statement) WHERE to_regrole(name) IS NULL ORDER BY step",
    );
    let missing = missing.bind(READER).bind(reader_password);
    let missing: Vec<String> = missing.fetch_all(&mut connection).await?;
    for statement in missing {
        let create = sqlx::raw_sql(AssertSqlSafe(statement));
        create.execute(&mut connection).await?;
    }
    Ok(connection.close().await?)
}

/// Ends the backends of a dead server, whose shared memory would keep its successor from starting.
///
/// Each has a session of its own, so they are known by working in this stack's data directory.
fn sweep(data: &Path) {
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let path = process.path();
        if let Ok(pid) = process.file_name().to_string_lossy().parse()
            && fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd == data)
            && fs::read_to_string(path.join("comm")).is_ok_and(|name| name.trim() == "postgres")
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
    // Its process id may be somebody else's by now. The stack's own lock does this file's job.
    let _ = fs::remove_file(data.join("postmaster.pid"));
}

/// Who runs Postgres, which refuses to be root.
enum Account {
    Ours,
    Nobody {
        user: User,
        setpriv: PathBuf,
        capability: Option<&'static str>,
    },
}

impl Account {
    /// Takes the least privilege that reaches both the data and the programs. Either may lie under
    /// a directory that only root can enter, and that is not ours to open up.
    async fn choose(home: &Path, server: &Path) -> Result<Self> {
        if !Uid::effective().is_root() {
            return Ok(Self::Ours);
        }
        let user = User::from_name("nobody")?.context("Postgres needs the user `nobody`")?;
        let setpriv = which::which("setpriv").context(
            "Postgres refuses to run as root: install setpriv (util-linux), or be another user",
        )?;
        let mut refusal = anyhow!("not tried");
        // Containers commonly lack the first capability and have the second.
        for capability in [None, Some("dac_read_search"), Some("dac_override")] {
            let account = Self::Nobody {
                user: user.clone(),
                setpriv: setpriv.clone(),
                capability,
            };
            account.give(home)?;
            let mut probe = account.command(Path::new("/bin/sh"))?;
            probe.args(["-c", r#"cd "$0" && exec "$1" --version"#]);
            match output(probe.arg(home).arg(server)).await {
                Ok(_) => return Ok(account),
                Err(error) => refusal = error,
            }
        }
        Err(refusal.context(format!(
            "Postgres runs as `nobody`, who cannot reach {} or {}: put --dir and XDG_CACHE_HOME \
             where every user may enter",
            home.display(),
            server.display()
        )))
    }

    fn give(&self, path: &Path) -> Result<()> {
        if let Self::Nobody { user, .. } = self {
            chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
                .with_context(|| format!("cannot give {} to `nobody`", path.display()))?;
        }
        Ok(())
    }

    fn command(&self, program: &Path) -> Result<Command> {
        // On SIGQUIT the server ends its backends and frees its shared memory at once.
        let mut command = tethered(Signal::SIGQUIT)?;
        if let Self::Nobody {
            user,
            setpriv,
            capability,
        } = self
        {
            command.arg(setpriv).args([
                format!("--reuid={}", user.uid),
                format!("--regid={}", user.gid),
            ]);
            command.args(["--clear-groups", "--no-new-privs", "--pdeathsig=keep"]);
            if let Some(capability) = capability {
                command.arg(format!("--inh-caps=+{capability}"));
                command.arg(format!("--ambient-caps=+{capability}"));
                // Without this access(2), which Postgres uses, ignores the capability.
                command.arg("--securebits=+no_setuid_fixup");
            }
        }
        let path: OsString = std::env::var_os("PATH").unwrap_or_default();
        command.arg(program).current_dir("/");
        command.env_clear().env("PATH", path).env("LC_ALL", "C");
        Ok(command)
    }
}
