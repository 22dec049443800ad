//! AdmissionReview over HTTP.

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError, Json, Router,
    error_handling::HandleErrorLayer,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation},
};
use sluice_model::Resources;
use tokio::sync::watch;
use tower::{ServiceBuilder, limit::GlobalConcurrencyLimitLayer};

use crate::{
    Config,
    claims::Claims,
    decide::{self, Facts, Kind, Request},
    resize::Resizes,
    telemetry::{self, Reviewing},
};

/// A review holds two objects, and the API server takes none larger than 3 MiB.
const LARGEST_BODY: usize = 8 << 20;
/// Above the 600 requests that an API server runs at once by default.
const MOST_REVIEWS: usize = 1024;
/// Just inside the `timeoutSeconds` of the rules.
const DEADLINE: Duration = Duration::from_secs(9);

type Review = AdmissionReview<DynamicObject>;

pub(crate) struct Admission {
    pub(crate) config: Config,
    pub(crate) claims: Claims,
    pub(crate) resizes: Resizes,
    pub(crate) largest_node: watch::Receiver<Option<Resources>>,
}

pub(crate) fn router(admission: Admission) -> Router {
    let unavailable = async |error: BoxError| {
        telemetry::unanswered();
        (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    };
    let limits = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(unavailable))
        .load_shed()
        .layer(GlobalConcurrencyLimitLayer::new(MOST_REVIEWS))
        .timeout(DEADLINE)
        .layer(DefaultBodyLimit::max(LARGEST_BODY));
    Router::new()
        .route("/admit", post(admit))
        .layer(limits)
        .with_state(Arc::new(admission))
}

async fn admit(
    State(admission): State<Arc<Admission>>,
    Json(review): Json<Review>,
) -> Json<Review> {
    let response = match review.try_into() {
        Ok(request) => admission.answer(request).await,
        Err(_) => AdmissionResponse::invalid("the AdmissionReview has no request"),
    };
    Json(response.into_review())
}

impl Admission {
    async fn answer(&self, review: AdmissionRequest<DynamicObject>) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(&review);
        let Some(request) = request(&review, &self.config) else {
            return response;
        };
        let reviewing = Reviewing::begin(&review, &request, &self.config);
        if let Some(old) = request.old.filter(|_| is_resize(&review)) {
            let refusal = self.resizes.refusal(request.object, old).await;
            reviewing.end(refusal.is_none());
            return match refusal {
                Some(refusal) => response.deny(refusal),
                None => response,
            };
        }
        let namespace = review.namespace.as_deref().unwrap_or_default();
        let claims = request.volume_claims();
        let claims_are_bound = self.claims.are_bound(namespace, &claims).await;
        let largest_node = self.largest_node.borrow().clone();
        let facts = Facts {
            claims_are_bound,
            largest_node,
            trace: reviewing.trace(),
        };
        let decision = decide::decide(&request, &facts, &self.config);
        reviewing.end(decision.is_ok());
        match decision {
            Ok(admitted) => {
                response.warnings = Some(admitted.warnings).filter(|all| !all.is_empty());
                if admitted.patch.is_empty() {
                    return response;
                }
                let patched = response.clone().with_patch(admitted.patch);
                patched.unwrap_or_else(|error| response.deny(error))
            }
            Err(refusal) => {
                let (kind, name) = (request.kind.as_str(), &review.name);
                tracing::debug!(kind, namespace, name, %refusal, "refused");
                response.deny(refusal)
            }
        }
    }
}

fn is_resize(review: &AdmissionRequest<DynamicObject>) -> bool {
    review.sub_resource.as_deref() == Some("resize")
}

/// Nothing, for whatever is none of Sluice's business.
fn request<'a>(
    review: &'a AdmissionRequest<DynamicObject>,
    config: &Config,
) -> Option<Request<'a>> {
    if review.sub_resource.as_ref().is_some_and(|s| !s.is_empty()) && !is_resize(review) {
        return None;
    }
    Some(Request {
        kind: Kind::named(&review.kind.group, &review.kind.kind, config)?,
        user: &review.user_info,
        object: review.object.as_ref()?,
        old: match review.operation {
            Operation::Create => None,
            Operation::Update => review.old_object.as_ref(),
            Operation::Delete | Operation::Connect => return None,
        },
    })
}

#[cfg(test)]
mod tests {
    use axum::{
        body::{Body, to_bytes},
        http,
    };
    use serde_json::{Value, json};
    use sluice_runtime::{Channel, Service};
    use tower::{ServiceExt, service_fn};

    use super::*;

    /// Asks a webhook whose API server cannot be reached.
    async fn send(body: String) -> http::Response<Body> {
        let unreachable = service_fn(async |_| Err::<http::Response<Body>, _>("no route"));
        let client = kube::Client::new(unreachable, "default");
        // It connects when it is first used, which is never.
        let queue = tonic::transport::Channel::from_static("http://127.0.0.1:1").connect_lazy();
        let queue = Channel::new(queue, Service::Webhook, Service::Queue);
        let webhook = router(Admission {
            config: Config::default(),
            claims: Claims(client.clone()),
            resizes: Resizes { queue, client },
            largest_node: watch::channel(None).1,
        });
        let request = http::Request::post("/admit").header("content-type", "application/json");
        webhook.oneshot(request.body(body).unwrap()).await.unwrap()
    }

    #[tokio::test]
    async fn a_pod_whose_claim_cannot_be_looked_up_is_gated() {
        let volumes = json!([{"persistentVolumeClaim": {"claimName": "data"}}]);
        let mut pod = json!({"metadata": {}, "spec": {"volumes": volumes}});
        let review = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
            "request": {
                "uid": "7", "operation": "CREATE", "namespace": "a", "userInfo": {}, "object": pod,
                "kind": {"group": "", "version": "v1", "kind": "Pod"},
                "resource": {"group": "", "version": "v1", "resource": "pods"},
            },
        });
        let body = to_bytes(send(review.to_string()).await.into_body(), usize::MAX).await;
        let answer: Review = serde_json::from_slice(&body.unwrap()).unwrap();
        let patch = answer.response.unwrap().patch.unwrap();
        let patch: json_patch::Patch = serde_json::from_slice(&patch).unwrap();
        json_patch::patch(&mut pod, &patch).unwrap();
        let gates: &Value = &pod["spec"]["schedulingGates"];
        assert_eq!(*gates, json!([{"name": "sluice.dev/queue"}]));
    }

    #[tokio::test]
    async fn malformed_and_oversized_bodies_are_refused() {
        assert_eq!(send("{".into()).await.status(), StatusCode::BAD_REQUEST);
        let oversized = send(" ".repeat(LARGEST_BODY + 1)).await;
        assert_eq!(oversized.status(), StatusCode::PAYLOAD_TOO_LARGE);
    }
}
