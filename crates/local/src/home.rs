//! The running stack that `--join` names.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use sqlx::{Connection, PgConnection};

use crate::{
    directory::Directory,
    tether::{output, tethered},
};

const AUTHORITY_KEY: &str = "sluice-ca.key";

pub(crate) struct Home {
    pub(crate) database_url: String,
    pub(crate) token: String,
    pub(crate) controller: SocketAddr,
}

impl Home {
    /// Also gives `ours` the same authority, so that the services of the two trust one another,
    /// and has it join again whenever it resumes.
    pub(crate) async fn join(root: &Path, cluster: &str, ours: &Directory) -> Result<Self> {
        let private = |name| fs::read_to_string(root.join("private").join(name));
        let env = fs::canonicalize(root.join("env"))
            .context("it has no env file, so it is not running")?;
        let mut shell = tethered(Signal::SIGKILL)?;
        shell
            .args([
                "sh",
                "-c",
                r#". "$0" && printf '%s\n%s' "$DATABASE_URL" "$SLUICE_TOKEN""#,
            ])
            .arg(env);
        let printed = output(&mut shell).await?;
        let (database_url, token) = printed
            .split_once('\n')
            .context("its env file is incomplete")?;
        let mut db = PgConnection::connect(database_url).await?;
        let clash =
            sqlx::query("select from sluice.pools where name = $1 and cluster <> $1").bind(cluster);
        let clash = clash.fetch_optional(&mut db).await?;
        db.close().await?;
        ensure!(
            clash.is_none(),
            "it has a pool named {cluster} already; give --cluster another name"
        );
        ours.write("cluster", cluster)?;
        ours.write("join", fs::canonicalize(root)?.to_string_lossy())?;
        ours.write(AUTHORITY_KEY, private(AUTHORITY_KEY)?)?;
        Ok(Self {
            database_url: database_url.into(),
            token: token.trim().into(),
            controller: (Ipv4Addr::LOCALHOST, private("controller.port")?.parse()?).into(),
        })
    }
}
