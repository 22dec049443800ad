//! Label selectors, and the details of bad requests.

use sluice_proto::v1::*;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{Caller, held, jobs_of};
use crate::harness::{Scope, State};

#[tokio::test]
async fn a_selector_chooses_the_jobs_whose_pods_kubectl_would() {
    let t = Scope::shared().await;
    for (name, size) in [("empty", ""), ("large", "l"), ("small", "s")] {
        let pod = t.pod(name).key("hold", "true").label("a.io/size", size);
        pod.create().await;
        t.until_state(name, State::New).await;
    }
    held(&t, "unlabelled").await;
    let caller = Caller::administrator(&t);
    for selector in [
        "a.io/size=s",
        "a.io/size=",
        "a.io/size!=s",
        "a.io/size in (s, l)",
        "a.io/size notin (s,l)",
        "a.io/size,a.io/size!=l",
        "!a.io/size",
    ] {
        let request = ListJobsRequest {
            label_selector: selector.into(),
            ..jobs_of(&t.namespace)
        };
        let jobs = caller.list(request).await.unwrap().jobs;
        let names = Vec::from_iter(jobs.iter().map(|job| job.name.as_str()));
        let only_names = "-ojsonpath={.items[*].metadata.name}";
        let pods = t.kubectl(&["get", "pods", "-l", selector, only_names]).ok();
        assert_eq!(names.join(" "), pods, "{selector}");
    }
    let small = get_job_request::Job::Name("small".into());
    let small = caller.get(&t.namespace, small).await.unwrap();
    assert_eq!(small.labels["a.io/size"], "s");
}

#[track_caller]
fn blames<T>(field: &str, answer: Result<T, Status>) {
    let status = answer.err().expect("a refusal");
    assert_eq!(status.code(), Code::InvalidArgument, "{status}");
    let details = status.get_details_bad_request().expect("details");
    assert_eq!(details.field_violations[0].field, field);
}

#[tokio::test]
async fn a_bad_request_names_its_field_in_the_details() {
    let t = Scope::shared().await;
    let mut client = Caller::administrator(&t).client();
    macro_rules! bad {
        ($method:ident, $request:ident, $field:ident: $value:expr) => {
            let request = $request {
                $field: $value,
                ..Default::default()
            };
            blames(stringify!($field), client.$method(request).await);
        };
    }
    bad!(list_jobs, ListJobsRequest, label_selector: "a'; --".into());
    bad!(list_jobs, ListJobsRequest, namespace: "No Such".into());
    bad!(list_jobs, ListJobsRequest, states: vec![99]);
    bad!(list_jobs, ListJobsRequest, page_token: "x".into());
    bad!(get_job, GetJobRequest, view: 99);
    bad!(explain_job, ExplainJobRequest, job: None);
    bad!(watch_jobs, WatchJobsRequest, resume_token: "1-1-1-1-1".into());
    bad!(watch_jobs, WatchJobsRequest, queue: "\0".into());
    bad!(read_logs, ReadLogsRequest, pod: "\0".into());
    bad!(list_nodes, ListNodesRequest, page_token: "after:\0".into());
    bad!(list_pools, ListPoolsRequest, page_size: -1);
    blames("name", client.get_queue(GetQueueRequest::default()).await);
    let node_reservation = Some(NodeReservation {
        name: "r".into(),
        ..Default::default()
    });
    let reserve = client.create_node_reservation(CreateNodeReservationRequest { node_reservation });
    blames("node_reservation.nodes", reserve.await);
}
