//! What a container is given.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

#[tokio::test]
async fn the_image_supplies_what_the_pod_leaves_out() {
    let node = Node::unprivileged();
    let bare = |name, args: &[&str]| PodContainer {
        command: vec![],
        args: words(args),
        ..node.shell(name, "")
    };
    let show =
        r#"echo "$(id -u):$(id -g) $(pwd -P) $HOME $FROM_IMAGE $(hostname)"; touch /new /tmp/new"#;
    let mut own = PodContainer {
        run_as_user: Some(12345),
        run_as_group: Some(7),
        working_dir: "/made/here".into(),
        ..node.shell("own", show)
    };
    own.env = vec![literal("HOME", "/h"), literal("FROM_IMAGE", "mine")];
    let root = PodContainer {
        run_as_user: Some(0),
        ..node.shell("root", show)
    };
    let mut args = bare("args", &["$(IP)", "$(NO)"]);
    args.env = vec![EnvEntry {
        name: "IP".into(),
        value: Some(Value::Address(AddressField::PodIp.into())),
    }];
    let pod = pod(
        "p",
        [
            node.shell("image", show),
            own,
            root,
            bare("bare", &[]),
            args,
        ],
    );
    assert_eq!(node.output(&pod).await, "12:34 /etc /home/app a $b p\n");
    assert_eq!(node.log("p", "own"), "12345:7 /made/here /h mine p\n");
    assert_eq!(node.log("p", "root"), "0:0 /etc /root a $b p\n");
    assert_eq!(node.log("p", "bare"), "entry default\n");
    assert_eq!(node.log("p", "args"), "entry 127.0.0.1 $(NO)\n");
}

#[tokio::test]
async fn only_its_own_gpus_come_from_the_host() {
    let node = Node::new();
    let look = format!("env; ! ls {} 2>/dev/null", node.allowed.display());
    let gpu = |name| PodContainer {
        gpus: 1,
        ..node.shell(name, "echo $CUDA_VISIBLE_DEVICES")
    };
    let seen = node
        .output(&pod("p", [node.shell("c", &look), gpu("a"), gpu("b")]))
        .await;
    assert!(seen.contains("SLUICE_GANG_SIZE=1"), "{seen}");
    for word in ["leak", "SLURM", "CUDA", "CARGO", "proxy", "GOGC"] {
        assert!(!seen.contains(word), "{word} in {seen}");
    }
    assert_eq!([node.log("p", "a"), node.log("p", "b")], ["2\n", "3\n"]);
}

#[tokio::test]
async fn the_drivers_programs_reach_a_container_with_a_gpu() {
    let mut node = Node::new();
    // Apptainer looks for them on its PATH, which begins with its own directory.
    for name in ["apptainer", "unsquashfs"] {
        let real = apptainer().with_file_name(name);
        std::os::unix::fs::symlink(real, node.allowed.join(name)).unwrap();
    }
    fs::copy(
        node.allowed.join("busybox.sif"),
        node.allowed.join("nvidia-smi"),
    )
    .unwrap();
    node.settings.apptainer = node.allowed.join("apptainer");
    let container = PodContainer {
        gpus: 1,
        ..node.shell("c", "head -c 41 /usr/bin/nvidia-smi | tail -c 9")
    };
    assert_eq!(node.output(&pod("p", [container])).await, "SIF_MAGIC");
}

#[tokio::test]
async fn any_user_may_write_much_anywhere_and_no_other_container_sees_it() {
    let node = Node::unprivileged();
    let script = "mkdir -p $HOME && for file in $HOME/model /etc/big; do
        dd if=/dev/zero of=$file bs=1M count=80 2>/dev/null && stat -c %s $file; done
        rm /mark && rm -r /.singularity.d/actions && mkdir /.singularity.d/actions";
    let mut pod = pod("p", [node.shell("c", script)]);
    pod.init_containers = vec![node.shell("first", "rm /mark /bin/dd")];
    assert_eq!(node.output(&pod).await, "83886080\n83886080\n");
    let left = Output::of(
        Command::new("find")
            .arg(node.directory.path())
            .args(["-name", "big"]),
    );
    assert_eq!(left.ok(), "");
}

