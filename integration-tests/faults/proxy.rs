//! Loopback TCP proxies that stand in for Services, and can fail as a network does.

use std::{
    borrow::Cow,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

/// Counts, since faults overlap.
#[derive(Default)]
pub(super) struct Trouble {
    pub(super) cuts: i32,
    pub(super) stalls: i32,
}

pub(super) struct Proxy {
    pub(super) address: SocketAddr,
    pub(super) trouble: watch::Sender<Trouble>,
    _listener: JoinSet<()>,
}

impl Proxy {
    /// Takes backends in turn, and passes over the dead. A frozen one keeps its turn, as it does in a
    /// Service until its probes have failed.
    pub(super) async fn start(mut backends: Vec<SocketAddr>, tap: Option<Arc<ApiTap>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (trouble, troubles) = watch::channel(Trouble::default());
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                backends.rotate_left(1);
                let relay = relay(client, backends.clone(), troubles.clone(), tap.clone());
                connections.spawn(relay);
                while connections.try_join_next().is_some() {}
            }
        });
        Self {
            address,
            trouble,
            _listener: task,
        }
    }
}

async fn relay(
    mut client: TcpStream,
    backends: Vec<SocketAddr>,
    mut trouble: watch::Receiver<Trouble>,
    tap: Option<Arc<ApiTap>>,
) -> io::Result<()> {
    let (outward, inward) = (trouble.clone(), trouble.clone());
    let carry = async {
        let mut server = TcpStream::connect(&backends[..]).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::try_join!(
            pump(from_client, to_server, outward, |it| tap
                .as_ref()?
                .see_request(it)),
            pump(from_server, to_client, inward, |it| tap
                .as_ref()?
                .see_answer(it)),
        )
    };
    tokio::select! {
        biased;
        _ = trouble.wait_for(|it| it.cuts > 0) => Ok(()),
        carried = carry => carried.map(drop),
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut trouble: watch::Receiver<Trouble>,
    change: impl Fn(&[u8]) -> Option<String>,
) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await?;
        drop(trouble.wait_for(|it| it.stalls == 0).await);
        if length == 0 {
            return to.shutdown().await;
        }
        let bytes = &buffer[..length];
        let changed = change(bytes);
        to.write_all(changed.as_ref().map_or(bytes, String::as_bytes))
            .await?;
    }
}

/// Reads the controllers' plain HTTP on its way to the API server and back.
///
/// An API server forgets history only after minutes, or by a restart that would put a gap in the
/// checker's history too. So a watch that is to expire is turned into one that the server has never
/// been able to serve: of a custom resource, from before it was defined. The 410 is the server's own.
#[derive(Default)]
pub(super) struct ApiTap {
    /// Watches from before this version expire.
    pub(super) oldest_version: AtomicU64,
    pub(super) expiries: AtomicU64,
    pub(super) binds: AtomicU64,
    /// While this is set, every answer from the first bind on is lost.
    pub(super) loses_answers: AtomicBool,
}

fn head(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(4096)])
}

impl ApiTap {
    fn see_answer(&self, bytes: &[u8]) -> Option<String> {
        if head(bytes).contains("too old resource version") {
            self.expiries.fetch_add(1, Relaxed);
        }
        (self.loses_answers.load(Relaxed) && self.binds.load(Relaxed) > 0).then(String::new)
    }

    fn see_request(&self, bytes: &[u8]) -> Option<String> {
        let text = head(bytes);
        let (request, rest) = text.split_once(" HTTP/1.1\r\n")?;
        if request.starts_with("POST ") && request.contains("/binding") {
            self.binds.fetch_add(1, Relaxed);
        }
        let mut parameters = request.split(['?', '&']);
        let version = parameters.find_map(|it| it.strip_prefix("resourceVersion="))?;
        let expired = 1..self.oldest_version.load(Relaxed);
        (request.contains("watch=true") && expired.contains(&version.parse().ok()?)).then(|| {
            let target = "/apis/sluice.dev/v1alpha1/queues?watch=true&resourceVersion=1";
            format!("GET {target} HTTP/1.1\r\n{rest}")
        })
    }
}
