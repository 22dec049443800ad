//! Deadlines and limits on gRPC calls.
//!
//! Both last only until a call begins its response, so a stream is neither cut nor counted.

use std::{convert::Infallible, time::Duration};

use http::{Request, Response};
use tonic::{Status, body::Body};
use tower::{
    BoxError, Service, ServiceBuilder, ServiceExt, service_fn, timeout::error::Elapsed,
    util::BoxCloneService,
};

use crate::identity::Caller;

const DEADLINE: Duration = Duration::from_secs(30);
const MOST_CALLS: usize = 1024;

/// Sluice's services have an allowance of their own, which public callers cannot use up.
pub(crate) fn limited<S>(inner: S) -> BoxCloneService<Request<Body>, Response<Body>, Infallible>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let lane = || {
        ServiceBuilder::new()
            .load_shed()
            .concurrency_limit(MOST_CALLS)
            .timeout(DEADLINE)
            .service(inner.clone())
    };
    let (peers, public) = (lane(), lane());
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        let lane = match request.extensions().get() {
            Some(Caller(Some(_))) => peers.clone(),
            _ => public.clone(),
        };
        async move { Ok(lane.oneshot(request).await.unwrap_or_else(refusal)) }
    }))
}

fn refusal(error: BoxError) -> Response<Body> {
    let status = if error.is::<Elapsed>() {
        Status::deadline_exceeded(format!("no answer within {DEADLINE:?}"))
    } else {
        Status::resource_exhausted(format!("{MOST_CALLS} calls are in progress; try again"))
    };
    status.into_http()
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use tonic::Code;

    use super::*;
    use crate::Peer;

    #[tokio::test]
    async fn a_flood_of_public_calls_is_shed_and_leaves_room_for_peers() {
        let service = limited(service_fn(|request: Request<Body>| async move {
            if request.uri() == "/slow" {
                std::future::pending::<()>().await;
            }
            Ok(Status::ok("").into_http())
        }));
        let call = |path: &str, peer: Option<Peer>| {
            let request = Request::post(path).extension(Caller(peer));
            let request = request.body(Body::empty()).unwrap();
            Box::pin(tokio::task::unconstrained(service.clone().oneshot(request)))
        };
        let code = async |peer| {
            let response = call("/quick", peer).await.unwrap();
            Status::from_header_map(response.headers()).unwrap().code()
        };
        let mut flood: Vec<_> = (0..MOST_CALLS).map(|_| call("/slow", None)).collect();
        for call in &mut flood {
            let progress = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            assert!(progress.is_pending());
        }

        let issued = rcgen::generate_simple_self_signed(["controller.sluice.internal".into()]);
        let controller = Peer::named_in(issued.unwrap().cert.der());
        assert_eq!(code(None).await, Code::ResourceExhausted);
        assert_eq!(code(controller).await, Code::Ok);
        flood.pop();
        assert_eq!(code(None).await, Code::Ok);
    }
}