#[tokio::test]
async fn a_security_context_binds_the_command_and_its_hooks() {
    let node = Node::unprivileged();
    let look = "echo $(id -u) $(grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2) \
        $(unshare -U true 2>/dev/null && echo nests) $(touch /new /tmp/new 2>/dev/null && echo writes) \
        $(mount -o remount,bind,rw /v 2>/dev/null; touch /v/new 2>/dev/null && echo remounts)";
    let looker = |name: &str, user| PodContainer {
        run_as_user: Some(user),
        post_start: exec(&format!(
            "{look} >/scratch/.{name}; mv /scratch/.{name} /scratch/{name}"
        )),
        mounts: vec![PodMount {
            read_only: true,
            ..mount("v", "/v", "")
        }],
        ..node.shell(
            name,
            &format!("{look}; until cat /scratch/{name} 2>/dev/null; do sleep 0.05; done"),
        )
    };
    let restricted = PodContainer {
        seccomp: true,
        read_only_root: true,
        dropped_capabilities: words(&["ALL"]),
        added_capabilities: words(&["NET_BIND_SERVICE"]),
        ..looker("restricted", 1000)
    };
    let modest = PodContainer {
        seccomp: true,
        dropped_capabilities: words(&["ALL"]),
        added_capabilities: words(&["CHOWN"]),
        ..looker("modest", 0)
    };
    let mut pod = pod("p", [restricted, modest, looker("root", 0)]);
    pod.volumes = vec![volume("v", Source::Empty(EmptyVolume::default()))];
    node.output(&pod).await;
    for (name, expected) in [
        ("restricted", "1000 0000000000000000 0000000000000000 1 2\n"),
        ("modest", "0 0000000000000001 0000000000000001 1 2 writes\n"),
        (
            "root",
            "0 00000000a80425fb 00000000a80425fb 1 0 nests writes\n",
        ),
    ] {
        assert_eq!(node.log("p", name), expected.repeat(2), "{name}");
    }
}

#[tokio::test]
async fn a_node_without_user_namespaces_is_told_the_fix() {
    let node = Node::new();
    // The limit belongs to the new namespace, and leaves the machine's alone.
    let limited = || {
        let mut command = Command::new("unshare");
        let script = r#"echo 0 >/proc/sys/user/max_user_namespaces && exec "$@""#;
        command.args(["--map-root-user", "sh", "-c", script, "sh", SLUICE]);
        command
    };
    let faults = |mut command: Command| {
        command
            .arg("check-node")
            .arg("--apptainer")
            .arg(apptainer())
            .arg(&node.allowed);
        let printed = Output::of(command.env("TMPDIR", node.directory.path())).ok();
        let findings: Vec<sluice_runner::Finding> = serde_json::from_str(&printed).unwrap();
        assert_eq!(findings.len(), 5);
        findings
            .into_iter()
            .filter_map(|finding| finding.fix)
            .collect::<Vec<_>>()
    };
    assert_eq!(faults(Command::new(SLUICE)), [""; 0]);
    let profile = "deploy/apparmor/sluice";
    assert!(matches!(&faults(limited())[..], [fix] if fix.contains(profile)));
    assert!(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../..")
            .join(profile)
            .is_file()
    );

    node.output(&pod("unpacks", [node.shell("c", "true")]))
        .await;
    let launch = node.write(&[pod("p", [node.shell("c", "true")])]);
    assert!(!node.task_under(limited(), &launch, 0).succeeds().await);
    assert_failed(&node.state("p"), PodStateReason::SupervisorFailed, profile);
}

#[tokio::test]
async fn a_container_over_its_memory_limit_is_killed_or_the_limit_is_disclaimed() {
    for node in [Node::new(), Node::unprivileged()] {
        let hog = PodContainer {
            memory_limit_bytes: 64 << 20,
            cpu_limit_millis: 1500,
            ..node.shell("c", "exec dd if=/dev/zero of=/dev/null bs=200M count=1")
        };
        let state = node.run(&pod("p", [hog])).await;
        if state
            .warnings
            .iter()
            .any(|warning| warning.contains("memory limit is not enforced"))
        {
            assert_eq!(state.phase(), PodStatePhase::Succeeded);
        } else {
            assert_failed(&state, PodStateReason::OutOfMemory, "memory limit");
            assert_eq!(
                end(&state.containers[0]),
                (137, TerminatedReason::OomKilled)
            );
        }
    }
}

