//! What a container may ask of the kernel: its capabilities, and its seccomp filter.
//!
//! Apptainer applies these to the container's command. Sluice applies the same to the commands of
//! probes and hooks. No process in a container can gain privileges by running a program.

use std::{collections::BTreeMap, env::consts::ARCH, fs, io, path::Path};

use caps::{CapSet, Capability, CapsHashSet};
use nix::{libc, sys::prctl};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sluice_proto::internal::PodContainer;

/// What Kubernetes' runtimes give to root.
const USUAL: [Capability; 14] = {
    use Capability::*;
    [
        CAP_AUDIT_WRITE,
        CAP_CHOWN,
        CAP_DAC_OVERRIDE,
        CAP_FOWNER,
        CAP_FSETID,
        CAP_KILL,
        CAP_MKNOD,
        CAP_NET_BIND_SERVICE,
        CAP_NET_RAW,
        CAP_SETFCAP,
        CAP_SETGID,
        CAP_SETPCAP,
        CAP_SETUID,
        CAP_SYS_CHROOT,
    ]
};

macro_rules! calls {
    ($($call:ident)*) => { &[$((stringify!($call), libc::$call)),*] };
}

/// What the filter refuses: namespaces, mounts, and the parts of the kernel that they do not divide.
const REFUSED: &[(&str, libc::c_long)] = calls![
    SYS_unshare SYS_setns SYS_mount SYS_umount2 SYS_pivot_root SYS_open_tree SYS_move_mount
    SYS_fsopen SYS_fsconfig SYS_fsmount SYS_fspick SYS_mount_setattr SYS_open_by_handle_at
    SYS_add_key SYS_keyctl SYS_request_key SYS_bpf SYS_perf_event_open SYS_userfaultfd
    SYS_io_uring_setup SYS_io_uring_enter SYS_io_uring_register SYS_fanotify_init
    SYS_init_module SYS_finit_module SYS_delete_module SYS_kexec_load SYS_reboot SYS_syslog
    SYS_swapon SYS_swapoff SYS_acct SYS_quotactl SYS_settimeofday SYS_clock_settime
];

/// `clone` is refused if it has this flag. A filter cannot see the flags of `clone3`, so that is
/// made to look absent, and C libraries fall back on `clone`.
const NEW_USER: u64 = libc::CLONE_NEWUSER as u64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Privileges {
    /// Such as `CAP_CHOWN`.
    capabilities: Vec<String>,
    seccomp: bool,
}

impl Privileges {
    pub(crate) fn of(container: &PodContainer, uid: u32) -> Self {
        let has = |list: &[String], name: &str| {
            list.iter().any(|given| caps::to_canonical(given) == name)
        };
        let (added, dropped) = (
            &container.added_capabilities,
            &container.dropped_capabilities,
        );
        let is_kept = |name: &String| {
            uid == 0 && !has(dropped, name) && (!has(dropped, "CAP_ALL") || has(added, name))
        };
        Self {
            capabilities: USUAL
                .iter()
                .map(ToString::to_string)
                .filter(is_kept)
                .collect(),
            seccomp: container.seccomp,
        }
    }

    /// Apptainer's options, one of which may name a file that this writes in `directory`.
    pub(crate) fn options(&self, directory: &Path) -> io::Result<Vec<String>> {
        let mut options = vec!["--no-privs".to_owned()];
        if !self.capabilities.is_empty() {
            options.push(format!("--add-caps={}", self.capabilities.join(",")));
        }
        if self.seccomp {
            let names: Vec<_> = REFUSED
                .iter()
                .map(|(name, _)| name.trim_start_matches("SYS_"))
                .collect();
            let flag = json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": NEW_USER, "valueTwo": NEW_USER});
            let older: &[_] = if ARCH == "x86_64" {
                &["SCMP_ARCH_X86"]
            } else {
                &[]
            };
            let filter = json!({
                "defaultAction": "SCMP_ACT_ALLOW",
                "architectures": older,
                "syscalls": [
                    {"names": names, "action": "SCMP_ACT_ERRNO"},
                    {"names": ["clone"], "action": "SCMP_ACT_ERRNO", "args": [flag]},
                    // Apptainer can only answer EPERM, but with no tracer this gives ENOSYS.
                    {"names": ["clone3"], "action": "SCMP_ACT_TRACE"},
                ],
            });
            fs::write(directory.join("seccomp.json"), filter.to_string())?;
            // Apptainer starts in `directory`, whose path may have a comma.
            options.push("--security=seccomp:seccomp.json".into());
        }
        Ok(options)
    }

    /// Limits this process, which must have one thread, and all that it starts.
    pub(crate) fn apply(&self) -> anyhow::Result<()> {
        let kept: CapsHashSet = self
            .capabilities
            .iter()
            .map(|name| name.parse())
            .collect::<Result<_, _>>()?;
        for capability in caps::read(None, CapSet::Bounding)?.difference(&kept) {
            caps::drop(None, CapSet::Bounding, *capability)?;
        }
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)?;
        prctl::set_no_new_privs()?;
        if self.seccomp {
            let flag = SeccompCmpOp::MaskedEq(NEW_USER);
            let flag = SeccompCondition::new(0, SeccompCmpArgLen::Dword, flag, NEW_USER)?;
            let clone = (libc::SYS_clone, vec![SeccompRule::new(vec![flag])?]);
            let refused = REFUSED.iter().map(|(_, number)| (*number, Vec::new()));
            refuse(refused.chain([clone]).collect(), libc::EPERM)?;
            refuse([(libc::SYS_clone3, Vec::new())].into(), libc::ENOSYS)?;
        }
        Ok(())
    }
}

fn refuse(calls: BTreeMap<i64, Vec<SeccompRule>>, error: i32) -> anyhow::Result<()> {
    let answer = SeccompAction::Errno(error.cast_unsigned());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, answer, ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_has_capabilities_and_never_more_than_the_usual() {
        let kept = |uid, dropped: &[&str], added: &[&str]| {
            let list = |names: &[&str]| names.iter().map(ToString::to_string).collect();
            let container = PodContainer {
                dropped_capabilities: list(dropped),
                added_capabilities: list(added),
                ..Default::default()
            };
            Privileges::of(&container, uid).capabilities
        };
        assert_eq!(kept(0, &["net_raw", "CAP_KILL"], &["KILL"]).len(), 12);
        assert_eq!(kept(0, &["ALL"], &["CHOWN", "SYS_ADMIN"]), ["CAP_CHOWN"]);
        assert!(kept(1, &[], &["CHOWN"]).is_empty());
    }
}
