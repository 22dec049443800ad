use sluice_workloads::keys::{ATTEMPT_TOKEN, TRACE};

use super::*;

const OURS: &str = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
const THEIRS: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

fn mark(case: Case, key: &str) -> Option<String> {
    let admitted = case.admitted();
    Some(admitted["metadata"]["annotations"][key].as_str()?.into())
}

fn setting(key: &str, value: Value) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

#[test]
fn a_trace_is_stamped_unless_its_user_wrote_a_valid_one_and_then_never_changes() {
    let sampled = |annotations| {
        let mut case = job(annotations, json!({}));
        case.facts.trace = Trace::parse(OURS);
        mark(case, TRACE).unwrap()
    };
    assert_eq!(sampled(json!(null)), OURS);
    assert_eq!(sampled(json!({TRACE: "nonsense"})), OURS);
    assert_eq!(sampled(json!({TRACE: THEIRS})), THEIRS);
    assert_eq!(mark(job(json!({}), json!({})), TRACE), None);
    for applied in [json!(null), json!(THEIRS)] {
        let update = job(json!({TRACE: OURS}), json!({})).updated(setting(TRACE, applied));
        assert_eq!(mark(update, TRACE).unwrap(), OURS);
    }
}

#[test]
fn only_a_users_new_workload_opens_a_trace() {
    let opens = |case: Case| {
        let old: Option<DynamicObject> = case.old.map(|old| from_value(old).unwrap());
        let request = Request {
            kind: case.kind,
            user: &from_value(case.user).unwrap(),
            object: &from_value(case.object).unwrap(),
            old: old.as_ref(),
        };
        request.opens_trace(&Config::default())
    };
    let bare = || pod(json!({}), json!({}));
    assert!(opens(bare()) && opens(job(json!({}), json!({}))));
    assert!(!opens(bare().by(CONTROLLER, "")));
    assert!(!opens(bare().updated(json!({}))));
    let of_a_job = json!({"ownerReferences": owned_by("batch/v1", "Job")});
    assert!(!opens(pod(of_a_job, json!({}))));
    let unsampled = THEIRS.replace("-01", "-00");
    assert!(!opens(job(json!({TRACE: unsampled}), json!({}))));
}

#[test]
fn only_the_controller_sets_or_changes_a_attempt_token() {
    let marked_pod = || pod(json!({"annotations": {ATTEMPT_TOKEN: "t"}}), json!({}));
    let marked_job = || job(json!({ATTEMPT_TOKEN: "t"}), json!({}));
    for case in [marked_pod, marked_job] {
        assert_eq!(mark(case(), ATTEMPT_TOKEN), None);
        assert_eq!(mark(case().by("trusted", ""), ATTEMPT_TOKEN), None);
        assert_eq!(mark(case().by(CONTROLLER, ""), ATTEMPT_TOKEN).unwrap(), "t");
        for value in [json!(null), json!("u")] {
            let update = case().updated(setting(ATTEMPT_TOKEN, value));
            assert_eq!(mark(update, ATTEMPT_TOKEN).unwrap(), "t");
        }
    }
    let added = pod(json!({}), json!({})).updated(setting(ATTEMPT_TOKEN, json!("t")));
    assert_eq!(mark(added, ATTEMPT_TOKEN), None);
}
