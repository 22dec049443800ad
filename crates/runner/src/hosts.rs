//! How the members of a job find each other: each publishes a line, and gathers the others'.

use std::{
    collections::{HashMap, HashSet},
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    net::IpAddr,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use sluice_proto::internal::ResolvedPod;

use crate::files::{if_present, make_private, replace};

pub(crate) struct Hosts {
    addresses: PathBuf,
    /// Mounted in containers, so it is rewritten in place.
    file: File,
    written: usize,
    lines: HashMap<OsString, (SystemTime, String)>,
}

impl Hosts {
    pub(crate) fn publish(
        pod: &ResolvedPod,
        address: IpAddr,
        addresses: PathBuf,
        file: &Path,
    ) -> io::Result<Self> {
        let line = format!(
            "{address} {} {} {}",
            pod.name,
            pod.hostname,
            pod.aliases.join(" ")
        );
        let write = || {
            make_private(&addresses)?;
            replace(&addresses.join(&pod.uid), line.as_bytes())
        };
        // The directory goes when its last pod is removed, which may be just now.
        write().or_else(|_| write())?;
        Ok(Self {
            addresses,
            file: File::create(file)?,
            written: 0,
            lines: HashMap::new(),
        })
    }

    pub(crate) fn knows(&self, uid: &str) -> bool {
        self.lines.contains_key(OsStr::new(uid))
    }

    pub(crate) fn refresh(&mut self) -> io::Result<()> {
        let known = self.lines.len();
        for entry in fs::read_dir(&self.addresses)? {
            let entry = entry?;
            let uid = entry.file_name();
            if !uid.as_encoded_bytes().starts_with(b".") && !self.lines.contains_key(&uid) {
                let read = || {
                    Ok((
                        entry.metadata()?.modified()?,
                        fs::read_to_string(entry.path())?,
                    ))
                };
                self.lines
                    .extend(if_present(read())?.map(|line| (uid, line)));
            }
        }
        if self.lines.len() > known {
            // Padded rather than truncated, so that a reader never finds it empty.
            let mut text = render(self.lines.values().collect()).into_bytes();
            self.written = self.written.max(text.len());
            text.resize(self.written, b'\n');
            self.file.write_all_at(&text, 0)?;
        }
        Ok(())
    }
}

/// A name belongs to the newest pod that has it, so that a replacement takes over.
fn render(mut lines: Vec<&(SystemTime, String)>) -> String {
    lines.sort();
    let mut taken = HashSet::from(["localhost"]);
    let mut rows = Vec::new();
    for (_, line) in lines.into_iter().rev() {
        let mut words = line.split_whitespace();
        let address = words.next().unwrap_or_default();
        let names: Vec<_> = words.filter(|name| taken.insert(name)).collect();
        if !names.is_empty() {
            rows.push(format!("{address} {}\n", names.join(" ")));
        }
    }
    rows.push("127.0.0.1 localhost\n::1 localhost ip6-localhost\n".into());
    rows.into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_replacement_takes_over_the_host_name() {
        let old = (SystemTime::UNIX_EPOCH, "10.0.0.1 pod-a job-0".to_owned());
        let new = (
            old.0 + Duration::from_secs(1),
            "10.0.0.2 pod-b job-0".to_owned(),
        );
        assert!(render(vec![&new, &old]).ends_with("10.0.0.1 pod-a\n10.0.0.2 pod-b job-0\n"));
    }
}
