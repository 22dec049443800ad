//! Tells the queue who a caller is, and what they may do.

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use sluice_proto::v1::{ReviewRequest, ReviewResponse, access_server::Access};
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

    async fn may(&self, user: UserInfo, asked: ReviewRequest) -> kube::Result<bool> {
        let (resource, group) = match asked.resource.as_str() {
            "" => ("pods", ""),
            named => named.split_once('.').unwrap_or((named, "")),
        };
        let review = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: user.username,
                uid: user.uid,
                groups: user.groups,
                extra: user.extra,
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
        let reviews = Api::all(self.0.clone());
        let review = reviews.create(&PostParams::default(), &review).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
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
        let Some(user) = self.holder(asked.token.clone()).await.map_err(failed)? else {
            return Ok(Response::new(ReviewResponse::default()));
        };
        let name = user.username.clone().unwrap_or_default();
        let allowed = self.may(user, asked).await;
        Ok(Response::new(ReviewResponse {
            authenticated: true,
            allowed: allowed.map_err(failed)?,
            user: name,
            identity: None,
        }))
    }
}
