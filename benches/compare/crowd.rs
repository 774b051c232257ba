//! Many sessions at once: busy, idle and ill-behaved.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;

use crate::{daemon::*, measure::*};

const BUSY: usize = 16;
const IDLE: usize = 1000;
const SPELL: Duration = Duration::from_secs(3);
const WATCH: Duration = Duration::from_secs(20);
/// What the kernel cannot simply drop, and the buffers of loop devices.
const MEMORY: [&str; 8] =
    ["AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu", "VmallocUsed", "Buffers"];

/// Takes all that it can of processes, memory, disk, output, DNS and connections, until its timeout.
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
    yes &
    python3 -c 'import os, time
time.sleep(1)
while True:
    try: os.fork() or time.sleep(600)
    except OSError: time.sleep(0.01)'"#;

pub async fn throughput() -> Result<()> {
    let daemon = Daemon::start(ENABLED).await?;
    let names: Vec<_> = (0..BUSY).map(|at| at.to_string()).collect();
    try_join_all(names.iter().map(|name| daemon.open(name))).await?;
    let mut bare = 0;
    let mut ours = 0;
    for _ in 0..3 {
        let end = Instant::now() + SPELL;
        let spawn = || {
            std::iter::repeat_with(|| succeed(&mut program(&["/bin/true"])))
                .take_while(|_| Instant::now() < end)
                .flatten()
                .count()
        };
        bare += std::thread::scope(|scope| {
            [(); BUSY].map(|()| scope.spawn(spawn)).into_iter().flat_map(|it| it.join()).sum::<usize>()
        });
        let end = Instant::now() + SPELL;
        let run = async |name: &String| {
            let mut count = 0;
            while Instant::now() < end {
                count += daemon.run_true(name).await.map(|()| 1)?;
            }
            anyhow::Ok(count)
        };
        ours += try_join_all(names.iter().map(run)).await?.into_iter().sum::<usize>();
    }
    let [bare, ours] = [bare, ours].map(|count| count as f64 / (3 * SPELL).as_secs_f64());
    println!("  {BUSY} at once: bare {bare:.0}/s, sandboxd {ours:.0}/s, {:.0}%", 100.0 * ours / bare);
    Ok(())
}

pub async fn neighbour() -> Result<()> {
    // Half of a two-core host, as a profile for a shared one would have it.
    let limits = "profiles.default.limits = { cpus = 1, memory = '256MiB', disk = '256MiB', processes = 128 }";
    let daemon = Daemon::start(&format!("{ENABLED}{limits}")).await?;
    let mut table = Table::default();
    daemon.open("quiet").await?;
    for round in 0..3 {
        warm(&mut table, "alone", &daemon, "quiet", 60).await?;
        let greedy = &round.to_string();
        daemon.open(greedy).await?;
        drop(daemon.send(greedy, line(GREED)).await?);
        tokio::time::sleep(SPELL).await;
        warm(&mut table, "beside a greedy session", &daemon, "quiet", 60).await?;
        daemon.delete(greedy).await?;
    }
    table.print(|_| "alone");
    println!(
        "  the daemon's peak memory: {:.0} MiB",
        proc_sum(&format!("/proc/{}/status", daemon.pid()), &["VmHWM"])? / 1024.0
    );
    Ok(())
}

pub async fn idle() -> Result<()> {
    let one = Daemon::start(ENABLED).await?;
    let many = Daemon::start(ENABLED).await?;
    let mut table = Table::default();
    one.open("0").await?;
    warm(&mut table, "before, with one session on the host", &one, "0", 200).await?;
    let before = proc_sum("/proc/meminfo", &MEMORY)?;
    for at in 0..IDLE {
        many.open(&at.to_string()).await?;
        many.run_true(&at.to_string()).await?;
    }
    // Until the sessions' times of use are saved and their disks written.
    tokio::time::sleep(2 * WATCH).await;
    let each = (proc_sum("/proc/meminfo", &MEMORY)? - before) / 1024.0 / IDLE as f64;
    let began = cpu_seconds(many.pid())?;
    tokio::time::sleep(WATCH).await;
    let share = 100.0 * (cpu_seconds(many.pid())? - began) / WATCH.as_secs_f64();
    warm(&mut table, "with 1,000 live", &many, "0", 200).await?;
    table.print(|_| "before, with one session on the host");
    println!("  {each:.2} MiB each, kernel and daemon included; the daemon takes {share:.2}% of a core");
    Ok(())
}

pub async fn warm(table: &mut Table, name: &str, daemon: &Daemon, conversation: &str, runs: usize) -> Result<()> {
    for _ in 0..runs {
        table.time(name, daemon.run_true(conversation)).await?;
    }
    Ok(())
}

/// Its user and system time, in the hundredths that /proc counts in.
fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(stat.split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / 100.0)
}
