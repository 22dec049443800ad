//! Pulling, and the cache.

use super::*;
use crate::harness::images::{REGISTRY_PASSWORD, REGISTRY_USER, Registry};

fn reader(node: &Node, name: &str, image: &str, policy: PullPolicy) -> ResolvedPod {
    pod(
        name,
        [PodContainer {
            image: image.into(),
            pull_policy: policy.into(),
            ..node.shell("c", "cat /mark")
        }],
    )
}

#[tokio::test]
async fn an_image_is_pulled_once_for_each_whole_reference() {
    let (mut node, registry) = (Node::unprivileged(), Registry::start(false).await);
    node.settings.plain_http_registries = vec![registry.address.clone()];
    let (one, two) = (
        registry.push("one/app:1", "one"),
        registry.push("two/app:1", "two"),
    );
    let cached = |name, image| reader(&node, name, image, PullPolicy::IfNotPresent);
    assert_eq!(node.output(&cached("a", &one)).await, "one");
    let each = registry.downloads();
    assert!(each > 0);

    let launch = node.write(&[cached("b", &two), cached("c", &two), cached("d", &one)]);
    for mut task in [0, 1, 2].map(|rank| node.task(&launch, rank)) {
        assert!(task.succeeds().await);
    }
    assert_eq!(
        ["b", "c", "d"].map(|uid| node.log(uid, "c")),
        ["two", "two", "one"]
    );
    assert_eq!(registry.downloads(), 2 * each);

    registry.push("one/app:1", "newer");
    assert_eq!(node.output(&cached("e", &one)).await, "one");
    assert_eq!(
        node.output(&reader(&node, "f", &one, PullPolicy::Always))
            .await,
        "newer"
    );
    let before = registry.downloads();
    assert_eq!(
        node.output(&reader(&node, "g", &one, PullPolicy::Always))
            .await,
        "newer"
    );
    assert_eq!(registry.downloads(), before);

    let absent = format!("{}/absent:1", registry.address);
    assert_failed(
        &node.run(&cached("h", &absent)).await,
        PodStateReason::ImagePullFailed,
        "absent:1",
    );
    let never = reader(&node, "i", &absent, PullPolicy::Never);
    assert_failed(
        &node.run(&never).await,
        PodStateReason::ImagePullFailed,
        "Never",
    );
}

#[tokio::test]
async fn a_private_image_needs_a_login_even_once_cached() {
    let (mut node, registry) = (Node::new(), Registry::start(true).await);
    node.settings.plain_http_registries = vec![registry.address.clone()];
    let image = registry.push("app:1", "private");
    let login = |password: &str| PullCredential {
        registry: registry.address.clone(),
        username: REGISTRY_USER.into(),
        password: password.into(),
    };
    let with = |name: &str, pull_credentials| ResolvedPod {
        namespace: name.into(),
        pull_credentials,
        ..reader(&node, name, &image, PullPolicy::IfNotPresent)
    };
    assert_eq!(
        node.output(&with("a", vec![login("stale"), login(REGISTRY_PASSWORD)]))
            .await,
        "private"
    );
    for pod in [with("b", vec![]), with("c", vec![login("stale")])] {
        let state = node.run(&pod).await;
        assert_failed(
            &state,
            PodStateReason::ImagePullFailed,
            "authentication required",
        );
        assert!(!state.message.contains("stale"));
    }
}

#[tokio::test]
async fn a_file_must_be_a_sif_inside_the_allow_list() {
    let node = Node::new();
    fs::copy(&node.sif, node.directory.path().join("outside.sif")).unwrap();
    std::os::unix::fs::symlink("../outside.sif", node.allowed.join("link")).unwrap();
    fs::write(node.allowed.join("text"), "hello").unwrap();
    for (name, why) in [
        ("link", "leads outside"),
        ("text", "not a SIF"),
        ("absent", "No such file"),
    ] {
        let image = node.allowed.join(name).display().to_string();
        let pod = reader(&node, name, &image, PullPolicy::IfNotPresent);
        assert_failed(&node.run(&pod).await, PodStateReason::ImagePullFailed, why);
    }
}
