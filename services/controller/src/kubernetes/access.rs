//! Tells the queue who a caller is, and what they may do.

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{
        ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec, SubjectAccessReviewStatus,
    },
};
use kube::{Api, Client, api::PostParams};
use sluice_proto::internal::{
    Identity, IdentityValues, ReviewRequest, ReviewResponse, access_server::Access,
};
use sluice_runtime::{Service, require_peer};
use tonic::{Request, Response, Status};

use super::explain;

pub(crate) struct Reviewer(pub(crate) Client);

impl Reviewer {
    async fn holder(&self, token: String) -> kube::Result<Option<UserInfo>> {
        if token.is_empty() {
            return Ok(None);
        }
        let review = TokenReview {
            spec: TokenReviewSpec {
                token: Some(token),
                audiences: None,
            },
            ..TokenReview::default()
        };
        let reviews = Api::all(self.0.clone());
        let review = reviews.create(&PostParams::default(), &review).await?;
        let status = review.status.filter(|s| s.authenticated == Some(true));
        Ok(status.and_then(|status| status.user))
    }
}

fn identity(user: UserInfo) -> Identity {
    let extra = user.extra.into_iter().flatten();
    Identity {
        name: user.username.unwrap_or_default(),
        uid: user.uid.unwrap_or_default(),
        groups: user.groups.unwrap_or_default(),
        extra: (extra.map(|(key, values)| (key, IdentityValues { values }))).collect(),
    }
}

pub(crate) async fn may_create_pods(
    client: &Client,
    user: &Identity,
    namespace: &str,
) -> kube::Result<SubjectAccessReviewStatus> {
    let asked = ReviewRequest {
        verb: "create".into(),
        namespace: namespace.into(),
        ..ReviewRequest::default()
    };
    may(client, user.clone(), asked).await
}

async fn may(
    client: &Client,
    user: Identity,
    asked: ReviewRequest,
) -> kube::Result<SubjectAccessReviewStatus> {
    let (resource, group) = match asked.resource.as_str() {
        "" => ("pods", ""),
        named => named.split_once('.').unwrap_or((named, "")),
    };
    let extra = user.extra.into_iter().map(|(key, it)| (key, it.values));
    let review = SubjectAccessReview {
        spec: SubjectAccessReviewSpec {
            user: Some(user.name),
            uid: Some(user.uid),
            groups: Some(user.groups),
            extra: Some(extra.collect()),
            resource_attributes: Some(ResourceAttributes {
                resource: Some(resource.into()),
                group: Some(group.into()),
                subresource: Some(asked.subresource),
                verb: Some(asked.verb),
                namespace: Some(asked.namespace),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        },
        ..SubjectAccessReview::default()
    };
    let reviews = Api::all(client.clone());
    let review = reviews.create(&PostParams::default(), &review).await?;
    Ok(review.status.unwrap_or_default())
}

#[tonic::async_trait]
impl Access for Reviewer {
    async fn review(
        &self,
        request: Request<ReviewRequest>,
    ) -> Result<Response<ReviewResponse>, Status> {
        require_peer(&request, &[Service::Queue])?;
        let asked = request.into_inner();
        let failed =
            |error| Status::unavailable(format!("cannot ask the API server: {}", explain(&error)));
        let user = match asked.identity.clone() {
            None => self
                .holder(asked.token.clone())
                .await
                .map_err(failed)?
                .map(identity),
            vouched_for => vouched_for,
        };
        let Some(user) = user else {
            return Ok(Response::new(ReviewResponse::default()));
        };
        let status = may(&self.0, user.clone(), asked).await;
        Ok(Response::new(ReviewResponse {
            authenticated: true,
            allowed: status.map_err(failed)?.allowed,
            user: user.name.clone(),
            identity: Some(user),
        }))
    }
}
