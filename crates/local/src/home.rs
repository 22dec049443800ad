//! The running stack that `--join` names.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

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
    /// Also gives `ours` the same authority, so that the services of the two trust one another.
    pub(crate) async fn join(root: &Path, ours: &Directory) -> Result<Self> {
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
        ours.write(AUTHORITY_KEY, private(AUTHORITY_KEY)?)?;
        Ok(Self {
            database_url: database_url.into(),
            token: token.trim().into(),
            controller: (Ipv4Addr::LOCALHOST, private("controller.port")?.parse()?).into(),
        })
    }
}
