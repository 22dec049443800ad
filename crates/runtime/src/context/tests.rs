use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use sluice_proto::internal::{GetLargestNodeRequest, pools_client::PoolsClient};
use tokio::task::JoinHandle;
use tonic::transport::{Certificate, ClientTlsConfig};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::*;
use crate::Layers;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn context(&self, service: Service, named: Service, trusted: &Self) -> Result<Context, Error> {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([named.dns_name()]).unwrap();
        let cert = params.signed_by(&key, &self.0).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let mut layers = Layers::default();
        let files = [
            ("ca", trusted.0.pem()),
            ("cert", cert.pem()),
            ("key", key.serialize_pem()),
        ];
        for (name, pem) in files {
            let path = directory.path().join(name);
            std::fs::write(&path, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
            layers.set("test", name, path.to_str().unwrap()).unwrap();
        }
        Context::new(service, &layers.build().unwrap())
    }

    fn own(&self, service: Service) -> Context {
        self.context(service, service, self).unwrap()
    }

    fn dial_anonymously(&self, address: &str, peer: Service) -> Channel {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.0.pem()));
        let endpoint = Endpoint::from_shared(format!("https://{address}")).unwrap();
        let endpoint = endpoint.tls_config(tls.domain_name(peer.dns_name()));
        Channel::new(endpoint.unwrap().connect_lazy(), Service::Queue, peer)
    }
}

async fn start(context: &Context) -> (String, JoinHandle<Result<(), Error>>) {
    let listener = context.listen(([127, 0, 0, 1], 0).into()).await.unwrap();
    let address = listener.address().to_string();
    let context = context.clone();
    let serving = async move { context.serve_on(listener, Routes::default()).await };
    (address, tokio::spawn(serving))
}

async fn answers(channel: Channel) -> bool {
    let mut health = HealthClient::new(channel);
    health.check(HealthCheckRequest::default()).await.is_ok()
}

#[tokio::test]
async fn both_ends_must_prove_who_they_are() {
    let authority = Authority::new();
    let (matcher, _serving) = start(&authority.own(Service::Matcher)).await;
    let queue = authority.own(Service::Queue);
    let foreign = Authority::new().context(Service::Queue, Service::Queue, &authority);

    assert!(answers(queue.dial(&matcher, Service::Matcher).unwrap()).await);
    assert!(!answers(queue.dial(&matcher, Service::Controller).unwrap()).await);
    assert!(!answers(foreign.unwrap().dial(&matcher, Service::Matcher).unwrap()).await);
    assert!(!answers(authority.dial_anonymously(&matcher, Service::Matcher)).await);
}

#[tokio::test]
async fn a_dialled_channel_and_its_server_agree_on_their_version() {
    let authority = Authority::new();
    let (address, _serving) = start(&authority.own(Service::Queue)).await;
    let channel = authority
        .own(Service::Webhook)
        .dial(&address, Service::Queue);
    let mut pools = PoolsClient::new(channel.unwrap());
    // This queue has no methods. Had either end found a mismatch, the code would be `Unavailable`.
    let answer = pools.get_largest_node(GetLargestNodeRequest {}).await;
    assert_eq!(answer.unwrap_err().code(), tonic::Code::Unimplemented);
}

#[tokio::test]
async fn the_queue_takes_clients_without_a_certificate() {
    let authority = Authority::new();
    let (queue, _serving) = start(&authority.own(Service::Queue)).await;
    assert!(answers(authority.dial_anonymously(&queue, Service::Queue)).await);
}

#[tokio::test]
async fn watchers_of_health_hear_of_a_stop_and_do_not_delay_it() {
    let queue = Authority::new().own(Service::Queue);
    let (address, serving) = start(&queue).await;
    let mut health = HealthClient::new(queue.dial(&address, Service::Queue).unwrap());
    let watch = health.watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    let mut next = async || watch.message().await.unwrap().map(|news| news.status());

    assert_eq!(next().await, Some(ServingStatus::Serving.into()));
    queue.shutdown().cancel();
    assert_eq!(next().await, Some(ServingStatus::NotServing.into()));
    assert_eq!(next().await, None);
    serving.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_wrong_certificate_or_address_is_refused_at_once() {
    let authority = Authority::new();
    let misnamed = authority.context(Service::Queue, Service::Matcher, &authority);
    let told = misnamed.err().unwrap().to_string();
    assert_eq!(
        told,
        "tls.cert must have the DNS name queue.sluice.internal"
    );
    for address in ["", "queue", ":7400", "https://queue:7400", "queue:99999"] {
        let refusal = authority
            .own(Service::Webhook)
            .dial(address, Service::Queue);
        assert!(
            matches!(refusal, Err(Error::ParseAddress { .. })),
            "{address}"
        );
    }
}
