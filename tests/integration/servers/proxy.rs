//! A loopback TCP proxy that fails on request.

use std::{
    io,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

const HOST: &str = "127.0.0.1:";

/// Stands between a client and a server until it is dropped.
pub(crate) struct Proxy {
    url: String,
    faults: Arc<Faults>,
    _listener: JoinSet<()>,
}

#[derive(Default)]
struct Faults {
    /// Where new connections lead.
    server: Mutex<String>,
    cuts: watch::Sender<()>,
    silences: watch::Sender<()>,
    stalled: watch::Sender<bool>,
    /// What the next request to lose its reply contains.
    marker: Mutex<Option<Vec<u8>>>,
    dropped_replies: AtomicUsize,
}

impl Proxy {
    /// A proxy for the server at `url`, which has `127.0.0.1:PORT` in it.
    pub(crate) async fn to(url: &str) -> Self {
        let (scheme, server, rest) = split_at_address(url);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}{}{rest}", listener.local_addr().unwrap());
        let faults = Arc::new(Faults { server: Mutex::new(server), ..Faults::default() });
        let mut task = JoinSet::new();
        task.spawn(faults.clone().serve(listener));
        Self { url, faults, _listener: task }
    }

    /// The server's URL, with the proxy's port.
    pub(crate) fn url(&self) -> String {
        self.url.clone()
    }

    /// Closes every open connection. New ones are accepted.
    pub(crate) fn cut(&self) {
        self.faults.cuts.send_replace(());
    }

    /// Has every open connection pass nothing from now on, and stay open. New ones work.
    pub(crate) fn silence(&self) {
        self.faults.silences.send_replace(());
    }

    /// Leads new connections to another server, as a name that moves does. Open ones stay.
    pub(crate) fn lead_to(&self, url: &str) {
        *self.faults.server.lock().unwrap() = split_at_address(url).1;
    }

    /// Holds back all bytes, both ways, until [`Proxy::resume`].
    pub(crate) fn stall(&self) {
        self.faults.stalled.send_replace(true);
    }

    pub(crate) fn resume(&self) {
        self.faults.stalled.send_replace(false);
    }

    /// Lets the next request that contains `marker` reach the server, and closes its connection in
    /// place of the reply.
    pub(crate) fn drop_reply_to(&self, marker: impl AsRef<[u8]>) {
        *self.faults.marker.lock().unwrap() = Some(marker.as_ref().to_vec());
    }

    /// How many replies have been dropped, so that a test can tell that its fault happened.
    pub(crate) fn dropped_replies(&self) -> usize {
        self.faults.dropped_replies.load(SeqCst)
    }
}

fn split_at_address(url: &str) -> (&str, String, &str) {
    let (scheme, rest) = url.split_once(HOST).expect("the server must be on 127.0.0.1");
    let (port, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    (scheme, format!("{HOST}{port}"), rest)
}

impl Faults {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            let (faults, server) = (self.clone(), self.server.lock().unwrap().clone());
            let (mut cuts, mut silences) = (self.cuts.subscribe(), self.silences.subscribe());
            connections.spawn(async move {
                let mut relay = pin!(faults.relay(client, &server));
                tokio::select! {
                    biased;
                    _ = cuts.changed() => {}
                    _ = silences.changed() => drop(cuts.changed().await),
                    _ = &mut relay => {}
                }
            });
        }
    }

    async fn relay(&self, mut client: TcpStream, server: &str) -> io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let doomed = AtomicBool::new(false);
        let requests = async {
            let mut seen = Vec::new();
            while let Some(chunk) = self.next_chunk(&mut from_client).await? {
                doomed.fetch_or(self.take_marker(&mut seen, &chunk), SeqCst);
                to_server.write_all(&chunk).await?;
            }
            Ok(())
        };
        let replies = async {
            while let Some(chunk) = self.next_chunk(&mut from_server).await? {
                if doomed.load(SeqCst) {
                    self.dropped_replies.fetch_add(1, SeqCst);
                    break;
                }
                to_client.write_all(&chunk).await?;
            }
            Ok(())
        };
        tokio::select! {
            result = requests => result,
            result = replies => result,
        }
    }

    async fn next_chunk(
        &self,
        from: &mut (impl AsyncReadExt + Unpin),
    ) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = Vec::with_capacity(16 << 10);
        from.read_buf(&mut chunk).await?;
        let _ = self.stalled.subscribe().wait_for(|stalled| !stalled).await;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    /// `seen` keeps the earlier chunks, because a marker may span two.
    fn take_marker(&self, seen: &mut Vec<u8>, chunk: &[u8]) -> bool {
        let mut armed = self.marker.lock().unwrap();
        let Some(marker) = armed.as_deref() else {
            seen.clear();
            return false;
        };
        seen.drain(..seen.len().saturating_sub(marker.len() - 1));
        seen.extend_from_slice(chunk);
        memchr::memmem::find(seen, marker).is_some() && armed.take().is_some()
    }
}
