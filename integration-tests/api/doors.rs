//! Every method of the public service refuses strangers.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::{Duration, FileDescriptorSet};
use sluice_proto::v1::*;
use tonic::Code;

use super::{Caller, held, jobs_of, token_that_may};
use crate::harness::{JobRow, Scope};

/// So that a new method fails the test until it is called here.
pub(super) fn declared_methods() -> Vec<String> {
    let files = FileDescriptorSet::decode(sluice_proto::PUBLIC_DESCRIPTORS)
        .unwrap()
        .file;
    let ours = files
        .into_iter()
        .filter(|file| file.package() == "sluice.v1");
    let mut services = ours.flat_map(|file| file.service);
    let queue = services.find(|service| service.name() == "Queue").unwrap();
    let mut names = Vec::from_iter(queue.method.iter().map(|it| it.name().to_owned()));
    names.sort();
    names
}

/// The answers to a sound request of each method, aimed at `job`, its namespace or its queue.
async fn knock(caller: &Caller, t: &Scope, job: &JobRow) -> BTreeMap<&'static str, Code> {
    let mut client = caller.client();
    let mut codes = BTreeMap::new();
    macro_rules! call {
        ($name:literal, $method:ident, $request:expr) => {
            let answer = client.$method($request).await;
            codes.insert($name, answer.map_or_else(|it| it.code(), |_| Code::Ok));
        };
    }
    macro_rules! on_job {
        ($name:literal, $method:ident, $request:ident, $module:ident $(, $field:ident: $value:expr)*) => {
            call!($name, $method, $request {
                namespace: t.namespace.clone(),
                job: Some($module::Job::Id(job.id)),
                $($field: $value),*
            });
        };
    }
    let namespace = || t.namespace.clone();
    let hour = Duration {
        seconds: 3600,
        nanos: 0,
    };
    let submission = Submission {
        namespace: namespace(),
        work: Some(submission::Work::Manifest(t.pod("intruder").manifest())),
        ..Default::default()
    };
    let submit = SubmitJobRequest {
        submission: Some(submission.clone()),
        ..Default::default()
    };
    let batch = BatchSubmitJobsRequest {
        submissions: vec![submission],
        ..Default::default()
    };
    let watch = WatchJobsRequest {
        namespace: namespace(),
        ..Default::default()
    };
    let logs = ReadLogsRequest {
        job_id: job.id,
        pod: job.name.clone(),
        ..Default::default()
    };
    let cancel = CancelJobsRequest {
        namespace: namespace(),
        label_selector: "!absent".into(),
        validate_only: false,
    };
    let more = extend_job_request::Extension::ExtraTime(hour);
    let reserve = CreateNodeReservationRequest {
        node_reservation: Some(NodeReservation {
            name: namespace(),
            nodes: vec![t.node_name("a")],
            expiration: Some(node_reservation::Expiration::Duration(hour)),
            ..Default::default()
        }),
    };
    let queue = || t.queue_name("q");

    call!("SubmitJob", submit_job, submit);
    call!("BatchSubmitJobs", batch_submit_jobs, batch);
    on_job!("GetJob", get_job, GetJobRequest, get_job_request, view: 0);
    call!("ListJobs", list_jobs, jobs_of(&t.namespace));
    call!("WatchJobs", watch_jobs, watch);
    on_job!(
        "ExplainJob",
        explain_job,
        ExplainJobRequest,
        explain_job_request
    );
    call!("ReadLogs", read_logs, logs);
    on_job!(
        "CancelJob",
        cancel_job,
        CancelJobRequest,
        cancel_job_request
    );
    call!("CancelJobs", cancel_jobs, cancel);
    on_job!("HoldJob", hold_job, HoldJobRequest, hold_job_request);
    on_job!(
        "ReleaseJob",
        release_job,
        ReleaseJobRequest,
        release_job_request
    );
    on_job!("RequeueJob", requeue_job, RequeueJobRequest, requeue_job_request, attempt: 0);
    on_job!("SetJobPriority", set_job_priority, SetJobPriorityRequest, set_job_priority_request, priority: Some(-1));
    on_job!("ExtendJob", extend_job, ExtendJobRequest, extend_job_request, extension: Some(more));
    call!("GetQueue", get_queue, GetQueueRequest { name: queue() });
    call!("ListQueues", list_queues, ListQueuesRequest::default());
    call!(
        "PauseQueue",
        pause_queue,
        PauseQueueRequest { name: queue() }
    );
    call!(
        "ResumeQueue",
        resume_queue,
        ResumeQueueRequest { name: queue() }
    );
    call!("ListPools", list_pools, ListPoolsRequest::default());
    call!("ListNodes", list_nodes, ListNodesRequest::default());
    call!("CreateNodeReservation", create_node_reservation, reserve);
    call!(
        "GetNodeReservation",
        get_node_reservation,
        GetNodeReservationRequest { name: namespace() }
    );
    call!(
        "ListNodeReservations",
        list_node_reservations,
        ListNodeReservationsRequest::default()
    );
    call!(
        "DeleteNodeReservation",
        delete_node_reservation,
        DeleteNodeReservationRequest { name: namespace() }
    );
    codes
}

#[tokio::test]
async fn every_method_refuses_no_token_a_bad_token_and_another_namespaces_token() {
    let (ours, theirs) = (Scope::shared().await, Scope::shared().await);
    let job = held(&ours, "work").await;
    let neighbour = token_that_may(&theirs, "get,list,watch,create,delete");
    let at_home = Caller::new(&theirs, Some(&neighbour));
    let granted = async || at_home.list(jobs_of(&theirs.namespace)).await.is_ok();
    theirs.eventually("the role to take effect", granted).await;

    for (token, refusal) in [
        (None, Code::Unauthenticated),
        (Some("not-a-real-token"), Code::Unauthenticated),
        (Some(&*neighbour), Code::PermissionDenied),
    ] {
        let codes = knock(&Caller::new(&ours, token), &ours, &job).await;
        assert_eq!(Vec::from_iter(codes.keys().copied()), declared_methods());
        for (method, code) in codes {
            // It names a job by id alone, so the caller is not told that there is one.
            let is_hidden = method == "ReadLogs" && refusal == Code::PermissionDenied;
            assert_eq!(
                code,
                if is_hidden { Code::NotFound } else { refusal },
                "{method}"
            );
        }
    }
    assert_eq!(ours.rows().await, [job]);
}
