//! Serving and dialling, as one service.

use std::{net::SocketAddr, time::Duration};

use http::{Uri, uri::Authority};
use tokio_util::sync::CancellationToken;
use tonic::{
    service::Routes,
    transport::{Endpoint, Server},
};
use tonic_health::ServingStatus;

use crate::{
    Cause, Error, Service, TlsConfig,
    calls::measured,
    connector::connect,
    limits::limited,
    listener::Listener,
    tls::{Tls, install_provider},
    versions::{self, Channel},
};

/// Together these notice a frozen peer within 8 s.
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long calls in progress may go on once the service is told to stop.
const DRAIN: Duration = Duration::from_secs(5);
const MOST_STREAMS_PER_CONNECTION: u32 = 256;
/// Leaves descriptors for peers and Postgres under the common limit of 1,024.
const MOST_PUBLIC_CONNECTIONS: usize = 512;
/// An API server opens a connection for each review in progress.
const MOST_HTTPS_CONNECTIONS: usize = 4096;

/// A service's TLS identity and its signal to stop.
#[derive(Clone)]
pub struct Context {
    service: Service,
    tls: Option<Tls>,
    shutdown: CancellationToken,
}

impl Context {
    pub fn new(service: Service, tls: &TlsConfig) -> Result<Self, Error> {
        install_provider();
        let tls = match service {
            // It talks only to Postgres and browsers.
            Service::Dashboard => None,
            _ => Some(Tls::start(service, tls)?),
        };
        Ok(Self {
            service,
            tls,
            shutdown: CancellationToken::new(),
        })
    }

    fn tls(&self) -> Result<&Tls, Error> {
        self.tls.as_ref().ok_or(Error::UseTls(self.service))
    }

    pub(crate) fn export_metrics(&self) {
        self.tls.iter().for_each(Tls::export_metrics);
    }

    /// Under [`crate::run`], cancelled by SIGTERM or SIGINT. Streams must end on it.
    pub fn shutdown(&self) -> &CancellationToken {
        &self.shutdown
    }

    /// Serves `routes` and the health service over mutual TLS, until shutdown.
    pub async fn serve(&self, listen: SocketAddr, routes: Routes) -> Result<(), Error> {
        self.serve_on(self.listen(listen).await?, routes).await
    }

    async fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        Listener::bind(address, self.tls()?.grpc(), MOST_PUBLIC_CONNECTIONS).await
    }

    async fn serve_on(&self, listener: Listener, routes: Routes) -> Result<(), Error> {
        let (mut health, health_service) = tonic_health::server::health_reporter();
        let names = health_names(self.service);
        for name in names {
            health
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }
        let stopping = async {
            self.shutdown.cancelled().await;
            for name in names {
                let status = ServingStatus::NotServing;
                health.set_service_status(name, status).await;
                // Ends the streams that watch it.
                health.clear_service_status(name).await;
            }
        };
        tracing::info!(address = %listener.address(), "serving gRPC");
        let routes = limited(routes.add_service(health_service).prepare());
        let routes = measured(versions::checked(self.service, routes));
        let server = Server::builder()
            .max_concurrent_streams(MOST_STREAMS_PER_CONNECTION)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .serve_with_incoming_shutdown(routes, listener, stopping);
        self.drained(server).await
    }

    /// Serves `router` over TLS to any client, until shutdown. The router brings its own limits.
    pub async fn serve_https(&self, listen: SocketAddr, router: axum::Router) -> Result<(), Error> {
        let listener = Listener::bind(listen, self.tls()?.https(), MOST_HTTPS_CONNECTIONS).await?;
        tracing::info!(address = %listener.address(), "serving HTTPS");
        let stopping = self.shutdown.clone().cancelled_owned();
        let server = axum::serve(listener, router).with_graceful_shutdown(stopping);
        self.drained(server.into_future()).await
    }

    /// Serves `router` until shutdown, to the holders of certificates from another authority, whose
    /// PEM file the setting `key` names. Each request has a [`crate::Holder`] as its `ConnectInfo`.
    pub async fn serve_https_to(
        &self,
        (key, authority): (&'static str, &std::path::Path),
        listen: SocketAddr,
        router: axum::Router,
    ) -> Result<(), Error> {
        let tls = self.tls()?.https_to(key, authority)?;
        let listener = Listener::bind(listen, tls, MOST_PUBLIC_CONNECTIONS).await?;
        tracing::info!(address = %listener.address(), "serving HTTPS");
        let stopping = self.shutdown.clone().cancelled_owned();
        let routes = router.into_make_service_with_connect_info::<crate::Holder>();
        let server = axum::serve(listener, routes).with_graceful_shutdown(stopping);
        self.drained(server.into_future()).await
    }

    async fn drained<E: Into<Cause>>(
        &self,
        server: impl Future<Output = Result<(), E>>,
    ) -> Result<(), Error> {
        let out_of_time = async {
            self.shutdown.cancelled().await;
            tokio::time::sleep(DRAIN).await;
        };
        tokio::select! {
            result = server => result.map_err(|error| Error::Serve(error.into())),
            () = out_of_time => {
                tracing::warn!("stopping with calls still in progress");
                Ok(())
            }
        }
    }

    /// A channel to `host:port`, which must prove to be `peer`. It connects when used, and again
    /// after a failure.
    pub fn dial(&self, address: &str, peer: Service) -> Result<Channel, Error> {
        let is_whole = |parsed: Authority| parsed.port().is_some() && !parsed.host().is_empty();
        let uri = |scheme| {
            let uri = format!("{scheme}://{address}").parse::<Uri>().ok();
            let uri = uri.filter(|_| address.parse().is_ok_and(is_whole));
            uri.ok_or_else(|| Error::ParseAddress {
                peer,
                address: address.to_owned(),
            })
        };
        // Told of `https`, tonic would add a layer of TLS whose certificates never change.
        let endpoint = Endpoint::from(uri("http")?).origin(uri("https")?);
        let tls = self.tls()?.clone();
        let connector = tower::service_fn(move |uri| connect(tls.clone(), peer, uri));
        let channel = endpoint
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(connector);
        Ok(Channel::new(channel, self.service, peer))
    }
}

/// What a health check may ask about. The empty name is the whole process.
fn health_names(service: Service) -> &'static [&'static str] {
    match service {
        Service::Webhook | Service::Training | Service::Dashboard => &[""],
        Service::Controller => &["", "sluice.internal.Access"],
        Service::Queue => &["", "sluice.v1.Queue", "sluice.internal.Pools"],
        Service::SlurmBridge => &["", "sluice.internal.SlurmBridge"],
        Service::Matcher => &["", "sluice.internal.Matcher"],
    }
}

#[cfg(test)]
mod tests;
