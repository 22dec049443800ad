//! Fluxion's recorded answers, and its sample files.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use sluice_flux::{GraphLimits, Matcher};
use sluice_scheduler::Policy;

/// Absent if the checkout has no `../shared`, so that the test is skipped.
fn shared() -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/fluxion");
    if !folder.exists() {
        let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        assert!(!in_ci, "CI needs ../shared beside the checkout");
        // Straight to the stream, since the test runner hides what passing tests print.
        let skipped = b"skipped: this needs ../shared/fluxion\n";
        std::io::stderr().write_all(skipped).unwrap();
        return None;
    }
    Some(folder)
}

#[test]
fn the_files_that_flux_users_have_are_matched_unedited() {
    let Some(folder) = shared() else { return };
    for (graph, jobspec, node) in [
        ("samples/issue1260.json", "issue1260.yaml", "compute-01"),
        ("samples/power.json.gz", "xor-slot.yaml", "node0"),
        ("graphs/upstream-tiny.json", "xor-slot.yaml", "node0"),
    ] {
        let jgf = File::open(folder.join(graph)).unwrap();
        let mut matcher = Matcher::load(jgf, Policy::LoNode, GraphLimits::default()).unwrap();
        let text = fs::read_to_string(folder.join("samples").join(jobspec)).unwrap();
        let answer = crate::reserve(&mut matcher, 1, &json!(text)).unwrap();
        assert_eq!(
            (&answer["status"], &answer["nodes"]),
            (&json!("allocated"), &json!([node])),
            "{jobspec} on {graph}"
        );
    }
}

#[test]
fn every_recorded_answer_is_ours() {
    let Some(folder) = shared() else { return };
    let cases = fs::read_dir(folder.join("cases")).unwrap();
    let steps: usize = cases
        .map(|case| check(&folder, &case.unwrap().path()))
        .sum();
    assert!(steps > 2000, "only {steps} steps were found");
}

/// Returns how many steps agreed.
fn check(folder: &Path, case: &Path) -> usize {
    let read = |name| fs::read_to_string(case.join(name)).unwrap();
    let about: Value = serde_json::from_str(&read("case.json")).unwrap();
    let graph = File::open(folder.join(about["graph"].as_str().unwrap())).unwrap();
    let policy = about["policy"].as_str().unwrap().parse().unwrap();
    let mut matcher = Matcher::load(graph, policy, GraphLimits::default()).unwrap();

    let (steps, answers) = (read("steps.jsonl"), read("expected.jsonl"));
    assert_eq!(steps.lines().count(), answers.lines().count());
    for ((step, theirs), line) in steps.lines().zip(answers.lines()).zip(1..) {
        let place = format!("line {line} of {}: {step}", case.display());
        let ours = json!(matcher.step(step).expect(&place));
        let theirs: Value = serde_json::from_str(theirs).unwrap();
        for field in about["compare"].as_array().unwrap() {
            let field = field.as_str().unwrap();
            assert_eq!(ours[field], theirs[field], "{field} on {place}");
        }
    }
    steps.lines().count()
}
