//! What a command costs through real gRPC, with every layer on and every record synced, beside a bare `posix_spawn`.
//! The three are interleaved, with an idle gap before each, since a tight loop hides the kernel's slow paths.

use std::{
    process::{Command as Program, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{sys::signal, unistd::Pid};
use sandboxd::proto::{call_event::Event, sandbox_client::SandboxClient, *};
use tonic::transport::Channel;

const ROUNDS: usize = 200;
const GAP: Duration = Duration::from_millis(20);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // On a real disk, which /tmp may not be.
    let dir = tempfile::tempdir_in("/var/tmp")?;
    std::fs::write(dir.path().join("config"), "functions.run_command = 'enabled'")?;
    let mut serve = Program::new(env!("CARGO_BIN_EXE_sandboxd"));
    serve.args(["serve", "--config", "config", "--state-dir", "state", "--socket", "socket"]);
    let mut daemon = serve.current_dir(dir.path()).env("SANDBOXD_LOG", "warn").spawn()?;
    let measured = async {
        while !dir.path().join("socket").exists() {
            ensure!(daemon.try_wait()?.is_none(), "the daemon did not start");
            tokio::time::sleep(GAP).await;
        }
        measure(SandboxClient::connect(format!("unix:{}/socket", dir.path().display())).await?).await
    };
    let measured = measured.await;
    let _ = signal::kill(Pid::from_raw(daemon.id() as i32), signal::SIGTERM);
    daemon.wait()?;

    let mut rows = measured?;
    rows.iter_mut().for_each(|(_, times)| times.sort());
    let bare = rows[0].1[ROUNDS / 2];
    println!("{:<36}{:>12}{:>10}{:>14}", "`true`", "median ms", "p99 ms", "times bare");
    for (name, times) in rows {
        let [median, p99] = [times[ROUNDS / 2], times[ROUNDS * 99 / 100]].map(|time| time.as_secs_f64() * 1e3);
        println!("{name:<36}{median:>12.2}{p99:>10.2}{:>14.1}", times[ROUNDS / 2].div_duration_f64(bare));
    }
    Ok(())
}

async fn measure(mut client: SandboxClient<Channel>) -> Result<[(&'static str, Vec<Duration>); 3]> {
    let mut rows = ["bare posix_spawn", "in a live session", "opening a session first"].map(|name| (name, Vec::new()));
    open(&mut client, "warm").await?;
    for round in 0..ROUNDS {
        let conversation = round.to_string();
        // Without Cargo's library path, which would slow the loader down for this side alone.
        let bare = async { Ok(Program::new("/bin/true").env_clear().stdin(Stdio::null()).status().map(drop)?) };
        rows[0].1.push(time(bare).await?);
        rows[1].1.push(time(run(&mut client, "warm")).await?);
        let cold = async {
            open(&mut client, &conversation).await?;
            run(&mut client, &conversation).await
        };
        rows[2].1.push(time(cold).await?);
        client.delete_conversation(DeleteConversationRequest { conversation, ..Default::default() }).await?;
    }
    Ok(rows)
}

async fn time(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    tokio::time::sleep(GAP).await;
    let began = Instant::now();
    work.await.map(|()| began.elapsed())
}

async fn open(client: &mut SandboxClient<Channel>, conversation: &str) -> Result<()> {
    client.open_session(OpenSessionRequest { conversation: conversation.into(), ..Default::default() }).await?;
    Ok(())
}

async fn run(client: &mut SandboxClient<Channel>, conversation: &str) -> Result<()> {
    let request = RunCommandRequest {
        session: Some(SessionRef { conversation: conversation.into(), ..Default::default() }),
        request_id: uuid::Uuid::new_v4().to_string(),
        command: Some(Command { argv: vec!["/bin/true".into()], ..Default::default() }),
        ..Default::default()
    };
    let (mut events, mut exit_code) = (client.run_command(request).await?.into_inner(), None);
    while let Some(event) = events.message().await? {
        if let Some(Event::Call(call)) = event.event {
            exit_code = call.result.and_then(|result| result.exit_code);
        }
    }
    ensure!(exit_code == Some(0), "`true` ended with {exit_code:?}");
    Ok(())
}
