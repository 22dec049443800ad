//! Volumes, and that nothing leads out of them.

use std::os::unix::fs::symlink;

use super::*;

#[tokio::test]
async fn every_kind_mounts_and_is_cleaned_up() {
    let node = Node::unprivileged();
    let script = "cat /e/secret/a/key /one; stat -c %a /one; echo out >/h/out; touch /e/x /part/y; ls /e/sub; pwd -P
        mkdir -p /e/locked/in; chmod 0 /e/locked; ! touch /ro/x 2>/dev/null && ! touch /e/secret/x 2>/dev/null";
    let mut container = PodContainer {
        working_dir: "/e/work".into(),
        env: vec![literal("PART", "sub")],
        ..node.shell("c", script)
    };
    container.mounts = vec![
        mount("files", "/e/secret", ""),
        mount("empty", "/e", ""),
        mount("files", "/one", "a/key"),
        mount("host", "/h", ""),
        PodMount {
            read_only: true,
            ..mount("host", "/ro", "")
        },
        PodMount {
            sub_path_expr: "$(PART)".into(),
            ..mount("empty", "/part", "")
        },
    ];
    let key = VolumeFile {
        path: "a/key".into(),
        mode: 0o440,
        content: b"k\n".into(),
    };
    let mut pod = pod("p", [container]);
    pod.volumes = vec![
        volume("empty", Source::Empty(EmptyVolume::default())),
        volume("files", Source::Files(FilesVolume { files: vec![key] })),
        host(
            "host",
            &node.allowed.join("new"),
            HostPathType::DirectoryOrCreate,
        ),
    ];
    assert_eq!(node.output(&pod).await, "k\nk\n440\ny\n/e/work\n");
    assert_eq!(fs::read(node.allowed.join("new/out")).unwrap(), b"out\n");
    let home = node.directory.path().join("store/pods/p");
    assert!(!home.join("private").exists());
    for _ in 0..2 {
        node.store.remove_pod("p").unwrap();
    }
    assert!(!home.exists());
}

#[tokio::test]
async fn no_path_leads_out() {
    let node = Node::new();
    let outside = node.directory.path().join("outside");
    fs::create_dir(&outside).unwrap();
    symlink(&outside, node.allowed.join("link")).unwrap();
    let attempt = |name: &str, source: PodVolume, mount: PodMount| ResolvedPod {
        volumes: vec![source],
        ..pod(
            name,
            [PodContainer {
                mounts: vec![mount],
                env: vec![literal("UP", "..")],
                ..node.shell("c", "touch /v/x")
            }],
        )
    };
    let empty = || volume("v", Source::Empty(EmptyVolume::default()));

    let mut planted = attempt("planted", empty(), mount("v", "/v", "link/new"));
    let plant = node.shell("init", &format!("ln -s {} /v/link", outside.display()));
    planted.init_containers = vec![PodContainer {
        mounts: vec![mount("v", "/v", "")],
        ..plant
    }];
    assert_failed(
        &node.run(&planted).await,
        PodStateReason::VolumeFailed,
        "leads outside",
    );

    let link = host(
        "v",
        &node.allowed.join("link/new"),
        HostPathType::DirectoryOrCreate,
    );
    let linked = attempt("linked", link, mount("v", "/v", ""));
    assert_failed(
        &node.run(&linked).await,
        PodStateReason::VolumeFailed,
        "leads outside",
    );

    let up = attempt(
        "up",
        empty(),
        PodMount {
            sub_path_expr: "$(UP)".into(),
            ..mount("v", "/v", "")
        },
    );
    assert_failed(
        &node.run(&up).await,
        PodStateReason::ContainerConfigInvalid,
        "subPathExpr",
    );

    let mistyped = attempt(
        "typed",
        host("v", &node.allowed, HostPathType::File),
        mount("v", "/v", ""),
    );
    assert_failed(
        &node.run(&mistyped).await,
        PodStateReason::VolumeFailed,
        "is not a file",
    );
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[tokio::test]
async fn an_empty_dir_keeps_to_its_medium_and_its_size() {
    let node = Node::unprivileged();
    let empty = |in_memory, mebibytes: u64| {
        vec![volume(
            "v",
            Source::Empty(EmptyVolume {
                in_memory,
                size_limit_bytes: mebibytes << 20,
            }),
        )]
    };
    let user = |name, uid, script| PodContainer {
        run_as_user: Some(uid),
        mounts: vec![mount("v", "/dev/shm", "")],
        ..node.shell(name, script)
    };
    let fill = "stat -f -c %T /dev/shm; cat /dev/shm/note; rm /dev/shm/note
        dd if=/dev/zero of=/dev/shm/a bs=1M count=100 2>/dev/null; stat -c %s /dev/shm/a";
    let mut shared = pod("memory", [user("c", 1000, fill)]);
    shared.init_containers = vec![user("first", 0, "echo shared >/dev/shm/note")];
    shared.volumes = empty(true, 80);
    assert_eq!(node.output(&shared).await, "tmpfs\nshared\n83886080\n");
    assert!(
        !node
            .directory
            .path()
            .join("store/pods/memory/private")
            .exists()
    );

    let hoard = "dd if=/dev/urandom of=/dev/shm/a bs=1M count=2; exec sleep 600";
    let mut hoarder = pod("disk", [user("c", 1000, hoard)]);
    hoarder.volumes = empty(false, 1);
    assert_failed(
        &node.run(&hoarder).await,
        PodStateReason::VolumeFailed,
        "sizeLimit",
    );
}
