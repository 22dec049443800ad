//! What `GetJob` and `ListJobs` return.

use sluice_proto::v1::{
    JobState, JobView, ListJobsRequest, SubmitStatus,
    get_job_request::Job::{Id, Name},
};
use tonic::Code;

use super::{Caller, held, jobs_of};
use crate::harness::{Scope, State};

async fn names(caller: &Caller, request: ListJobsRequest) -> Vec<String> {
    let jobs = caller.list(request).await.unwrap().jobs;
    jobs.into_iter().map(|job| job.name).collect()
}

#[tokio::test]
async fn a_job_comes_with_its_state_times_and_nodes() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    t.job("train", 2).create().await;
    let row = t.until_state("train", State::Running).await;
    let caller = Caller::administrator(&t);

    let job = caller.get("", Id(row.id)).await.unwrap();
    assert_eq!(
        (job.name.as_str(), job.kind.as_str(), job.pods),
        ("train", "Job", 2)
    );
    assert_eq!(
        (job.state(), job.submit_status()),
        (JobState::Running, SubmitStatus::Submit)
    );
    assert_eq!(
        job.start_time.unwrap().seconds,
        row.started_at.unwrap() as i64
    );
    assert_eq!(job.finish_time, None);
    let places = job
        .assignments
        .iter()
        .map(|place| (place.slot, &place.node));
    assert_eq!(Vec::from_iter(places), [(0, &node), (1, &node)]);

    for (view, assignments) in [(JobView::Unspecified, 0), (JobView::Full, 2)] {
        let page = caller
            .list(ListJobsRequest {
                view: view.into(),
                ..jobs_of(&t.namespace)
            })
            .await;
        assert_eq!(page.unwrap().jobs[0].assignments.len(), assignments);
    }
}

#[tokio::test]
async fn a_name_means_its_newest_job_and_filters_tell_them_apart() {
    let t = Scope::shared().await;
    held(&t, "work").await;
    t.delete_pod("work").await;
    let first = t.until_state("work", State::Cancelled).await;
    let second = held(&t, "work").await;
    let caller = Caller::administrator(&t);

    let newest = caller.get(&t.namespace, Name("work".into())).await.unwrap();
    assert_eq!(
        (newest.id, newest.reason.unwrap().code.as_str()),
        (second.id, "Held")
    );
    let missing = caller
        .get(&t.namespace, Name("work' OR true --".into()))
        .await;
    assert_eq!(missing.unwrap_err().code(), Code::NotFound);

    let finished = caller
        .get("", Id(first.id))
        .await
        .unwrap()
        .finish_time
        .unwrap();
    let ids = async |change: &dyn Fn(&mut ListJobsRequest)| {
        let mut request = jobs_of(&t.namespace);
        change(&mut request);
        Vec::from_iter(
            caller
                .list(request)
                .await
                .unwrap()
                .jobs
                .iter()
                .map(|job| job.id),
        )
    };
    assert_eq!(
        ids(&|r| r.push_states(JobState::Cancelled)).await,
        [first.id]
    );
    assert_eq!(
        ids(&|r| r.queue = "default".into()).await,
        [first.id, second.id]
    );
    assert!(ids(&|r| r.queue = "other".into()).await.is_empty());
    assert_eq!(
        ids(&|r| r.min_finish_time = Some(finished)).await,
        [first.id, second.id]
    );
    let later = prost_types::Timestamp {
        seconds: finished.seconds + 1,
        nanos: 0,
    };
    assert_eq!(ids(&|r| r.min_finish_time = Some(later)).await, [second.id]);
}

#[tokio::test]
async fn pages_stay_in_step_while_jobs_come_and_go() {
    let t = Scope::shared().await;
    for name in ["a", "b", "c"] {
        held(&t, name).await;
    }
    let caller = Caller::administrator(&t);
    let mut request = ListJobsRequest {
        page_size: 2,
        states: vec![JobState::New.into()],
        ..jobs_of(&t.namespace)
    };
    assert_eq!(names(&caller, request.clone()).await, ["a", "b"]);
    request.page_token = caller.list(request.clone()).await.unwrap().next_page_token;

    t.delete_pod("a").await;
    t.until_state("a", State::Cancelled).await;
    held(&t, "d").await;
    assert_eq!(names(&caller, request.clone()).await, ["c", "d"]);
    assert_eq!(
        caller.list(request.clone()).await.unwrap().next_page_token,
        ""
    );

    request.states.clear();
    let refusal = caller.list(request).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().starts_with("page_token: "), "{refusal}");
}

#[tokio::test]
async fn reflection_describes_the_public_service() {
    use futures::{StreamExt, stream};
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
    };
    let t = Scope::shared().await;
    let request = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let mut client = ServerReflectionClient::new(super::dial(&t, "queue", None));
    let answers = client.server_reflection_info(stream::iter([request])).await;
    let answer = answers.unwrap().into_inner().next().await.unwrap().unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = answer.message_response else {
        panic!("not a list of services: {answer:?}");
    };
    let services = Vec::from_iter(list.service.iter().map(|service| service.name.as_str()));
    assert_eq!(services, ["sluice.v1.Queue", "grpc.health.v1.Health"]);
}
