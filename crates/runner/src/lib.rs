//! Runs pods under Apptainer on Slurm's compute nodes.
//!
//! The login node and the compute nodes share only a directory, the [`Store`]. The bridge
//! [`check`]s pods and writes them there as a *launch*, which is one Slurm job. That job runs
//! `srun sluice run-pod LAUNCH_DIR` with one task for each pod, and each task supervises its pod
//! and writes its state and logs back.
//!
//! The task whose `SLURM_PROCID` is `n` runs the `n`th pod given to [`Store::write_launch`]. One
//! `srun A : B` numbers its tasks across all components of a heterogeneous job, so list the pods
//! in the order of their components. A task fails if its pod does not succeed: give `srun`
//! `--kill-on-bad-exit=0 --wait=0`. A pod runs at most once, however often its task is started.

mod check;
mod files;
mod reference;
mod settings;
mod store;

pub use check::{Refusal, check};
pub use settings::Settings;
pub use store::Store;
