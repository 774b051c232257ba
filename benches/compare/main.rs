//! sandboxd through real gRPC, with every layer on, beside what it competes with.
//!
//! `cargo bench` runs every section, and `cargo bench -- latency transfer` only those. It needs root, and the programs
//! that `scripts/bench` installs.

mod chart;
mod crowd;
mod daemon;
mod history;
mod latency;
mod measure;
mod neighbour;
mod undo;
mod work;

use anyhow::{Result, ensure};
use nix::sched::{CloneFlags, unshare};

const SECTIONS: [&str; 15] = [
    "latency",
    "tail",
    "slow-disk",
    "python",
    "review",
    "throughput",
    "neighbour",
    "idle",
    "history",
    "transfer",
    "egress",
    "job",
    "rehearsal",
    "snapshot",
    "mount",
];

fn main() -> Result<()> {
    let asked: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    ensure!(asked.iter().all(|name| SECTIONS.contains(&name.as_str())), "the sections are {}", SECTIONS.join(", "));
    // Before there are threads, so that nothing here can reach more than its own loopback, or mount on the host.
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    measure::shell("/".as_ref(), "ip link set lo up; mount --make-rprivate /")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for name in SECTIONS.into_iter().filter(|name| asked.is_empty() || asked.iter().any(|it| it == name)) {
        println!("\n{name}");
        runtime.block_on(async {
            match name {
                "latency" => latency::commands().await,
                "tail" => latency::tail().await,
                "slow-disk" => latency::slow_disk().await,
                "python" => latency::from_python().await,
                "review" => latency::large_review().await,
                "throughput" => crowd::throughput(daemon::Daemon::start(daemon::ENABLED).await?).await,
                "neighbour" => neighbour::measure().await,
                "idle" => crowd::idle().await,
                "history" => history::measure().await,
                "transfer" => work::transfer().await,
                "egress" => work::egress().await,
                "rehearsal" => undo::rehearsals().await,
                "snapshot" => undo::copies().await,
                "mount" => undo::mounts().await,
                _ => work::job().await,
            }
        })?;
    }
    Ok(())
}
