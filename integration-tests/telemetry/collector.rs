//! An OTLP receiver that keeps what it is sent.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value},
};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) service: String,
    pub(super) name: String,
    pub(super) trace_id: u128,
    pub(super) id: u64,
    pub(super) parent: Option<u64>,
    pub(super) attributes: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Collector {
    pub(super) address: SocketAddr,
    spans: Arc<Mutex<Vec<Span>>>,
}

impl Collector {
    pub(super) fn start() -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let collector = Self {
            address: incoming.local_addr().unwrap(),
            spans: Arc::default(),
        };
        let service = TraceServiceServer::new(collector.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        collector
    }

    pub(super) fn spans(&self) -> Vec<Span> {
        self.spans.lock().unwrap().clone()
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let resource = as_text(batch.resource.unwrap().attributes);
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                assert!(span.events.is_empty(), "logs must stay out of spans");
                self.spans.lock().unwrap().push(Span {
                    service: resource["service.name"].clone(),
                    name: span.name,
                    trace_id: u128::from_be_bytes(span.trace_id.try_into().unwrap()),
                    id: u64::from_be_bytes(span.span_id.try_into().unwrap()),
                    parent: span.parent_span_id.try_into().ok().map(u64::from_be_bytes),
                    attributes: as_text(span.attributes),
                });
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn as_text(attributes: Vec<KeyValue>) -> BTreeMap<String, String> {
    let text = |pair: KeyValue| match pair.value.and_then(|any| any.value) {
        Some(Value::StringValue(text)) => (pair.key, text),
        other => (pair.key, format!("{other:?}")),
    };
    attributes.into_iter().map(text).collect()
}
