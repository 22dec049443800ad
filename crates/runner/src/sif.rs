//! The little that is needed of the SIF format: where the file system is, and the OCI settings.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

const DESCRIPTOR_BYTES: usize = 585;
const MAX_DESCRIPTORS: u64 = 4096;
const MAX_CONFIG_BYTES: u64 = 4 << 20;
const PARTITION: u64 = 0x4004;
const SQUASHFS: u64 = 1;
const PRIMARY: u64 = 2;

/// The `config` object of an OCI image.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct ImageConfig {
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) cmd: Option<Vec<String>>,
    pub(crate) env: Option<Vec<String>>,
    pub(crate) user: String,
    pub(crate) working_dir: String,
}

pub(crate) struct Sif {
    /// Random for each build.
    pub(crate) id: Vec<u8>,
    pub(crate) squashfs_offset: u64,
    pub(crate) config: ImageConfig,
}

impl Sif {
    pub(crate) fn read(file: &File) -> anyhow::Result<Self> {
        let bytes = |offset, length| {
            let mut buffer = vec![0; length];
            file.read_exact_at(&mut buffer, offset).map(|()| buffer)
        };
        let header = bytes(0, 128).context("not a SIF file")?;
        ensure!(field(&header, 32, 9) == b"SIF_MAGIC", "not a SIF file");
        let count = usize::try_from(number(&header, 88, 8).min(MAX_DESCRIPTORS))?;
        let table = bytes(number(&header, 96, 8), count * DESCRIPTOR_BYTES)?;
        let mut squashfs_offset = None;
        // An image that Apptainer built itself has a run script instead.
        let mut config = ImageConfig {
            entrypoint: Some(vec!["/.singularity.d/runscript".into()]),
            ..Default::default()
        };
        for entry in table
            .chunks(DESCRIPTOR_BYTES)
            .filter(|entry| number(entry, 4, 1) != 0)
        {
            let (offset, size) = (number(entry, 17, 8), number(entry, 25, 8));
            let kind = (
                number(entry, 0, 4),
                number(entry, 201, 4),
                number(entry, 205, 4),
            );
            if kind == (PARTITION, SQUASHFS, PRIMARY) {
                squashfs_offset = Some(offset);
            } else if field(entry, 73, 16) == b"oci-config.json\0" {
                ensure!(
                    size <= MAX_CONFIG_BYTES,
                    "its OCI configuration exceeds 4 MiB"
                );
                config = serde_json::from_slice(&bytes(offset, usize::try_from(size)?)?)?;
            }
        }
        Ok(Self {
            id: field(&header, 48, 16).to_vec(),
            squashfs_offset: squashfs_offset
                .context("only SIF files with a plain squashfs are supported")?,
            config,
        })
    }
}

fn field(bytes: &[u8], start: usize, length: usize) -> &[u8] {
    bytes.get(start..start + length).unwrap_or_default()
}

/// Little-endian.
fn number(bytes: &[u8], start: usize, length: usize) -> u64 {
    let digits = field(bytes, start, length).iter().rev();
    digits.fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A header, the descriptors of a file system and a configuration, and the latter.
    fn sample() -> Vec<u8> {
        let config = br#"{"Cmd": ["sh"], "User": "app"}"#;
        let [first, second, end] = [0, 1, 2].map(|index| 128 + index * DESCRIPTOR_BYTES);
        let mut bytes = [&vec![0; end][..], config].concat();
        bytes[32..][..9].copy_from_slice(b"SIF_MAGIC");
        bytes[second + 73..][..15].copy_from_slice(b"oci-config.json");
        for (at, number) in [
            (88, 2),
            (96, first as u64),
            (first, PARTITION),
            (first + 4, 1),
            (first + 201, SQUASHFS),
            (first + 205, PRIMARY),
            (second + 4, 1),
            (second + 17, end as u64),
            (second + 25, config.len() as u64),
        ] {
            bytes[at..][..8].copy_from_slice(&number.to_le_bytes());
        }
        bytes
    }

    #[test]
    fn fuzz_headers() {
        let file = tempfile::tempfile().unwrap();
        sluice_fuzz::bytes(&[sample()], move |bytes| {
            file.set_len(bytes.len() as u64).unwrap();
            file.write_all_at(bytes, 0).unwrap();
            Sif::read(&file).is_ok_and(|sif| sif.config.user == "app")
        });
    }
}
