//! What is accepted as a jobspec or a step, and how the rest is refused.

use serde_json::{Value, json};
use sluice_flux::{Error, Jobspec, Matcher};

use crate::{assert_refused, graph, load, nodes, reserve};

const YAML: &str = "\
version: 1
resources:
  - type: node
    count: {min: 2, max: 7, operator: '*', operand: 2}
    with:
      - {type: slot, label: task, count: 1, with: [{type: core, count: 4}]}
tasks:
  - {command: [app], slot: task, count: {per_slot: 1}}
attributes:
  system:
    duration: 0.5
    environment: {HOME: /home/ada}
";

fn matcher() -> Matcher {
    load(&graph().to_string()).unwrap()
}

fn try_one(jobspec: &Value) -> Result<Value, Error> {
    reserve(&mut matcher(), 1, jobspec)
}

#[test]
fn a_step_may_carry_yaml() {
    let mut matcher = matcher();
    let first = reserve(&mut matcher, 1, &json!(YAML)).unwrap();
    assert_eq!(first["nodes"], json!(["n01", "n02", "n03", "n04"]));
    let second = reserve(&mut matcher, 2, &nodes(json!(8), Value::Null)).unwrap();
    assert_eq!(
        (&second["status"], &second["at"]),
        (&json!("reserved"), &json!(1))
    );
}

#[test]
fn the_versions_that_flux_writes_are_read() {
    for version in ["version: 999", "version: 9999"] {
        let answer = try_one(&json!(YAML.replace("version: 1", version))).unwrap();
        assert_eq!(answer["status"], "allocated", "{version}");
    }
}

#[test]
fn a_file_may_hold_several_jobspecs() {
    let two = format!("---\n{YAML}---\n{YAML}---\n");
    assert_eq!(Jobspec::parse_all(&two).unwrap().len(), 2);
    assert_refused(Jobspec::parse(&two), &["one jobspec, not 2"]);
    assert_refused(Jobspec::parse_all("# nothing\n"), &["empty"]);
}

#[test]
fn every_form_of_count_gives_the_most_that_it_permits() {
    for (count, expected) in [
        (json!(3), 3),
        (json!(3.0), 3),
        (json!("3"), 3),
        (json!({"min": 2}), 8),
        (json!({"min": 2, "max": 5}), 5),
        (json!({"min": 1, "operand": 3}), 7),
        (json!("2-5"), 5),
        (json!("[2+]"), 8),
        (json!("1-8:3"), 7),
        (json!("3+:2:*"), 6),
        (json!("2-8:2:^"), 4),
        (json!("4,9,16,25"), 4),
        (json!("[1,3,5-7,12]"), 7),
        (json!("1-2, 6-20"), 8),
    ] {
        let answer = try_one(&nodes(count.clone(), Value::Null)).unwrap();
        assert_eq!(
            answer["nodes"].as_array().unwrap().len(),
            expected,
            "{count}"
        );
    }
}

#[test]
fn a_bad_count_is_refused_with_its_path() {
    for count in [
        json!(0),
        json!(-1),
        json!(1.5),
        json!(1e30),
        json!(u64::MAX),
        json!("many"),
        json!("5-2"),
        json!(""),
        json!("0,4"),
        json!("4,,9"),
        json!("2,4:2"),
        json!({"max": 2}),
        json!({"min": 1, "operator": "/"}),
        json!({"min": 1, "max": 4, "operand": 0}),
        json!({"min": 1, "max": 4, "operator": "*", "operand": 1}),
    ] {
        assert_refused(try_one(&nodes(count, Value::Null)), &["resources[0].count"]);
    }
}

#[test]
fn constraints_choose_nodes() {
    for (constraints, expected) in [
        (
            json!({"hostlist": ["n[02-04,07]", "n08,n99"]}),
            "n02 n03 n04 n07 n08",
        ),
        (json!({"ranks": ["0-1,6-99999999999"]}), "n01 n02 n07 n08"),
        (
            json!({"properties": ["^ssd"], "ranks": ["[0-3]"]}),
            "n02 n04",
        ),
        (
            json!({"not": [{"or": [{"properties": ["ssd"]}, {"hostlist": ["n02"]}]}]}),
            "n04 n06 n08",
        ),
        (json!({}), "n01 n02 n03 n04 n05 n06 n07 n08"),
    ] {
        let answer = try_one(&nodes(json!("1+"), constraints)).unwrap();
        assert_eq!(answer["nodes"], json!(Vec::from_iter(expected.split(' '))));
    }
    let nowhere = try_one(&nodes(json!(1), json!({"ranks": ["50"]}))).unwrap();
    assert_eq!(nowhere["status"], "unsatisfiable");
}

