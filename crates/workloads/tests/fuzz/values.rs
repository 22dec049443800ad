//! Single values: quantities, durations, keys and marks.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta};
use sluice_model::Trace;
use sluice_workloads::{
    PreemptionTerms, attempt_token, attempt_token_text,
    godel::{Marks, PlaceholderTerms, Qos},
    keys::{self, Keys},
    pod_group::Link,
    thousandths, trace,
};

/// From lines of `KEY=VALUE`.
fn annotated(text: &str) -> ObjectMeta {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    ObjectMeta {
        annotations: Some(pairs.map(|(k, v)| (k.into(), v.into())).collect()),
        ..ObjectMeta::default()
    }
}

#[test]
fn fuzz_quantities() {
    let read = |text: &str| thousandths(&Quantity(text.into()));
    sluice_fuzz::text(
        &["1", "500m", "1.5Gi", "+2e3", "0.1Ei", "9n"],
        move |text| {
            let Some(amount) = read(text) else {
                return false;
            };
            if let Ok(amount) = u64::try_from(amount) {
                assert_eq!(read(&format!("{amount}m")), Some(amount.into()));
            }
            // Where there is no suffix, floating point is a second opinion.
            if let Some(expected) = text.parse::<f64>().ok().filter(|&it| it < 1e30) {
                let expected = expected * 1000.0;
                assert!((amount as f64 - expected).abs() <= 1.0 + expected * 1e-9);
            }
            true
        },
    );
}

#[test]
fn fuzz_durations() {
    let samples = ["5400", "1h30m", "1.5h 2s", "01:30:00", "2-00:00:00"];
    sluice_fuzz::text(&samples, |text| {
        let Ok(span) = keys::duration(text) else {
            return false;
        };
        let seconds = span.as_secs();
        let again = keys::duration(&seconds.to_string());
        assert_eq!(again, Ok(Duration::from_secs(seconds)));
        true
    });
}

#[test]
fn fuzz_keys() {
    let samples = [
        "queue=physics",
        "pool=default, slurm",
        "duration=90m",
        "hold=True",
        "min-available=4",
        "group=run-7",
        "topology-preferred=topology.kubernetes.io/zone,rack",
        "after=fetch,clean",
    ];
    sluice_fuzz::text(&samples, |text| {
        let read = Keys::read(&annotated(&format!("{}{text}", keys::PREFIX)));
        for problem in read.as_ref().err().into_iter().flatten() {
            let told = problem.to_string();
            assert!(told.len() < 2000 && !told.contains(char::is_control));
        }
        read.is_ok()
    });
}

#[test]
fn fuzz_attempt_tokens() {
    let read = |text: &str| attempt_token(&annotated(&format!("{}={text}", keys::ATTEMPT_TOKEN)));
    sluice_fuzz::text(&["0a1b-2c.3"], move |text| {
        let same = |it: &_| assert_eq!(read(&attempt_token_text(it)).as_ref(), Some(it));
        read(text).inspect(same).is_some()
    });
}

#[test]
fn fuzz_traceparents() {
    let parent = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
    let samples = [
        format!("{}={parent}", keys::TRACE),
        format!("trace-context=a:=b;traceparent:={parent}"),
    ];
    sluice_fuzz::text(&samples, |text| {
        let same = |it: &Trace| assert_eq!(Trace::parse(&it.to_string()), Some(*it));
        trace(&annotated(text)).inspect(same).is_some()
    });
}

#[test]
fn fuzz_other_schedulers_annotations() {
    let samples = [
        "godel.bytedance.com/protection-duration-from-preemption=600",
        r#"godel.bytedance.com/potential-victims=[{"queue": "a", "application": "b"}]"#,
        "godel.bytedance.com/micro-topology=0:cpu=4,memory=8Gi;63:cpu=2",
        "godel.bytedance.com/reservation=true\ngodel.bytedance.com/reservation-ttl=60",
        "katalyst.kubewharf.io/qos_level=dedicated_cores\n\
         katalyst.kubewharf.io/memory_enhancement={\"numa_binding\": \"true\"}\n\
         godel.bytedance.com/aligned-resources=cpu,nvidia.com/gpu",
        "pod-group.scheduling.sigs.k8s.io/name=a\npod-group.scheduling.sigs.k8s.io/min-available=3",
    ];
    sluice_fuzz::text(&samples, |text| {
        let meta = annotated(text);
        Marks::read(&meta);
        assert!(Link::read(&meta).is_none_or(|link| !link.name.contains(char::is_control)));
        let problems = [
            PreemptionTerms::read(&meta).1,
            PlaceholderTerms::read(&meta).1,
            Qos::read(&meta).1,
        ];
        let problems = problems.concat();
        assert!(!problems.concat().contains(char::is_control));
        problems.is_empty()
    });
}
