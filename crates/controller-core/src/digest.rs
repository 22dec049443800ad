//! The little that is kept of each pod, Job and owner. An update that leaves it equal costs nothing.

mod digester;
mod job;
mod namespace;
mod owner;
mod pod;
mod submitted;

pub use self::{
    digester::Digester,
    job::{JobDigest, Template},
    owner::{Owner, OwnerId, OwnerKind},
    pod::{Blueprint, PodDigest, Size},
};
pub(crate) use self::{
    digester::Readers,
    job::TemplateId,
    namespace::NamespaceDigest,
    owner::{DaemonSetDigest, OwnerDigest},
    pod::{NO_LABELS, Shape},
};
