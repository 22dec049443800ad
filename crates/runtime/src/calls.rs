//! Metrics of gRPC calls. Like their limits, they end where a call begins its response.

use std::{collections::HashSet, convert::Infallible, sync::LazyLock, time::Instant};

use http::{Request, Response};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::{Code, Status, body::Body};
use tower::{ServiceExt, service_fn, util::BoxCloneService};

use crate::metrics::{self, Counters, Latencies};

pub(crate) type Calls = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

static CALLS: LazyLock<Counters<2>> =
    LazyLock::new(|| metrics::counters("sluice_grpc_calls", "gRPC calls answered"));
static LATENCY: LazyLock<Latencies<1>> = LazyLock::new(|| {
    let help = "Time for a gRPC call to begin its answer";
    metrics::latencies("sluice_grpc_call_duration_seconds", help)
});

static METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let descriptors = [
        sluice_proto::PUBLIC_DESCRIPTORS,
        sluice_proto::INTERNAL_DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
    ];
    descriptors.into_iter().flat_map(methods).collect()
});

/// The methods of an encoded `FileDescriptorSet`, each as `package.Service/Method`.
pub(crate) fn methods(descriptors: &[u8]) -> impl Iterator<Item = String> + use<> {
    let mut methods = Vec::new();
    for file in FileDescriptorSet::decode(descriptors)
        .unwrap_or_default()
        .file
    {
        for service in &file.service {
            let prefix = format!("{}.{}", file.package(), service.name());
            let names = service.method.iter().map(|method| method.name());
            methods.extend(names.map(|name| format!("{prefix}/{name}")));
        }
    }
    methods.into_iter()
}

pub(crate) fn measured(inner: Calls) -> Calls {
    LazyLock::force(&METHODS);
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        let known = METHODS.get(request.uri().path().trim_start_matches('/'));
        let call = Call {
            method: known.map_or("other", String::as_str),
            began: Instant::now(),
            code: Code::Cancelled,
        };
        let answering = inner.clone().oneshot(request);
        async move {
            let response = answering.await?;
            call.answered(&response);
            Ok(response)
        }
    }))
}

/// Counts itself when dropped, so that a call whose caller gave up is counted too.
struct Call {
    method: &'static str,
    began: Instant,
    code: Code,
}

impl Call {
    fn answered(mut self, response: &Response<Body>) {
        // A refusal is in the headers. Success is told only after the body.
        let status = response.headers().get(Status::GRPC_STATUS);
        self.code = status.map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let method = ("method", self.method);
        let code = ("code", name(self.code));
        CALLS.get_or_create(&[method, code]).inc();
        let seconds = self.began.elapsed().as_secs_f64();
        LATENCY.get_or_create(&[method]).observe(seconds);
    }
}

fn name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_unknown_path_makes_no_label_whatever_it_is_answered() {
        let refusing = service_fn(async |_| Ok(Status::data_loss("").into_http()));
        let service = measured(BoxCloneService::new(refusing));
        for path in ["/sluice.v1.Queue/GetJob", "/sluice.v1.Queue/Made", "/Up"] {
            let request = Request::post(path).body(Body::empty()).unwrap();
            service.clone().oneshot(request).await.unwrap();
        }
        let text = metrics::text().unwrap();
        for counted in [
            r#"{method="sluice.v1.Queue/GetJob",code="DATA_LOSS"} 1"#,
            r#"{method="other",code="DATA_LOSS"} 2"#,
        ] {
            assert!(text.contains(counted), "{text}");
        }
        assert!(!text.contains("Made"), "{text}");
    }
}
