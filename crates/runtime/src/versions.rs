//! Keeps services of unlike versions from talking to each other.
//!
//! The protocol between services may change freely, so each call names its caller's version, and
//! a server refuses any protocol but its own. The refusal is `UNAVAILABLE`, which every caller
//! takes for an outage: it changes nothing, and tries again. The public API, health checks and
//! reflection are exempt.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    pin::Pin,
    sync::{LazyLock, Mutex, PoisonError},
    task::{self, Poll},
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderValue, Request, Response, header::USER_AGENT};
use sluice_model::{Measure, ReasonCode};
use tonic::{Code, Status, body::Body, transport};
use tower::{ServiceExt, service_fn, util::BoxCloneService};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Service, calls::Calls, identity::Caller};

/// The answer to a request with this header has one of them for each pair of unlike versions that
/// the server has lately been part of. `sluice doctor` reads them.
pub const MISMATCH_HEADER: &str = "sluice-mismatch";
/// A server's [`user_agent`], on each answer to another service.
const SERVER_HEADER: &str = "sluice-server";
/// What follows is the name of a public service, or of health or reflection.
const EXEMPT: [&str; 3] = ["/sluice.v1.Queue/", "/sluice.v1.Graphs/", "/grpc."];
/// Callers try again every second or two, so a mismatch that is not seen for this long is over.
const LATELY: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// A hash of all that services say to each other, so that nobody can forget to raise it. Reasons
/// travel as words, which the descriptors do not list.
static PROTOCOL: LazyLock<String> = LazyLock::new(|| {
    let codes = ReasonCode::ALL.iter().map(|code| code.as_str());
    let words = codes.chain(Measure::ALL.iter().map(|measure| measure.as_str()));
    let messages = xxh3_64(sluice_proto::INTERNAL_DESCRIPTORS);
    let hash = words.fold(messages, |hash, word| {
        xxh3_64_with_seed(word.as_bytes(), hash)
    });
    format!("{:08x}", hash >> 32)
});

static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{}+{}", env!("CARGO_PKG_VERSION"), *PROTOCOL));

/// The release's number and then the protocol's hash, as in `0.2.0+5f3a9c01`.
pub(crate) fn version() -> &'static str {
    &VERSION
}

/// How a caller tells another service its version. [`Channel`] sends it.
pub fn user_agent() -> HeaderValue {
    static VALUE: LazyLock<HeaderValue> = LazyLock::new(|| {
        HeaderValue::try_from(format!("sluice/{}", version())).expect("a version is ASCII")
    });
    VALUE.clone()
}

/// The version in a [`user_agent`], to which tonic adds its own.
fn version_in(header: Option<&HeaderValue>) -> Option<&str> {
    let mut products = header?.to_str().ok()?.split_whitespace();
    let version = products.find_map(|product| product.strip_prefix("sluice/"))?;
    Some(&version[..version.len().min(64)])
}

fn has_our_protocol(version: Option<&str>) -> bool {
    let parts = version.and_then(|version| version.rsplit_once('+'));
    parts.is_some_and(|(_, protocol)| protocol == *PROTOCOL)
}

fn is_exempt<B>(request: &Request<B>) -> bool {
    let path = request.uri().path();
    EXEMPT.iter().any(|prefix| path.starts_with(prefix))
}

/// When this process last saw a mismatch, and last logged it.
struct Seen {
    at: Instant,
    logged_at: Instant,
}

/// By their messages.
static MISMATCHES: Mutex<BTreeMap<String, Seen>> = Mutex::new(BTreeMap::new());

/// Logs and remembers that `peer` has another version than `own`, and returns the refusal.
fn refuse(own: Service, peer: Service, peers_version: Option<&str>) -> Response<Body> {
    let theirs = match peers_version {
        Some(version) => format!("is version {version}"),
        None => "is too old to give its version".into(),
    };
    let message = format!(
        "the {peer} {theirs} and the {own} is version {}, so they refuse each other; \
         run the same version of every Sluice service",
        version()
    );
    let now = Instant::now();
    let mut mismatches = MISMATCHES.lock().unwrap_or_else(PoisonError::into_inner);
    mismatches.retain(|_, seen| now - seen.logged_at < LOG_INTERVAL);
    let seen = mismatches.entry(message.clone()).or_insert_with(|| {
        tracing::warn!(problem = message, "versions differ");
        Seen {
            at: now,
            logged_at: now,
        }
    });
    seen.at = now;
    Status::unavailable(message).into_http()
}

fn list_mismatches(headers: &mut HeaderMap) {
    let mismatches = MISMATCHES.lock().unwrap_or_else(PoisonError::into_inner);
    let recent = mismatches.iter().filter(|it| it.1.at.elapsed() < LATELY);
    for message in recent.filter_map(|(message, _)| HeaderValue::try_from(message).ok()) {
        headers.append(MISMATCH_HEADER, message);
    }
}

/// Refuses the calls of any service whose protocol is not ours, whatever method they name. A
/// caller that is no service is left to [`crate::require_peer`].
pub(crate) fn checked(own: Service, inner: Calls) -> Calls {
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        let inner = inner.clone();
        async move {
            let peer = match request.extensions().get() {
                Some(Caller(Some(peer))) if !is_exempt(&request) => peer.service(),
                _ => None,
            };
            let wants_mismatches = request.headers().contains_key(MISMATCH_HEADER);
            let version = version_in(request.headers().get(USER_AGENT));
            let mut response = match peer {
                Some(peer) if !has_our_protocol(version) => refuse(own, peer, version),
                _ => inner.oneshot(request).await?,
            };
            if peer.is_some() {
                response.headers_mut().insert(SERVER_HEADER, user_agent());
            }
            if wants_mismatches {
                list_mismatches(response.headers_mut());
            }
            Ok::<_, Infallible>(response)
        }
    }))
}

