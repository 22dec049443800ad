//! Works out, once, what every run of a container is given.

use std::{
    collections::HashMap,
    env,
    ffi::OsStr,
    net::IpAddr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::unistd::getegid;
use sluice_proto::internal::{PodContainer, PodMount, ResolvedPod};

use crate::{
    enter::{Bind, Plan},
    expand::{Variables, command_line, environment, expand},
    identity::Identity,
    images::Image,
    local::Local,
    names::{is_variable, stays_inside},
    node::Tools,
    privileges::Privileges,
    root::Root,
    script::script,
    store::Member,
    volumes::Volume,
};

/// Linux allows no longer host name, and Kubernetes cuts a pod's name to this.
const MAX_HOSTNAME: usize = 63;
/// A longer list of members would not fit in a variable; `/etc/hosts` still has them all.
const MAX_MEMBERS_BYTES: usize = 100_000;

pub(crate) struct Blueprint {
    pub(crate) spec: PodContainer,
    pub(crate) plan: Plan,
    pub(crate) script: String,
    pub(crate) variables: Variables,
    pub(crate) address: IpAddr,
}

/// What a pod's containers have in common.
pub(crate) struct Surroundings<'a> {
    pub(crate) pod: &'a ResolvedPod,
    pub(crate) members: &'a [Member],
    pub(crate) rank: usize,
    pub(crate) address: IpAddr,
    pub(crate) tools: &'a Tools,
    pub(crate) volumes: HashMap<&'a str, Volume>,
    pub(crate) scratch: PathBuf,
    pub(crate) hosts: PathBuf,
}

pub(crate) fn hostname(pod: &ResolvedPod) -> String {
    let name = if pod.hostname.is_empty() {
        &pod.name
    } else {
        &pod.hostname
    };
    name.get(..MAX_HOSTNAME)
        .unwrap_or(name)
        .trim_end_matches(['-', '.'])
        .to_owned()
}

impl Surroundings<'_> {
    pub(crate) fn blueprint(
        &self,
        spec: &PodContainer,
        image: &Image,
        local: &mut Local,
    ) -> anyhow::Result<Blueprint> {
        let identity = Identity::of(spec, image)?;
        let own = environment(self.provided(spec), &spec.env, self.address)?;
        let words = command_line(spec, &image.config, &own)?;
        let binds = spec.mounts.iter().map(|mount| self.bind(mount, &own));
        let directory = if spec.working_dir.is_empty() {
            &image.config.working_dir
        } else {
            &spec.working_dir
        };
        let mut plan = Plan {
            tools: self.tools.clone(),
            root: Root {
                image: image.root.clone(),
                has_other_group: image.root.metadata()?.gid() != getegid().as_raw(),
                copy: local.image(&image.name)?,
                own: local.container(&spec.name),
            },
            read_only: spec.read_only_root,
            privileges: Privileges::of(spec, identity.uid),
            hostname: hostname(self.pod),
            working_dir: absolute(directory),
            binds: binds.collect::<anyhow::Result<_>>()?,
            cgroups: Vec::new(),
            gpus: spec.gpus > 0,
            identity,
        };
        plan.bind_unless_taken(self.scratch.clone(), "/scratch");
        plan.bind_unless_taken(self.hosts.clone(), "/etc/hosts");

        let defaults = [
            ("HOME", plan.identity.home.as_str()),
            ("HOSTNAME", &plan.hostname),
        ];
        let inherited = image
            .config
            .env
            .iter()
            .flatten()
            .filter(|entry| !entry.contains('\0'));
        let inherited = defaults
            .into_iter()
            .chain(inherited.filter_map(|entry| entry.split_once('=')));
        let inherited = inherited
            .filter(|(name, _)| is_variable(name))
            .map(|(name, value)| (name.into(), value.into()));
        let variables = inherited.chain(own).collect();
        let script = script(
            &variables,
            &words,
            &plan.working_dir.to_string_lossy(),
            plan.gpus,
        );
        Ok(Blueprint {
            spec: spec.clone(),
            plan,
            script,
            variables,
            address: self.address,
        })
    }

    /// Variables that the pod's own may refer to, or replace.
    fn provided(&self, spec: &PodContainer) -> Variables {
        let names: Vec<_> = self
            .members
            .iter()
            .map(|member| member.name.as_str())
            .collect();
        let names = Some(names.join(",")).filter(|names| names.len() <= MAX_MEMBERS_BYTES);
        let variables = [
            ("SLUICE_INDEX", Some(self.pod.index.to_string())),
            ("SLUICE_GANG_RANK", Some(self.rank.to_string())),
            ("SLUICE_GANG_SIZE", Some(self.members.len().to_string())),
            ("SLUICE_GANG_MEMBERS", names),
            ("CUDA_VISIBLE_DEVICES", self.devices(spec)),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into_bytes())))
            .collect()
    }

    /// The container's share of the GPUs that Slurm gave the task. Containers that run together
    /// get different ones.
    fn devices(&self, spec: &PodContainer) -> Option<String> {
        let given = env::var("CUDA_VISIBLE_DEVICES")
            .ok()
            .filter(|_| spec.gpus > 0)?;
        let inits = self
            .pod
            .init_containers
            .iter()
            .filter(|other| other.sidecar || other.name == spec.name);
        let earlier = inits
            .chain(&self.pod.containers)
            .take_while(|other| other.name != spec.name);
        let taken = earlier.map(|other| other.gpus as usize).sum();
        Some(
            given
                .split(',')
                .skip(taken)
                .take(spec.gpus as usize)
                .collect::<Vec<_>>()
                .join(","),
        )
    }

    fn bind(&self, mount: &PodMount, variables: &Variables) -> anyhow::Result<Bind> {
        let volume = self
            .volumes
            .get(mount.volume.as_str())
            .context("unknown volume")?;
        let field = format!("the subPathExpr at {:?}", mount.mount_path);
        let sub_path = match mount.sub_path_expr.as_str() {
            "" => mount.sub_path.clone().into_bytes(),
            expression => {
                let references = expression
                    .split("$(")
                    .skip(1)
                    .filter_map(|rest| rest.split_once(')'));
                for (name, _) in references {
                    let escaped = expression.contains(&format!("$$({name})"));
                    let set = variables.get(name).is_some_and(|value| !value.is_empty());
                    ensure!(set || escaped, "{field} needs a value for {name:?}");
                }
                expand(expression, variables).context(field.clone())?
            }
        };
        let inside = stays_inside(Path::new(OsStr::from_bytes(&sub_path)));
        ensure!(
            inside,
            "{field} must come to a relative path without \"..\""
        );
        Ok(Bind {
            root: volume.root.clone(),
            path: volume.path.clone(),
            sub_path,
            target: absolute(&mount.mount_path),
            read_only: mount.read_only || volume.read_only,
        })
    }
}

fn absolute(path: &str) -> PathBuf {
    Path::new("/").join(path).components().collect()
}
