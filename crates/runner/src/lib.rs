//! Runs pods under Apptainer on Slurm's compute nodes.
//!
//! The login node and the compute nodes share only a directory, the [`Store`]. The bridge
//! [`check`]s pods and writes them there as a *launch*, which is one Slurm job. That job runs
//! `sluice run-pod LAUNCH_DIR`, for a gang under `srun` with one task for each pod. Each task
//! supervises its pod, and writes its state and logs back.
//!
//! The task whose `SLURM_PROCID` is `n` runs the `n`th pod given to [`Store::write_launch`]. One
//! `srun A : B` numbers its tasks across all components of a heterogeneous job, so list the pods
//! in the order of their components. A task fails if its pod does not succeed: give `srun`
//! `--kill-on-bad-exit=0 --wait=0`. A pod runs at most once, however often its task is started.

mod actions;
mod blueprint;
mod cgroup;
mod check;
mod confine;
mod container;
mod enter;
mod expand;
mod files;
mod fitness;
mod hosts;
mod identity;
mod images;
mod join;
mod local;
mod names;
mod namespaces;
mod node;
mod privileges;
mod probes;
mod reference;
mod root;
mod script;
mod settings;
mod sif;
mod status;
mod stop;
mod store;
mod supervisor;
mod volumes;

pub use check::{Refusal, check};
pub use enter::enter_container;
pub use fitness::{Finding, check_node};
pub use images::image_file_fault;
pub use join::join_container;
pub use settings::Settings;
pub use store::Store;
pub use supervisor::run_pod;
