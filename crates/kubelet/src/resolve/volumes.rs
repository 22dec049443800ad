//! Volumes, as files or as paths on the compute nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, ServiceAccountTokenProjection, Volume, VolumeProjection,
};
use sluice_proto::internal::{
    EmptyVolume, FilesVolume, HostPathType, HostVolume, PodVolume, VolumeFile, pod_volume::Source,
};
use sluice_workloads::{text, thousandths};

use super::{Halt, Kind, Resolver, Want, env::missing_key, missing, unsupported};

const DEFAULT_MODE: i32 = 0o644;

/// By path, each with its own mode if it has one.
type Files = BTreeMap<String, (Option<i32>, Vec<u8>)>;

fn files(files: Files, default_mode: Option<i32>) -> Source {
    let file = |(path, (mode, content)): (String, (Option<i32>, _))| VolumeFile {
        path,
        mode: mode.or(default_mode).unwrap_or(DEFAULT_MODE).unsigned_abs(),
        content,
    };
    let files = files.into_iter().map(file).collect();
    Source::Files(FilesVolume { files })
}

fn host(path: &str, kind: Option<&str>) -> Source {
    let kind = match kind.unwrap_or_default() {
        "DirectoryOrCreate" => HostPathType::DirectoryOrCreate,
        "Directory" => HostPathType::Directory,
        "FileOrCreate" => HostPathType::FileOrCreate,
        "File" => HostPathType::File,
        "Socket" => HostPathType::Socket,
        "CharDevice" => HostPathType::CharDevice,
        "BlockDevice" => HostPathType::BlockDevice,
        _ => HostPathType::Unspecified,
    };
    Source::Host(HostVolume {
        path: path.into(),
        r#type: kind.into(),
    })
}

/// Resolves the volumes of one pod.
pub(super) struct Volumes<'a>(pub(super) &'a Resolver<'a>);

impl Volumes<'_> {
    pub(super) fn resolve(&self, volume: &Volume) -> Result<PodVolume, Halt> {
        let source = if let Some(map) = &volume.config_map {
            let found = self.keys(Kind::ConfigMap, &map.name, &map.items, map.optional)?;
            files(found, map.default_mode)
        } else if let Some(secret) = &volume.secret {
            let name = text(&secret.secret_name);
            let found = self.keys(Kind::Secret, name, &secret.items, secret.optional)?;
            files(found, secret.default_mode)
        } else if let Some(downward) = &volume.downward_api {
            files(self.downward(&downward.items)?, downward.default_mode)
        } else if let Some(projected) = &volume.projected {
            let mut found = Files::new();
            for source in projected.sources.iter().flatten() {
                found.extend(self.projection(source)?);
            }
            files(found, projected.default_mode)
        } else if let Some(path) = &volume.host_path {
            host(&path.path, path.type_.as_deref())
        } else if let Some(claim) = &volume.persistent_volume_claim {
            self.claim(&claim.claim_name)?
        } else if let Some(empty) = &volume.empty_dir {
            let limit = empty.size_limit.as_ref().and_then(thousandths).unwrap_or(0);
            Source::Empty(EmptyVolume {
                in_memory: empty.medium.as_deref() == Some("Memory"),
                size_limit_bytes: limit.div_ceil(1000).try_into().unwrap_or(u64::MAX),
            })
        } else {
            return Err(unsupported(format_args!(
                "the kind of volume {}",
                volume.name
            )));
        };
        Ok(PodVolume {
            name: volume.name.clone(),
            source: Some(source),
        })
    }

    /// Whether the volume itself forbids writing, whatever its mounts say.
    pub(super) fn is_read_only(&self, name: &str) -> bool {
        let volumes = self
            .0
            .spec
            .volumes
            .iter()
            .flatten()
            .filter(|v| v.name == name);
        let mut claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
        claims.any(|claim| claim.read_only == Some(true))
    }

    fn keys(
        &self,
        kind: Kind,
        name: &str,
        items: &Option<Vec<KeyToPath>>,
        optional: Option<bool>,
    ) -> Result<Files, Halt> {
        let optional = optional == Some(true);
        let data = self.0.objects.data(kind, name, optional)?;
        let Some(items) = items.as_ref().filter(|items| !items.is_empty()) else {
            return Ok(data
                .into_iter()
                .map(|(key, bytes)| (key.into(), (None, bytes)))
                .collect());
        };
        let file = |item: &KeyToPath| match data.get(item.key.as_str()) {
            Some(bytes) => Some(Ok((item.path.clone(), (item.mode, bytes.clone())))),
            None => (!optional).then(|| Err(missing_key(kind, name, &item.key))),
        };
        items.iter().filter_map(file).collect()
    }

    fn downward(&self, items: &Option<Vec<DownwardAPIVolumeFile>>) -> Result<Files, Halt> {
        let file = |item: &DownwardAPIVolumeFile| {
            let content = match (&item.field_ref, &item.resource_field_ref) {
                (Some(at), _) => self.0.field(&at.field_path)?,
                (None, Some(at)) => self.0.resource_field(at, None)?,
                (None, None) => String::new(),
            };
            Ok((item.path.clone(), (item.mode, content.into())))
        };
        items.iter().flatten().map(file).collect()
    }

    fn projection(&self, source: &VolumeProjection) -> Result<Files, Halt> {
        if let Some(map) = &source.config_map {
            self.keys(Kind::ConfigMap, &map.name, &map.items, map.optional)
        } else if let Some(secret) = &source.secret {
            self.keys(Kind::Secret, &secret.name, &secret.items, secret.optional)
        } else if let Some(downward) = &source.downward_api {
            self.downward(&downward.items)
        } else if let Some(token) = &source.service_account_token {
            self.token(token)
        } else {
            Err(unsupported(
                "a projected clusterTrustBundle or podCertificate",
            ))
        }
    }

    fn token(&self, wanted: &ServiceAccountTokenProjection) -> Result<Files, Halt> {
        let account = self.0.account();
        let answer = self.0.objects.wanted(Want::Token {
            pod: text(&self.0.pod.metadata.uid),
            account: account.into(),
            audience: wanted.audience.clone().filter(|name| !name.is_empty()),
        })?;
        let token = answer["status"]["token"].as_str();
        let token =
            token.ok_or_else(|| missing(format!("ServiceAccount {account} does not exist")))?;
        Ok([(wanted.path.clone(), (None, token.into()))].into())
    }

    fn claim(&self, name: &str) -> Result<Source, Halt> {
        let claim = self.0.objects.require(Kind::Claim, name)?;
        let volume = claim["spec"]["volumeName"].as_str();
        let volume = volume
            .filter(|_| claim["status"]["phase"] == "Bound")
            .ok_or_else(|| {
                missing(format!(
                    "PersistentVolumeClaim {name} is not bound, and Slurm binds none"
                ))
            })?;
        let spec = &self.0.objects.require(Kind::Volume, volume)?["spec"];
        match (
            spec["local"]["path"].as_str(),
            spec["hostPath"]["path"].as_str(),
        ) {
            (Some(path), _) => Ok(host(path, Some("Directory"))),
            (_, Some(path)) => Ok(host(path, spec["hostPath"]["type"].as_str())),
            _ => Err(unsupported(format_args!(
                "PersistentVolumeClaim {name}, whose volume is neither local nor hostPath"
            ))),
        }
    }
}
