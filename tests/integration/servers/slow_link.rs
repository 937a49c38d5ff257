//! A loopback TCP link on which every answer is late. The benchmarks use this file too.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

const HOST: &str = "127.0.0.1:";

pub(crate) struct SlowLink {
    url: String,
    answers: Arc<AtomicUsize>,
    _listener: JoinSet<()>,
}

impl SlowLink {
    /// A link with this round-trip time to the server at `url`, which has `127.0.0.1:PORT` in it.
    pub(crate) async fn to(url: &str, delay: Duration) -> Self {
        let (_, rest) = url.split_once(HOST).expect("the server must be on 127.0.0.1");
        let server = format!("{HOST}{}", rest.split('/').next().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
        let answers = Arc::new(AtomicUsize::new(0));
        let (counter, mut task) = (answers.clone(), JoinSet::new());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server.clone(), delay, counter.clone()));
            }
        });
        Self { url, answers, _listener: task }
    }

    /// The server's URL, with the link's port.
    pub(crate) fn url(&self) -> String {
        self.url.clone()
    }

    /// How many round trips have ended. Requests that are sent before an answer comes count as one.
    pub(crate) fn answers(&self) -> usize {
        self.answers.load(SeqCst)
    }
}

async fn relay(
    mut client: TcpStream,
    server: String,
    delay: Duration,
    answers: Arc<AtomicUsize>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let (on_the_way, mut arriving) = mpsc::unbounded_channel();
    let has_asked = AtomicBool::new(false);
    let requests = async {
        loop {
            let chunk = next_chunk(&mut from_client).await?;
            has_asked.store(true, SeqCst);
            to_server.write_all(&chunk).await?;
        }
    };
    let replies = async move {
        while let Ok(chunk) = next_chunk(&mut from_server).await {
            let _ = on_the_way.send((Instant::now() + delay, chunk));
        }
        drop(on_the_way);
        std::future::pending().await
    };
    let deliveries = async {
        while let Some((arrival, chunk)) = arriving.recv().await {
            sleep_until(arrival).await;
            answers.fetch_add(has_asked.swap(false, SeqCst).into(), SeqCst);
            to_client.write_all(&chunk).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = requests => result,
        result = replies => result,
        result = deliveries => result,
    }
}

/// The end of the stream is an error.
async fn next_chunk(from: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(16 << 10);
    match from.read_buf(&mut chunk).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(chunk),
    }
}
