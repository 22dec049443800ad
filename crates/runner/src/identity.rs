//! Who a container runs as.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use sluice_proto::internal::PodContainer;

use crate::{
    confine::{Missing, in_image},
    images::Image,
    names::split,
};

const MAX_TABLE_BYTES: u64 = 4 << 20;

/// Ids inside the container. On the node, every one of them is the bridge's user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) name: String,
    pub(crate) home: String,
}

impl Identity {
    pub(crate) fn of(container: &PodContainer, image: &Image) -> anyhow::Result<Self> {
        let table = |path| {
            let file = in_image(&image.root, Path::new(path), Missing::Fail)?;
            file.metadata()
                .ok()
                .filter(|about| about.is_file() && about.len() <= MAX_TABLE_BYTES)?;
            fs::read_to_string(file).ok()
        };
        let [passwd, groups] =
            ["/etc/passwd", "/etc/group"].map(|path| table(path).unwrap_or_default());
        Self::choose(container, &image.config.user, &passwd, &groups)
    }

    fn choose(
        container: &PodContainer,
        image_user: &str,
        passwd: &str,
        groups: &str,
    ) -> anyhow::Result<Self> {
        let (user, group) = split(image_user, ':');
        let (uid, group) = match container.run_as_user {
            Some(uid) => (uid, None),
            None if user.is_empty() => (0, group),
            None => (id(passwd, user)?, group),
        };
        ensure!(
            uid != 0 || !container.run_as_non_root,
            "runAsNonRoot is set, but the image runs as root: set runAsUser"
        );
        let account = row(passwd, 2, &uid.to_string()).unwrap_or_default();
        let gid = match (container.run_as_group, group) {
            (Some(gid), _) => gid,
            (None, Some(group)) => id(groups, group)?,
            (None, None) => account.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0),
        };
        let name = account
            .first()
            .copied()
            .unwrap_or(if uid == 0 { "root" } else { "user" });
        let home = account.get(5).copied().filter(|home| home.starts_with('/'));
        Ok(Self {
            uid,
            gid,
            name: name.into(),
            home: home.unwrap_or("/").into(),
        })
    }
}

fn row<'a>(table: &'a str, column: usize, value: &str) -> Option<Vec<&'a str>> {
    let mut rows = table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>());
    rows.find(|row| row.get(column) == Some(&value))
}

fn id(table: &str, name: &str) -> anyhow::Result<u32> {
    let listed = || row(table, 0, name)?.get(2)?.parse().ok();
    name.parse()
        .ok()
        .or_else(listed)
        .with_context(|| format!("the image runs as {name:?}, whom it does not list"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(image_user: &str, user: Option<u32>, group: Option<u32>) -> anyhow::Result<(u32, u32)> {
        let container = PodContainer {
            run_as_user: user,
            run_as_group: group,
            run_as_non_root: true,
            ..Default::default()
        };
        let who = Identity::choose(
            &container,
            image_user,
            "app:x:7:8::/app:/bin/sh",
            "staff:x:9:",
        )?;
        Ok((who.uid, who.gid))
    }

    #[test]
    fn the_pod_overrides_the_image_field_by_field() {
        assert_eq!(ids("app", None, None).unwrap(), (7, 8));
        assert_eq!(ids("app:staff", None, None).unwrap(), (7, 9));
        assert_eq!(ids("app:staff", None, Some(3)).unwrap(), (7, 3));
        assert_eq!(ids("app:staff", Some(1000), None).unwrap(), (1000, 0));
    }

    #[test]
    fn root_and_unknown_users_are_refused() {
        assert!(
            ids("", None, None)
                .unwrap_err()
                .to_string()
                .contains("runAsNonRoot")
        );
        assert!(
            ids("nobody", None, None)
                .unwrap_err()
                .to_string()
                .contains("\"nobody\"")
        );
    }

    #[test]
    fn fuzz_users_and_their_tables() {
        sluice_fuzz::text(
            &["app:staff\napp:x:7:8::/app:/bin/sh\nstaff:x:9:"],
            |text| {
                let (user, table) = text.split_once('\n').unwrap_or((text, ""));
                let who = Identity::choose(&PodContainer::default(), user, table, table);
                who.inspect(|who| assert!(who.home.starts_with('/')))
                    .is_ok()
            },
        );
    }
}
