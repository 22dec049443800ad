//! Accepts TLS connections so that no client can keep the others out.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::Stream;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::Connected;

use crate::{
    Cause, Error, Peer,
    identity::Caller,
    tls::{HANDSHAKE_TIMEOUT, Serving},
};

/// Past this the oldest is dropped, so that silent clients cannot block a prompt one.
const MOST_HANDSHAKES: usize = 256;

/// Closes its socket when dropped.
pub(crate) struct Listener {
    address: SocketAddr,
    connections: mpsc::Receiver<(Connection, SocketAddr)>,
    _accepting: AbortOnDropHandle<()>,
}

impl Listener {
    /// Clients that are not Sluice's services may hold `most_strangers` connections between them.
    pub(crate) async fn bind(
        address: SocketAddr,
        tls: Serving,
        most_strangers: usize,
    ) -> Result<Self, Error> {
        let failed = |source| Error::Listen { address, source };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        let (ready, connections) = mpsc::channel(MOST_HANDSHAKES);
        let greeter = Greeter {
            tls,
            strangers: Arc::new(Semaphore::new(most_strangers)),
            ready,
        };
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            connections,
            _accepting: AbortOnDropHandle::new(tokio::spawn(accept(socket, greeter))),
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

async fn accept(socket: TcpListener, greeter: Greeter) {
    let mut handshakes = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        match socket.accept().await {
            Ok((stream, client)) => {
                handshakes.retain(|handshake| !handshake.is_finished());
                if handshakes.len() >= MOST_HANDSHAKES {
                    handshakes.pop_front();
                }
                let handshake = tokio::spawn(greeter.clone().greet(stream, client));
                handshakes.push_back(AbortOnDropHandle::new(handshake));
            }
            Err(error) => {
                // Most likely file descriptors have run out, and trying at once would spin.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

#[derive(Clone)]
struct Greeter {
    tls: Serving,
    strangers: Arc<Semaphore>,
    ready: mpsc::Sender<(Connection, SocketAddr)>,
}

impl Greeter {
    async fn greet(self, stream: TcpStream, client: SocketAddr) {
        match self.shake_hands(stream).await {
            // Sending fails only once the server has stopped.
            Ok(connection) => drop(self.ready.send((connection, client)).await),
            Err(error) => tracing::debug!(%client, %error, "refused a connection"),
        }
    }

    async fn shake_hands(&self, stream: TcpStream) -> Result<Connection, Cause> {
        stream.set_nodelay(true)?;
        let handshake = TlsAcceptor::from((self.tls)()?).accept(stream);
        let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        let chain = stream.get_ref().1.peer_certificates();
        let peer = chain.and_then(<[_]>::first).and_then(Peer::named_in);
        let take_seat = || Arc::clone(&self.strangers).try_acquire_owned();
        let seat = peer.is_none().then(take_seat).transpose();
        Ok(Connection {
            stream,
            caller: Caller(peer),
            _seat: seat.map_err(|_| "too many connections without a service's certificate")?,
        })
    }
}

impl Stream for Listener {
    type Item = io::Result<Connection>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = self.connections.poll_recv(cx);
        next.map(|next| next.map(|(connection, _)| Ok(connection)))
    }
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        match self.connections.recv().await {
            Some(next) => next,
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

pub(crate) struct Connection {
    stream: TlsStream<TcpStream>,
    caller: Caller,
    _seat: Option<OwnedSemaphorePermit>,
}

impl Connection {
    pub(crate) fn certificate(&self) -> Option<&rustls::pki_types::CertificateDer<'_>> {
        self.stream.get_ref().1.peer_certificates()?.first()
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
