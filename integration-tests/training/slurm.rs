//! A real all-reduce on Slurm. `docs/training.md` says how to run it.

use std::collections::BTreeSet;

use super::*;
use crate::harness::{Launch, images};

/// Left to itself, the master's store would listen on every interface, so it is handed a socket.
const ALL_REDUCE: &str = r#"
import os, socket, torch, torch.distributed as dist
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
listener = socket.create_server((host, port)).detach() if rank == 0 else None
store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=listener)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
total = torch.tensor([20 + 2 * rank])
dist.all_reduce(total)
print(f"rank {rank} of {size} has {total.item()}")
dist.barrier()
dist.destroy_process_group()
"#;

#[tokio::test]
#[ignore = "needs PyTorch in the conda environment that TORCH_PREFIX names"]
async fn two_replicas_all_reduce_in_one_allocation() {
    let prefix = std::env::var("TORCH_PREFIX").expect("set TORCH_PREFIX");
    // The image is only busybox, so the C library is the host's.
    let mounts = [
        ("torch", &*prefix, &*prefix),
        ("lib", "/usr/lib", "/lib"),
        ("lib64", "/usr/lib64", "/lib64"),
    ];
    let config = format!("[slurm_bridge]\nhost_paths = {:?}\n", mounts.map(|it| it.1));
    let launch = Launch::private().await.config(&config).arg("--slurm");
    let t = Scope::named(launch.start(), "default").await;
    let directory = tempfile::tempdir().unwrap();
    let spec = json!({
        "volumes": mounts.map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}})),
        "containers": [{
            "name": "pytorch", "image": images::busybox_sif(directory.path()),
            "command": [format!("{prefix}/bin/python"), "-c", ALL_REDUCE],
            "volumeMounts": mounts.map(|(name, _, at)| json!({"name": name, "mountPath": at, "readOnly": true})),
        }],
    });
    let mut job = pytorch("sum", 1, "Never", json!({}));
    job["metadata"]["annotations"] = json!({"sluice.dev/pool": "slurm"});
    for role in ["Master", "Worker"] {
        job["spec"]["pytorchReplicaSpecs"][role]["template"]["spec"] = spec.clone();
    }
    submit(&t, job).await;

    let mut allocations = BTreeSet::new();
    for (rank, name) in ["sum-master-0", "sum-worker-0"].into_iter().enumerate() {
        let ended = async || {
            let pod = t.pods().get(name).await.ok();
            pod.filter(|it| matches!(crate::harness::phase_of(it), "Succeeded" | "Failed"))
        };
        let pod = t.eventually("a replica to end", ended).await;
        let log = t.kubectl(&["logs", name]).ok();
        assert!(
            log.contains(&format!("rank {rank} of 2 has 42")),
            "{log}\n{:?}",
            pod.status
        );
        allocations.insert(pod.annotations()["sluice.dev/slurm-job-id"].clone());
    }
    assert_eq!(allocations.len(), 1);
    until(&t, "sum", "Succeeded").await;
    t.until_state("sum", State::Succeeded).await;
}
