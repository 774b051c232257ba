//! Many sessions at once: busy and idle.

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

pub async fn throughput(daemon: Daemon) -> Result<()> {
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
