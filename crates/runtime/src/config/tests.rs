use std::time::Duration;

use serde::Deserialize;

use super::*;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Settings {
    queue: Section,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Section {
    name: String,
    window: u32,
    users: Vec<String>,
    #[serde(with = "humantime_serde")]
    grace: Option<Duration>,
}

type Pairs<'a> = &'a [(&'a str, &'a str)];

fn load(file: (&str, &str), variables: Pairs, flags: Pairs) -> Result<Section, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(file.0);
    std::fs::write(&path, file.1).unwrap();
    let build = || {
        let mut layers = Layers::default();
        layers.file(&path)?;
        layers.environment(variables.iter().map(|(k, v)| (k.into(), v.into())))?;
        for (key, value) in flags {
            layers.set("--set", key, value)?;
        }
        layers.build::<Settings>()
    };
    let directory = format!("{}/", directory.path().display());
    let settings = build().map_err(|error| error.to_string().replace(&directory, ""))?;
    Ok(settings.queue)
}

const EMPTY: (&str, &str) = ("s.yaml", "---\n# nothing\n");

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let file = ("s.toml", "[queue]\nname = 'file'\nwindow = 1\ngrace = '1s'");
    let variables = [("SLUICE_QUEUE__WINDOW", "2"), ("SLUICE_QUEUE__NAME", "env")];
    let queue = load(file, &variables, &[("queue.name", "007")]).unwrap();
    assert_eq!((queue.name.as_str(), queue.window), ("007", 2));
    assert_eq!(queue.grace, Some(Duration::from_secs(1)));
}

#[test]
fn either_format_is_read_with_a_bom_and_crlf_whatever_its_name() {
    let toml = "\u{feff}# note\r\n[queue]\r\nusers = ['a']\r\n";
    let yaml = "\u{feff}queue:\r\n  name:\r\n\r\n  users:\r\n  - a\r\n";
    for file in [("s.toml", toml), ("s", toml), ("s.yml", yaml), ("s", yaml)] {
        assert_eq!(load(file, &[], &[]).unwrap().users, ["a"], "{file:?}");
    }
}

#[test]
fn lists_come_from_text_but_other_text_keeps_its_commas() {
    let flags = [("queue.name", "a,b")];
    let queue = load(EMPTY, &[("SLUICE_QUEUE__USERS", "a, b:c")], &flags).unwrap();
    assert_eq!(queue.users, ["a", "b:c"]);
    assert_eq!(queue.name, "a,b");
    assert_eq!(
        load(EMPTY, &[], &[("queue.users", "")]),
        Ok(Section::default())
    );
}

#[test]
fn an_unknown_key_is_named_with_its_layer() {
    let problem = "queue.windw: unknown key; expected one of name, window, users, grace";
    let file = load(("s.yaml", "queue: {windw: 1}"), &[], &[]);
    assert_eq!(file, Err(format!("s.yaml: {problem}")));
    let variable = load(EMPTY, &[("SLUICE_QUEUE__WINDW", "1")], &[]);
    let origin = "environment variable SLUICE_QUEUE__WINDW";
    assert_eq!(variable, Err(format!("{origin}: {problem}")));
    let flag = load(
        ("s.yaml", "queue: {window: 1}"),
        &[],
        &[("queue.windw", "1")],
    );
    assert_eq!(flag, Err(format!("--set: {problem}")));

    let section = load(("s.yaml", "qeue:"), &[], &[]).unwrap_err();
    assert_eq!(section, "s.yaml: qeue: unknown key; expected one of queue");
    let one_underscore = load(EMPTY, &[("SLUICE_QUEUE_WINDOW", "1")], &[]).unwrap_err();
    assert!(one_underscore.contains("SLUICE_QUEUE_WINDOW: unknown key"));
}

#[test]
fn a_bad_value_is_named_with_its_layer() {
    for (key, value) in [
        ("queue.window", "-1"),
        ("queue.grace", "soon"),
        ("queue", "1"),
    ] {
        let error = load(EMPTY, &[], &[(key, value)]).unwrap_err();
        assert!(error.starts_with(&format!("--set: {key}: ")), "{error}");
    }
}

#[test]
fn the_variables_of_the_cli_and_of_kubernetes_are_not_configuration() {
    let variables = [
        "SLUICE_ADDR",
        "SLUICE_TOKEN",
        "SLUICE_CA",
        "SLUICE_PORT",
        "SLUICE_SERVICE_HOST",
        "SLUICE_QUEUE_SERVICE_PORT_GRPC",
        "SLUICE_QUEUE_PORT_7070_TCP_ADDR",
        "HOME",
    ];
    let variables = variables.map(|name| (name, "x"));
    assert_eq!(load(EMPTY, &variables, &[]), Ok(Section::default()));
}

#[test]
fn a_syntax_error_gives_its_line_but_not_its_text() {
    let error = load(("s.toml", "[queue]\nname = \"hunter2"), &[], &[]).unwrap_err();
    assert!(
        error.contains("line 2") && !error.contains("hunter2"),
        "{error}"
    );
}

#[test]
fn later_yaml_documents_override_earlier_ones() {
    let text = "queue: {name: a, window: 1}\n---\nqueue: {name: no}\n---\n";
    let queue = load(("s.yaml", text), &[], &[]).unwrap();
    assert_eq!((queue.name.as_str(), queue.window), ("no", 1));
}

#[test]
fn deep_nesting_and_exploding_aliases_are_refused() {
    let doubling = |n| format!("a{}: &a{0} [*a{n}, *a{n}]\n", n + 1);
    let aliases = format!("a0: &a0 x\n{}", (0..40).map(doubling).collect::<String>());
    for text in [aliases, "- ".repeat(200_000)] {
        let error = load(("s.yaml", &text), &[], &[]).unwrap_err();
        assert!(
            error.starts_with("s.yaml: ") && error.contains("line"),
            "{error}"
        );
    }
}

fn is_loaded(outcome: Result<Section, String>) -> bool {
    let outcome = outcome.inspect_err(|told| assert!(!told.contains(char::is_control), "{told:?}"));
    outcome.is_ok()
}

#[test]
fn fuzz_files() {
    let samples = [
        "[queue]\nname = 'a'\nwindow = 10\nusers = [\"a\", 'b']\ngrace = '1h 30m'",
        "queue:\n  name: &n a\n  window: 10\n  users: [*n, b]\n---\nqueue: {grace: 5s}\n",
    ];
    sluice_fuzz::text(&samples, |text| is_loaded(load(("s", text), &[], &[])));
}

#[test]
fn fuzz_variables_and_flags() {
    let samples = [
        "queue.window=10",
        "queue.users=a, b",
        "queue.grace=1h 30m",
        "queue.name=postgres://me:pw@db Bearer x",
    ];
    sluice_fuzz::text(&samples, |text| {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        let variable = format!("SLUICE_{}", key.to_uppercase().replace('.', "__"));
        assert!(!redacted(text.into()).contains("postgres://me"));
        is_loaded(load(EMPTY, &[(&variable, value)], &[]))
            & is_loaded(load(EMPTY, &[], &[(key, value)]))
    });
}
