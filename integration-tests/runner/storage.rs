//! The shared directory as a real site has it, and the pruning of its images.

use std::{os::unix::fs::PermissionsExt, time::Duration};

use super::*;
use crate::harness::{images::Registry, needs};

/// Makes a compute node in namespaces of its own, and runs the arguments there.
///
/// It sees the store through bindfs, which stands in for the worst of shared file systems: its
/// locks hold on one node only, it remembers every answer for ten minutes, and it takes no overlay.
/// The node has its own disk, no `/dev/fuse`, and a terminal device to stand in for InfiniBand's.
const REMOTE: &str = r#"set -e
bindfs --no-allow-other -o negative_timeout=600,entry_timeout=600,attr_timeout=600 "$STORE" "$STORE"
export TMPDIR=$(mktemp -d)
cd "$TMPDIR"; mkdir dev; mount -t tmpfs tmpfs dev; mkdir dev/infiniband dev/pts dev/shm
for name in null zero random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
mount -t devpts -o newinstance,ptmxmode=0666 devpts dev/infiniband
cp -P /dev/fd /dev/stdin /dev/stdout /dev/stderr dev; mount --bind /dev/pts dev/pts
mount --rbind dev /dev
exec "$@""#;

fn remote(node: &Node) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "--pid",
        "--mount-proc",
        "--kill-child",
    ]);
    command.args(["sh", "-c", REMOTE, "sh", SLUICE]);
    command.env("STORE", node.directory.path().join("store"));
    command
}

/// What the cache holds but for pointers, by name.
fn cached(node: &Node) -> Vec<String> {
    let entries = fs::read_dir(node.directory.path().join("store/images")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.ends_with(".pulled")).collect()
}

/// The `/mark` of each image in the cache, once pruning has settled.
fn marks_after_pruning(node: &Node, limit_bytes: u64) -> Vec<String> {
    for _ in 0..3 {
        node.store.prune_images(limit_bytes).unwrap();
    }
    let images = node.directory.path().join("store/images");
    let mark = |name| fs::read_to_string(images.join(name).join("root/mark")).unwrap();
    let mut marks: Vec<_> = cached(node).iter().map(mark).collect();
    marks.sort();
    marks
}

#[tokio::test]
async fn nodes_with_local_locks_stale_caches_and_no_fuse_pull_once_run_and_stop() {
    if needs::program(&["bindfs"]).is_none() {
        return;
    }
    if fs::File::open("/dev/fuse").is_err() {
        return needs::skip("the right to open /dev/fuse");
    }
    let (mut node, registry) = (Node::new(), Registry::start(false).await);
    node.settings.plain_http_registries = vec![registry.address.clone()];
    let image = registry.push("app:1", "whole");
    let script = "trap 'exit 0' TERM; echo ' opened' </dev/infiniband/ptmx >>/mark
        cat /mark; echo up; while :; do sleep 0.05; done";
    let names = ["a", "b", "c"];
    let pods = names.map(|name| {
        pod(
            name,
            [PodContainer {
                image: image.clone(),
                ..node.shell("c", script)
            }],
        )
    });
    let launch = node.write(&pods);
    let tasks = [0, 1, 2].map(|rank| node.task_under(remote(&node), &launch, rank));
    for (name, mut task) in names.into_iter().zip(tasks) {
        let has_got_there = async || {
            node.log(name, "c").ends_with("up\n") || node.state(name).ended_at_millis.is_some()
        };
        until("it runs", has_got_there).await;
        assert_eq!(
            node.log(name, "c"),
            "whole opened\nup\n",
            "{:#?}",
            node.state(name)
        );
        node.store
            .request_stop(name, Duration::from_secs(3600))
            .unwrap();
        assert!(task.succeeds().await);
    }
    assert_eq!(marks_after_pruning(&node, u64::MAX), ["whole"]);
}

#[tokio::test]
async fn pruning_takes_the_least_recently_used_and_spares_a_pod_until_it_is_scrubbed() {
    let (mut node, registry) = (Node::new(), Registry::start(false).await);
    node.settings.plain_http_registries = vec![registry.address.clone()];
    let [busy, again, once] = ["busy", "again", "once"].map(|mark| registry.push(mark, mark));
    let user = |name, image: &str, script| {
        pod(
            name,
            [PodContainer {
                image: image.into(),
                ..node.shell("c", script)
            }],
        )
    };
    let task = node.start(&user("p", &busy, "touch /litter; echo up; sleep 600"));
    node.until_logged("p", "c", "up").await;
    for (name, image) in [("a", &again), ("b", &once), ("c", &again)] {
        node.output(&user(name, image, "true")).await;
    }
    let busybox = fs::metadata(needs::program(&["busybox"]).unwrap())
        .unwrap()
        .len();
    assert_eq!(marks_after_pruning(&node, busybox * 3), ["again", "busy"]);

    // As when its node dies: only the bridge can say that it has ended.
    drop(task);
    assert_eq!(marks_after_pruning(&node, 0), ["busy"]);
    node.store.scrub("p").unwrap();
    assert_eq!(marks_after_pruning(&node, 0), [""; 0]);
    assert_eq!(node.output(&user("d", &busy, "cat /mark")).await, "busy");
    let left = Output::of(
        Command::new("find")
            .arg(node.directory.path())
            .args(["-name", "litter"]),
    );
    assert_eq!(left.ok(), "");
}

#[tokio::test]
async fn a_cache_of_the_first_version_is_used_and_pruned() {
    let mut node = Node::new();
    let registry = Registry::start(false).await;
    node.settings.plain_http_registries = vec![registry.address.clone()];
    let container = PodContainer {
        image: registry.push("app:1", "old"),
        ..node.shell("c", "cat /mark")
    };
    node.output(&pod("a", [container.clone()])).await;
    drop(registry);
    // It named an image by its key alone, and left locks and unfinished work.
    let images = node.directory.path().join("store/images");
    let name = cached(&node).remove(0);
    let entry = images.join(&name[..64]);
    fs::rename(images.join(name), &entry).unwrap();
    fs::write(entry.with_extension("lock"), "").unwrap();
    fs::create_dir(entry.with_extension("partial")).unwrap();
    for _ in 0..3 {
        node.store.prune_images(u64::MAX).unwrap();
    }
    assert_eq!(node.output(&pod("b", [container])).await, "old");
    assert_eq!(marks_after_pruning(&node, 0), [""; 0]);
}

#[tokio::test]
async fn an_image_that_has_a_projects_group_can_be_written_to() {
    let node = Node::new();
    let store = node.directory.path().join("store");
    let own = nix::unistd::getegid();
    let mut groups = nix::unistd::getgroups()
        .unwrap()
        .into_iter()
        .filter(|group| *group != own);
    let other = groups.next().map_or(4242, |group| group.as_raw());
    if std::os::unix::fs::chown(&store, None, Some(other)).is_err() {
        return needs::skip("root, or a second group");
    }
    fs::set_permissions(&store, fs::Permissions::from_mode(0o2700)).unwrap();
    let container = node.shell(
        "c",
        "echo ! >>/mark; touch /bin/new /tmp/new /scratch/new; cat /mark",
    );
    assert_eq!(node.output(&pod("p", [container])).await, "sif!\n");
}
