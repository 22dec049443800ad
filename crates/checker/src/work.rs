//! The work that a trial submits.

use std::time::Duration;

/// The label on each pod and Job of a trial, whose value is the name of its work.
pub const WORK_LABEL: &str = "work";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Pod,
    Job,
    Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tenant {
    Small,
    Large,
    Unlimited,
}

impl Tenant {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Unlimited];

    pub fn cpu_limit(self) -> Option<u32> {
        match self {
            Self::Small => Some(4),
            Self::Large => Some(8),
            Self::Unlimited => None,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// One job, all of whose pods must start together.
#[derive(Clone, Debug)]
pub struct Work {
    pub name: String,
    pub form: Form,
    pub by_grpc: bool,
    pub on_slurm: bool,
    pub urgent: bool,
    pub tenant: Tenant,
    pub pods: u32,
    /// Of each pod.
    pub cpus: u32,
    pub at: Duration,
    pub lasts: Duration,
}

impl Work {
    /// A Job that arrives at once and takes no time.
    pub fn job(name: &str, tenant: Tenant, pods: u32, cpus: u32) -> Self {
        Self {
            name: name.into(),
            form: Form::Job,
            by_grpc: false,
            on_slurm: false,
            urgent: false,
            tenant,
            pods,
            cpus,
            at: Duration::ZERO,
            lasts: Duration::ZERO,
        }
    }
}
