//! A quiet session beside a tenant that takes all it can of everything.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use sandboxd::proto::{sandbox_client::SandboxClient, *};
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use crate::{crowd::warm, daemon::*, measure::*};

/// Half of a two-core host for a session, as a profile for a shared one would have it.
const CONFIG: &str = "
    profiles.default.limits = { cpus = 1, memory = '256MiB', disk = '256MiB', processes = 128, transfer_out = '1TiB' }
    orgs = { default = {}, greedy.storage.size_per_org = '1GiB' }";
const ORG: &str = "greedy";
const WARM_UP: Duration = Duration::from_secs(3);
/// The pause before the tenant tries again what has been refused or stopped.
const RETRY: Duration = Duration::from_millis(500);

/// Takes processes, memory, disk, output, DNS, connections, sockets and inotify, until it is stopped.
const GREED: &str = r#"
    while :; do cat /dev/zero >fill; rm fill; done 2>/dev/null &
    while :; do python3 -c 'b"x" * 2**30'; done 2>/dev/null &
    python3 -c 'import socket
for n in range(10**9):
    try: socket.gethostbyname(f"n{n}.invalid")
    except OSError: pass' &
    python3 -c 'import socket
held = []
while True:
    try: held = held[-600:] + [socket.create_connection(("198.18.0.2", 443))]
    except OSError: pass' &
    python3 -c 'import ctypes, socket
while ctypes.CDLL(None).inotify_init() >= 0: pass
server, held = socket.create_server(("127.0.0.1", 0)), []
while True:
    held = held[-200:] + [(writer := socket.create_connection(server.getsockname()), server.accept())]
    writer.setblocking(False)
    try:
        while True: writer.send(bytes(65536))
    except OSError: pass' &
    yes &
    python3 -c 'import os, time
time.sleep(1)
while True:
    try: os.fork() or time.sleep(600)
    except OSError: time.sleep(0.01)'"#;

pub async fn measure() -> Result<()> {
    let daemon = Daemon::start(&format!("{ENABLED}{CONFIG}")).await?;
    let mut table = Table::default();
    daemon.open("quiet").await?;
    for round in 0..3 {
        warm(&mut table, "alone", &daemon, "quiet", 100).await?;
        let greedy = SessionRef { org: ORG.into(), conversation: round.to_string(), ..Default::default() };
        // The tenant has a thread of its own, so that its client's work is not in the quiet one's times.
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let (address, session) = (daemon.addr(), greedy.clone());
        let tenant = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                tokio::select! {
                    failed = take_everything(address, session) => failed,
                    _ = stopped => Ok(()),
                }
            })
        });
        tokio::time::sleep(WARM_UP).await;
        warm(&mut table, "beside a greedy tenant", &daemon, "quiet", 100).await?;
        drop(stop);
        tenant.join().expect("the tenant's thread does not panic")?;
        let request = DeleteConversationRequest { org: greedy.org, conversation: greedy.conversation, purge: true };
        daemon.sandbox().delete_conversation(request).await?;
    }
    table.print(|_| "alone");
    let peak = proc_sum(&format!("/proc/{}/status", daemon.pid()), &["VmHWM"])? / 1024.0;
    println!("  the daemon's peak memory: {peak:.0} MiB");
    Ok(())
}

/// It returns only if it cannot begin.
async fn take_everything(address: String, session: SessionRef) -> Result<()> {
    let connect = async || anyhow::Ok(Endpoint::from_shared(address.clone())?.connect().await?);
    let client = SandboxClient::new(connect().await?);
    let SessionRef { org, conversation, .. } = session.clone();
    client.clone().open_session(OpenSessionRequest { org, conversation, ..Default::default() }).await?;
    let run = async |shell: &str| {
        let request =
            RunCommandRequest { session: Some(session.clone()), command: Some(line(shell)), ..Default::default() };
        finish(client.clone().run_command(request).await?.into_inner()).await
    };
    run("head -c 50M /dev/zero >file").await?;

    let unread = SandboxClient::new(connect().await?);
    let read = ReadFileRequest { session: Some(session.clone()), path: "file".into(), ..Default::default() };
    let publish =
        PublishFilesRequest { session: Some(session.clone()), paths: vec!["file".into()], ..Default::default() };
    let unfinished = connect().await?;
    let hold_downloads = async {
        let _held = join_all((0..600).map(async |_| unread.clone().read_file(read.clone()).await)).await;
        std::future::pending::<()>().await
    };
    tokio::join!(
        hold_downloads,
        forever(async || run(GREED).await),
        forever(async || join_all((0..200).map(async |_| client.clone().publish_files(publish.clone()).await)).await),
        forever(async || join_all((0..40).map(|_| begin_large_message(unfinished.clone()))).await),
    );
    Ok(())
}

async fn forever<T>(work: impl AsyncFn() -> T) {
    loop {
        work().await;
        tokio::time::sleep(RETRY).await;
    }
}

/// Sends all of a 4 MiB message but its last byte, and waits until the daemon gives it up.
async fn begin_large_message(channel: Channel) -> Result<()> {
    static ZEROS: [u8; (4 << 20) - 1] = [0; _];
    let pieces = [&[0, 0, 0x40, 0, 0][..], &ZEROS].map(|data| Ok::<_, tonic::Status>(Frame::data(Bytes::from(data))));
    let body = tonic::body::Body::new(StreamBody::new(stream::iter(pieces).chain(stream::pending())));
    let request = http::Request::post("/sandboxd.v1.Sandbox/RunCommand").header("content-type", "application/grpc");
    Ok(channel.oneshot(request.body(body)?).await.map(drop)?)
}