/// A connection to another service, which gives our version with each call, and explains a
/// refusal of it. [`crate::Context::dial`] makes one.
#[derive(Clone, Debug)]
pub struct Channel {
    inner: transport::Channel,
    own: Service,
    peer: Service,
}

impl Channel {
    pub fn new(inner: transport::Channel, own: Service, peer: Service) -> Self {
        Self { inner, own, peer }
    }
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = transport::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, transport::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().insert(USER_AGENT, user_agent());
        let (own, peer, is_exempt) = (self.own, self.peer, is_exempt(&request));
        let answering = self.inner.call(request);
        Box::pin(async move {
            let response = answering.await?;
            Ok(match is_exempt {
                true => response,
                false => explained(own, peer, response),
            })
        })
    }
}

/// Replaces the answer of a server whose protocol is not ours.
fn explained(own: Service, peer: Service, response: Response<Body>) -> Response<Body> {
    let version = version_in(response.headers().get(SERVER_HEADER));
    let status = response.headers().get(Status::GRPC_STATUS);
    let code = status.map(|code| Code::from_bytes(code.as_bytes()));
    let is_unlike = match version {
        Some(_) => !has_our_protocol(version),
        // A server that gives no version has none of our methods either.
        None => code == Some(Code::Unimplemented),
    };
    match is_unlike {
        true => refuse(own, peer, version),
        false => response,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Peer;

    const SYNC: &str = "/sluice.internal.Pools/Sync";

    /// What a queue, whose every method succeeds, answers.
    async fn ask(caller: &str, path: &str, headers: &[(&str, &str)]) -> Status {
        let names = [format!("{caller}.sluice.internal")];
        let issued = rcgen::generate_simple_self_signed(names).unwrap();
        let mut request = Request::post(path).extension(Caller(Peer::named_in(issued.cert.der())));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let methods = service_fn(async |_| Ok(Status::ok("").into_http()));
        let queue = checked(Service::Queue, BoxCloneService::new(methods));
        let response = queue.oneshot(request.body(Body::empty()).unwrap()).await;
        Status::from_header_map(response.unwrap().headers()).unwrap()
    }

    #[tokio::test]
    async fn another_protocol_is_refused_as_an_outage_with_both_versions() {
        let agent = [("user-agent", "sluice/9.0.0+00000000 tonic/0.14")];
        let refusal = ask("controller", SYNC, &agent).await;
        assert_eq!(refusal.code(), Code::Unavailable);
        let expected = format!(
            "the controller is version 9.0.0+00000000 and the queue is version {}, so they refuse \
             each other; run the same version of every Sluice service",
            version()
        );
        assert_eq!(refusal.message(), expected);

        let asking = [(MISMATCH_HEADER, "")];
        let answer = ask("nobody", "/sluice.v1.Queue/ListPools", &asking).await;
        let mut listed = answer.metadata().get_all(MISMATCH_HEADER).iter();
        assert!(listed.any(|mismatch| *mismatch == *expected));
    }

    #[tokio::test]
    async fn a_caller_that_gives_no_version_is_refused_whatever_it_calls() {
        for path in ["/sluice.v1.Pools/Sync", "/sluice.v1.Access/Review", SYNC] {
            let refusal = ask("webhook", path, &[("user-agent", "tonic/0.14")]).await;
            assert_eq!(refusal.code(), Code::Unavailable);
            assert!(refusal.message().starts_with("the webhook is too old"));
        }
    }

    #[tokio::test]
    async fn only_the_protocol_must_match_and_only_between_services() {
        let patched = format!("sluice/0.0.7+{} tonic/0.14", *PROTOCOL);
        let answer = ask("controller", SYNC, &[("user-agent", &patched)]).await;
        assert_eq!(answer.code(), Code::Ok);
        assert_eq!(ask("nobody", SYNC, &[]).await.code(), Code::Ok);
        let public = crate::calls::methods(sluice_proto::PUBLIC_DESCRIPTORS);
        for method in public.chain(["grpc.health.v1.Health/Check".into()]) {
            let answer = ask("controller", &format!("/{method}"), &[]).await;
            assert_eq!(answer.code(), Code::Ok, "{method}");
        }
    }

    #[test]
    fn a_caller_explains_only_the_answers_of_another_version() {
        let heard = |server: Option<HeaderValue>, code| {
            let mut response = Status::new(code, "").into_http();
            if let Some(server) = server {
                response.headers_mut().insert(SERVER_HEADER, server);
            }
            let response = explained(Service::Queue, Service::Matcher, response);
            Status::from_header_map(response.headers()).unwrap()
        };
        let old = heard(None, Code::Unimplemented);
        assert_eq!(old.code(), Code::Unavailable);
        assert!(old.message().starts_with("the matcher is too old"));
        let later = HeaderValue::from_static("sluice/9.0.0+00000000");
        let later = heard(Some(later), Code::Unavailable);
        assert!(later.message().starts_with("the matcher is version 9.0.0"));
        let same = heard(Some(user_agent()), Code::Unimplemented);
        assert_eq!(same.code(), Code::Unimplemented);
    }
}
