//! Opens a channel's connections, each with the TLS files of that moment.

use std::time::Duration;

use http::Uri;
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tower::ServiceExt;

use crate::{Cause, Service, tls::Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A frozen replica still accepts connections, so each try that lands on it delays a failover by this.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn connect(
    tls: Tls,
    peer: Service,
    uri: Uri,
) -> Result<TokioIo<TlsStream<TcpStream>>, Cause> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let stream = tcp.oneshot(uri).await?.into_inner();
    let name = ServerName::try_from(peer.dns_name())?;
    let handshake = TlsConnector::from(tls.client()).connect(name, stream);
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await;
    let stream = stream.map_err(|_| "the TLS handshake timed out")??;
    Ok(TokioIo::new(stream))
}
