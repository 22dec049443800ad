//! The shared directory.
//!
//! ```text
//! launches/NAME/launch.json    settings and members
//! pods/UID/                    state, stop, claimed, workload, logs/CONTAINER.log
//! pods/UID/private/            the pod itself, its volumes, scratch and claims on images
//! addresses/WORKLOAD/UID       a line for the other members' hosts files
//! images/                      the cache
//! ```

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use prost::Message;
use serde::{Deserialize, Serialize};
use sluice_proto::internal::{PodState, ResolvedPod};

use crate::{
    Settings,
    files::{if_present, list, make_private, read_listed, remove_tree, replace},
    images,
    names::is_word,
};

pub(crate) const LAUNCH_FILE: &str = "launch.json";

/// A directory that the login node and every compute node see at the same path. Every method
/// blocks, is safe to repeat, and fails with `InvalidInput` on a name that is not a plain word.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) store: Store,
    pub(crate) settings: Settings,
    pub(crate) members: Vec<Member>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) uid: String,
    pub(crate) name: String,
}

impl Store {
    /// Opens the store at `root`, making it if need be.
    pub fn open(root: &Path) -> io::Result<Self> {
        make_private(root)?;
        Ok(Self {
            root: root.canonicalize()?,
        })
    }

    /// Writes pods that passed [`check`](crate::check), in the order of their tasks. Returns the
    /// argument for `sluice run-pod`: a private directory in which the caller may keep files too.
    pub fn write_launch(
        &self,
        name: &str,
        pods: &[ResolvedPod],
        settings: &Settings,
    ) -> io::Result<PathBuf> {
        let directory = self.launch_dir(name)?;
        // Pods without a workload still find the others of their launch.
        let workload = pods.first().map(|pod| pod.workload_uid.as_str());
        let workload = workload.filter(|uid| !uid.is_empty()).unwrap_or(name);
        for pod in pods {
            let home = self.pod(&pod.uid)?;
            if !home.claimed().try_exists()? {
                make_private(&home.private())?;
                make_private(&home.logs())?;
                replace(&home.workload(), word(workload)?.as_bytes())?;
                replace(&home.spec(), &pod.encode_to_vec())?;
            }
        }
        let member = |pod: &ResolvedPod| Member {
            uid: pod.uid.clone(),
            name: pod.name.clone(),
        };
        let launch = Launch {
            store: self.clone(),
            settings: settings.clone(),
            members: pods.iter().map(member).collect(),
        };
        make_private(&directory)?;
        replace(&directory.join(LAUNCH_FILE), &serde_json::to_vec(&launch)?)?;
        Ok(directory)
    }

    /// Where [`Self::write_launch`] puts that launch.
    pub fn launch_dir(&self, name: &str) -> io::Result<PathBuf> {
        Ok(self.root.join("launches").join(word(name)?))
    }

    /// What the pod's supervisor last wrote; `None` before it starts. A supervisor that is killed
    /// leaves a state that is not final.
    pub fn state(&self, uid: &str) -> io::Result<Option<PodState>> {
        let bytes = read_listed(&self.pod(uid)?.state())?;
        Ok(bytes
            .map(|bytes| PodState::decode(bytes.as_slice()))
            .transpose()?)
    }

    /// Asks one pod to stop: TERM, then KILL after `grace`. A pod that has not started never will.
    /// Asking again can only bring the KILL forward. An unknown pod is no error.
    pub fn request_stop(&self, uid: &str, grace: Duration) -> io::Result<()> {
        // Of one length, so that a node that remembers an earlier request's size reads all of it.
        let millis = format!("{:020}", grace.as_millis());
        if_present(replace(&self.pod(uid)?.stop(), millis.as_bytes())).map(drop)
    }

    /// The file to which all runs of a container append both streams. Absent until it starts.
    pub fn log_path(&self, uid: &str, container: &str) -> io::Result<PathBuf> {
        let home = self.pod(uid)?;
        // Makes NFS forget that the file did not exist.
        let _ = fs::File::open(home.logs());
        Ok(home.log(word(container)?))
    }

    /// Drops an ended pod's secrets, volumes and scratch, and keeps its logs and state.
    pub fn scrub(&self, uid: &str) -> io::Result<()> {
        remove_tree(&self.pod(uid)?.private())
    }

    /// Removes all trace of an ended pod.
    pub fn remove_pod(&self, uid: &str) -> io::Result<()> {
        let home = self.pod(uid)?;
        if let Some(addresses) = if_present(self.addresses(&home))? {
            if_present(fs::remove_file(addresses.join(uid)))?;
            // Fails, rightly, while other members remain.
            let _ = fs::remove_dir(addresses);
        }
        remove_tree(&home.0)
    }

    /// Removes a launch's directory, but not its pods.
    pub fn remove_launch(&self, name: &str) -> io::Result<()> {
        remove_tree(&self.launch_dir(name)?)
    }

    /// Takes one step towards an image cache of at most `limit_bytes`: deletes the images that the
    /// last call chose, and chooses the next. A pod's images stay until it has ended, or has been
    /// [scrubbed](Self::scrub).
    ///
    /// Only one process may call this. Between calls it must leave twice the time that a write
    /// takes to be seen on every node.
    pub fn prune_images(&self, limit_bytes: u64) -> io::Result<()> {
        images::prune(&self.images(), limit_bytes, || {
            let mut claims = images::ImageClaims::default();
            let pods = self.root.join("pods");
            for uid in list(&pods)? {
                let home = PodDir(pods.join(uid));
                let private = list(&home.private())?;
                if !private.is_empty() {
                    claims.add(&private, read_listed(&home.claimed())?.is_some());
                }
            }
            Ok(claims)
        })
    }

    pub(crate) fn pod(&self, uid: &str) -> io::Result<PodDir> {
        Ok(PodDir(self.root.join("pods").join(word(uid)?)))
    }

    pub(crate) fn images(&self) -> PathBuf {
        self.root.join("images")
    }

    pub(crate) fn addresses(&self, pod: &PodDir) -> io::Result<PathBuf> {
        let workload = fs::read_to_string(pod.workload())?;
        Ok(self.root.join("addresses").join(word(&workload)?))
    }
}

pub(crate) struct PodDir(PathBuf);

impl PodDir {
    pub(crate) fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    pub(crate) fn stop(&self) -> PathBuf {
        self.0.join("stop")
    }

    pub(crate) fn claimed(&self) -> PathBuf {
        self.0.join("claimed")
    }

    pub(crate) fn private(&self) -> PathBuf {
        self.0.join("private")
    }

    pub(crate) fn spec(&self) -> PathBuf {
        self.private().join("pod")
    }

    pub(crate) fn hosts(&self) -> PathBuf {
        self.private().join("hosts")
    }

    pub(crate) fn log(&self, container: &str) -> PathBuf {
        self.logs().join(format!("{container}.log"))
    }

    fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    fn workload(&self) -> PathBuf {
        self.0.join("workload")
    }
}

fn word(name: &str) -> io::Result<&str> {
    let invalid = || {
        io::Error::new(
            ErrorKind::InvalidInput,
            format!("{name:?} is not a valid name"),
        )
    };
    is_word(name).then_some(name).ok_or_else(invalid)
}
