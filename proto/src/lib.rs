//! Sluice's gRPC messages and services, compiled from `sluice/v1/*.proto`.
//!
//! Each type of `sluice_model` that travels has a message of the same name in [`v1`], made with
//! `From<&T>` and read with `TryFrom`, whose error is [`Invalid`].

mod convert;
mod invalid;
mod redacted;

pub use invalid::Invalid;

/// The package `sluice.v1`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("sluice.v1");
}

/// The encoded `FileDescriptorSet` of [`v1`] and its imports, comments included, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
