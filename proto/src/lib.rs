//! Sluice's gRPC messages and services, in two packages.
//!
//! [`v1`] is the public API, which never breaks a program. [`internal`] is what Sluice's services
//! say to one another, and may change with any version, since services of unlike versions refuse
//! each other. The exception is the messages whose comments say "Stored", and all that they contain:
//! `.ci/check-protos` keeps their field numbers and types.
//!
//! Each type of `sluice_model` that travels has a message of the same name, made with `From<&T>`
//! and read with `TryFrom`, whose error is [`Invalid`].

mod convert;
mod invalid;
mod redacted;

pub use invalid::Invalid;

/// The package `sluice.v1`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("sluice.v1");
}

/// The package `sluice.internal`.
#[allow(clippy::large_enum_variant)]
pub mod internal {
    tonic::include_proto!("sluice.internal");
}

/// The encoded `FileDescriptorSet` of [`v1`] and its imports, comments included, for reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("public");

/// The encoded `FileDescriptorSet` of [`internal`] and its imports. It has no comments, since its
/// hash is the protocol's version.
pub const INTERNAL_DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("internal");