#[test]
fn a_type_that_the_graph_lacks_is_pointed_out() {
    let answer = try_one(&json!(YAML.replace("core", "Core"))).unwrap();
    let note = r#"the graph has no "Core", only ["cluster", "node", "core"]"#;
    assert_eq!(
        (&answer["status"], &answer["note"]),
        (&json!("unsatisfiable"), &json!(note))
    );
}

#[test]
fn a_constraint_is_never_ignored() {
    let refuse =
        |constraints, parts: &[&str]| assert_refused(try_one(&nodes(json!(1), constraints)), parts);
    refuse(
        json!({"and": [{"xor": []}]}),
        &["constraints.and[0]", "xor"],
    );
    refuse(
        json!({"properties": ["^arm", "ssd|ib"]}),
        &["constraints.properties[1]", "'|'"],
    );
    refuse(
        json!({"or": [{"hostlist": ["n[4-1]"]}]}),
        &["constraints.or[0].hostlist[0]"],
    );
    refuse(
        json!({"hostlist": ["n[0-18446744073709551615]"]}),
        &["more than 524288 nodes"],
    );
}

#[test]
fn an_error_in_yaml_has_its_path_and_line() {
    let refuse =
        |from, to, parts: &[&str]| assert_refused(Jobspec::parse(&YAML.replace(from, to)), parts);
    refuse(
        "count: 4",
        "count: four",
        &["resources[0].with[0].with[0].count", "line 6"],
    );
    refuse(
        "    with:\n",
        "    whit:\n",
        &["resources[0]", "whit", "line 5"],
    );
    refuse("0.5", "-1", &["attributes.system.duration", "line 11"]);
    refuse("version: 1", "version: 2", &["only version 1", "line 1"]);
    refuse("[app]", "[app", &["line 8"]);
}

#[test]
fn deep_nesting_is_refused() {
    for depth in [40, 100_000] {
        let open = r#"[{"type":"part","count":1,"with":"#.repeat(depth);
        let jobspec = format!(
            r#"{{"version":1,"resources":{open}[]{}}}"#,
            "}]".repeat(depth)
        );
        let step = format!(r#"{{"op":"satisfiable","jobspec":{jobspec}}}"#);
        assert_refused(matcher().step(&step), &["resources[0].with[0]"]);
        let answer =
            Jobspec::parse(&format!("---\n{jobspec}")).and_then(|job| matcher().satisfiable(job));
        assert!(matches!(answer, Err(Error::Invalid(_))));
    }
}

#[test]
fn aliases_cannot_multiply_without_bound() {
    let mut yaml = String::from("version: 1\nresources:\n  - &r0 {type: core, count: 1}\n");
    for level in 1..12 {
        let parts = vec![format!("*r{}", level - 1); 9].join(", ");
        yaml += &format!("  - &r{level} {{type: part, count: 1, with: [{parts}]}}\n");
    }
    assert_refused(Jobspec::parse(&yaml), &["line"]);
}

#[test]
fn a_bad_step_says_what_is_wrong_and_changes_nothing() {
    let mut matcher = matcher();
    let one = nodes(json!(1), Value::Null);
    reserve(&mut matcher, 1, &one).unwrap();
    assert_refused(reserve(&mut matcher, 1, &one), &["job 1 is already booked"]);
    for (step, part) in [
        ("allocate", "at column 1"),
        (r#"{"op":"grow"}"#, "op: unknown variant `grow`"),
        (r#"{"op":"cancel"}"#, "id: missing"),
        (r#"{"op":"cancel","id":-1}"#, "id: invalid value"),
        (r#"{"op":"cancel","id":2}"#, "job 2 is not booked"),
        (r#"{"op":"allocate","id":2}"#, "jobspec: missing"),
        (
            r#"{"op":"down","node":"n\u001b[2J"}"#,
            r#"no node is named "n\u{1b}[2J""#,
        ),
    ] {
        assert_refused(matcher.step(step), &[part]);
    }
    assert_eq!(
        reserve(&mut matcher, 2, &one).unwrap()["nodes"],
        json!(["n02"])
    );
}