#[tokio::test]
async fn arbitrary_text_arrives_byte_for_byte() {
    const PIECES: [&str; 24] = [
        "$(touch /scratch/ran)",
        "`id`",
        "${HOME}",
        "$",
        "'",
        "\"",
        "\\",
        "\n",
        "\r\n",
        "\t",
        " ",
        ",",
        ":",
        ";",
        "*",
        "%s",
        "\\x41",
        "\\u000A",
        "-",
        ".",
        "é",
        "🦀",
        "#",
        "~",
    ];
    let mut random = StdRng::seed_from_u64(4);
    let mut text = |_| -> String {
        let pieces =
            (0..random.random_range(0..8)).map(|_| match PIECES.get(random.random_range(0..32)) {
                Some(piece) => (*piece).to_owned(),
                None => char::from(random.random_range(1..=255_u8)).to_string(),
            });
        pieces.collect()
    };
    let texts: Vec<String> = (0..300).map(&mut text).collect();
    let printable = |text: &str| text.replace(|c| !matches!(c, ' '..='~') || c == '=', "");
    let names = texts
        .iter()
        .enumerate()
        .map(|(n, text)| format!("{}{n}", printable(text)));
    let special = [
        "IFS",
        "PS1",
        "PWD",
        "OPTIND",
        "RANDOM",
        "LINENO",
        "PPID",
        "LD_LIBRARY_PATH",
        "APPEND_PATH",
        "a.b-c",
        "@",
        "?",
    ];
    let names = words(&special).into_iter().chain(names);
    let mut variables: Vec<_> = names
        .zip(texts.iter().map(|text| text.clone().into_bytes()))
        .collect();
    variables.push(("BINARY".into(), (1..=255).collect()));
    let file_name = |n: usize| format!("{}{n}", texts[n].replace('/', ""));

    let node = Node::new();
    let mut environment = PodContainer {
        command: words(&["cat", "/proc/self/environ"]),
        ..node.shell("env", "")
    };
    environment.env = variables
        .iter()
        .map(|(name, value)| literal(name, value.clone()))
        .collect();
    let mut arguments = node.shell("args", r#"printf '%s\0' "$@"; test ! -e /scratch/ran"#);
    arguments.command.push("sh".into());
    arguments.args = texts.iter().map(|text| text.replace('$', "$$")).collect();
    let mut reader = node.shell("files", r#"for f; do cat "$f"; printf '\0'; done"#);
    let target = |n: usize| format!("/m/{}", file_name(n).replace(char::is_control, ""));
    reader.mounts = (0..30)
        .map(|n| mount("v", &target(n), &file_name(n)))
        .collect();
    reader.mounts.push(mount("v", "/v", ""));
    let paths = (0..texts.len()).map(|n| {
        if n < 30 {
            target(n)
        } else {
            format!("/v/{}", file_name(n))
        }
    });
    reader.command.push("sh".into());
    reader.args = paths.map(|path| path.replace('$', "$$")).collect();
    let files = texts.iter().enumerate().map(|(n, text)| VolumeFile {
        path: file_name(n),
        mode: 0o400,
        content: text.clone().into(),
    });
    let mut pod = pod("p", [reader, arguments, environment]);
    pod.volumes = vec![volume(
        "v",
        Source::Files(FilesVolume {
            files: files.collect(),
        }),
    )];

    let expected = texts.join("\0") + "\0";
    assert_eq!(node.output(&pod).await, expected);
    assert_eq!(node.log("p", "args"), expected);
    let seen = fs::read(node.store.log_path("p", "env").unwrap()).unwrap();
    let seen: Vec<_> = seen.split(|byte| *byte == 0).collect();
    variables.retain(|(name, value)| {
        !seen.contains(&[name.as_bytes(), b"=", value].concat().as_slice())
    });
    assert_eq!(variables, []);
}
