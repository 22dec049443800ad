use super::{part::parse, *};

const POD: &str = "apiVersion: v1
kind: Pod
metadata: {name: fit, namespace: lab, uid: old, labels: {team: a}}
spec:
  volumes: [{name: v, secret: {secretName: s, defaultMode: 0644}}]
status: {phase: Running}
";

fn of(manifest: &str) -> v1::Submission {
    v1::Submission {
        work: Some(Work::Manifest(manifest.into())),
        ..Default::default()
    }
}

fn read(submission: v1::Submission) -> Result<Draft, String> {
    Draft::read(submission, Path::InBatch(3)).map_err(|status| status.message().into())
}

fn gang(roles: &[(&str, i32, &str)]) -> v1::Submission {
    let role = |&(name, count, template): &(&str, i32, &str)| v1::GangRole {
        name: name.into(),
        count,
        template: template.into(),
    };
    v1::Submission {
        namespace: "lab".into(),
        name: "fit".into(),
        work: Some(Work::Gang(v1::Gang {
            roles: roles.iter().map(role).collect(),
        })),
        ..Default::default()
    }
}

#[test]
fn a_manifest_is_the_same_however_it_was_saved() {
    let plain = read(of(POD)).unwrap();
    assert_eq!((&*plain.namespace, &*plain.name), ("lab", "fit"));
    let json: Value = serde_json::from_str(&plain.manifest.parts[0].json).unwrap();
    assert_eq!(
        json["metadata"],
        json!({"labels": {"team": "a"}, "annotations": {}})
    );
    assert_eq!(json["spec"]["volumes"][0]["secret"]["defaultMode"], 0o644);
    assert!(json.get("status").is_none());
    let crlf = format!("\u{feff}{}", POD.replace('\n', "\r\n"));
    for text in [
        crlf,
        format!("---\n# note\n---\n\n{POD}---\n"),
        parse(POD).unwrap().to_string(),
    ] {
        assert_eq!(read(of(&text)).unwrap().manifest, plain.manifest, "{text}");
    }
}

#[test]
fn only_a_name_that_the_manifest_repeats_tells_drafts_apart() {
    let named = |name: &str| {
        read(v1::Submission {
            name: name.into(),
            ..of(POD)
        })
        .unwrap()
        .trial_key
    };
    assert_eq!(named("one"), named("two"));
    assert_ne!(named("one"), named("a"));
}

#[test]
fn a_gang_is_selected_by_the_labels_that_all_its_roles_have() {
    let mut submission = gang(&[
        (
            "lead",
            0,
            "{metadata: {labels: {team: a, part: lead}}, spec: {}}",
        ),
        ("crew", 3, POD),
    ]);
    submission.array_size = 2;
    let draft = read(submission).unwrap();
    let keys: Vec<_> = draft.labels.keys().collect();
    assert_eq!(keys, [ARRAY_LABEL, "team"]);
    let counts: Vec<_> = draft.manifest.parts.iter().map(|part| part.count).collect();
    assert_eq!((counts, &*draft.first_name()), (vec![1, 3], "fit-0"));
}

#[test]
fn each_fault_names_its_field() {
    let bomb = (1..12).fold("a0: &a0 [x]\n".to_owned(), |text, level| {
        format!(
            "{text}a{level}: &a{level} [{}]\n",
            vec![format!("*a{}", level - 1); 9].join(",")
        )
    });
    let cases = [
        (v1::Submission::default(), ": give"),
        (of(""), ".manifest: is empty"),
        (of("a: ["), ".manifest: is neither"),
        (of(&bomb), ".manifest: is neither"),
        (of(&"[".repeat(100_000)), ".manifest: is neither"),
        (of(&" ".repeat(MOST_BYTES + 1)), ".manifest: is more"),
        (of(&format!("{POD}---\n{POD}")), ".manifest: has several"),
        (of(&POD.replace("Pod", "List")), ".manifest.kind:"),
        (
            of(&POD.replace("Pod", "Job")),
            ".manifest.apiVersion: must be batch/v1",
        ),
        (of(&POD.replace("fit", "Fit")), ".manifest.metadata.name:"),
        (
            of(&POD.replace("team: a", "team: 1")),
            ".manifest.metadata.labels[team]:",
        ),
        (of(&POD.replace("namespace: lab, ", "")), ".namespace:"),
        (
            v1::Submission {
                namespace: "other".into(),
                ..of(POD)
            },
            ".manifest.metadata.namespace:",
        ),
        (
            v1::Submission {
                array_size: -1,
                ..of(POD)
            },
            ".array_size:",
        ),
        (
            v1::Submission {
                name: "x".repeat(62),
                array_size: 2,
                ..of(POD)
            },
            ".name:",
        ),
        (gang(&[]), ".gang.roles:"),
        (
            gang(&[("a", i32::MAX, POD), ("b", i32::MAX, POD), ("c", 2, POD)]),
            ".gang.roles:",
        ),
        (
            gang(&[("a", 1, POD), ("a", 1, POD)]),
            ".gang.roles[1].name:",
        ),
        (gang(&[("a", -1, POD)]), ".gang.roles[0].count:"),
        (
            gang(&[("a", 1, "kind: Job")]),
            ".gang.roles[0].template.kind:",
        ),
    ];
    for (submission, expected) in cases {
        let message = read(submission).err().unwrap();
        assert!(
            message.starts_with(&format!("submissions[3]{expected}")),
            "{expected}: {message}"
        );
    }
}

#[test]
fn fuzz_manifests() {
    let job = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: a, namespace: b, labels: &l {c: d}}\n\
               spec: {parallelism: 2, template: {metadata: {labels: *l}, spec: {}}}";
    sluice_fuzz::text(&[POD, job], |text| read(of(text)).is_ok());
}

#[test]
fn fuzz_submissions() {
    let mut array = gang(&[("lead", 1, POD), ("crew", 3, "{spec: {}}")]);
    array.array_size = 2;
    array.annotations = [("sluice.dev/duration".into(), "1h".into())].into();
    sluice_fuzz::messages(&[of(POD), array], |submission| read(submission).is_ok());
}
