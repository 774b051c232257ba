//! What one short command costs.

use std::{fs, path::Path, process::Stdio};

use anyhow::{Context, Result, bail};
use sandboxd::proto::{ApproveToolCallRequest, CallEvent, Command, call_event::Event};
use serde_json::json;
use tonic::Streaming;

use crate::{chart, daemon::*, measure::*};

const ROUNDS: usize = 200;
const REVIEW_ROUNDS: usize = 7;
const BARE: &str = "bare posix_spawn";
const BWRAP: &str = "bwrap --unshare-all";

/// A bundle on the host's /usr, and one container of it that stays up.
struct Runc(tempfile::TempDir);

pub async fn commands() -> Result<()> {
    let daemon = Daemon::start(ENABLED).await?;
    let mut plain = Daemon::start(&format!("{ENABLED}lifecycle.spare_sandboxes = 0")).await?;
    let asking = Daemon::start("").await?;
    let runc = Runc::start()?;
    for round in 0..ROUNDS {
        plain.open(&format!("suspended {round}")).await?;
    }
    plain.restart().await?;
    daemon.open("warm").await?;
    make_files(&asking, 10)?;
    stage(&asking, "c")?;
    let bwrap = "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 \
                 /lib64 --proc /proc --dev /dev --tmpfs /tmp /bin/true";
    let bwrap: Vec<_> = bwrap.split_whitespace().collect();

    let mut table = Table::default();
    for round in 0..ROUNDS {
        let new = &round.to_string();
        let suspended = &format!("suspended {round}");
        table.time(BARE, async { succeed(&mut program(&["/bin/true"])) }).await?;
        table.time("sandboxd, live session", daemon.run_true("warm")).await?;
        let (mut events, approval) = ask(&asking, "c").await?;
        table.time("sandboxd, approval to first output", approve(&asking, approval, &mut events)).await?;
        finish(events).await?;
        for (name, daemon) in [("sandboxd, new session", &daemon), ("sandboxd, new session with no spare", &plain)] {
            table.time(name, async { daemon.open(new).await.and(daemon.run_true(new).await) }).await?;
            daemon.delete(new).await?;
        }
        table.time("sandboxd, suspended session", plain.run_true(suspended)).await?;
        plain.delete(suspended).await?;
        // The kernel takes namespaces and loop devices apart in the background.
        tokio::time::sleep(3 * GAP).await;
        table.time(BWRAP, async { succeed(&mut program(&bwrap)) }).await?;
        table.time("runc exec", async { runc.call("exec up /bin/true") }).await?;
        table.time("runc run", async { runc.call("run --bundle once once") }).await?;
        tokio::time::sleep(3 * GAP).await;
    }
    table.print(|name| if name.contains("new") || name.contains("suspended") { BWRAP } else { BARE });
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("latency.svg");
    fs::write(&path, chart::of(&table))?;
    println!("  the chart is {}", path.display());
    Ok(())
}

/// A live session alone, five times over, since one run says little about its p99.
pub async fn tail() -> Result<()> {
    let mut table = Table::default();
    for run in 1..=5 {
        let daemon = Daemon::start(ENABLED).await?;
        daemon.open("warm").await?;
        for _ in 0..ROUNDS {
            table.time(BARE, async { succeed(&mut program(&["/bin/true"])) }).await?;
            table.time(&format!("live session, run {run}"), daemon.run_true("warm")).await?;
        }
    }
    table.print(|_| BARE);
    Ok(())
}

pub async fn slow_disk() -> Result<()> {
    let (daemon, asking) = (Daemon::on_slow_disk(ENABLED).await?, Daemon::on_slow_disk("").await?);
    daemon.open("warm").await?;
    asking.open("c").await?;
    let mut table = Table::default();
    for round in 0..ROUNDS {
        let new = &round.to_string();
        table.time(BARE, async { succeed(&mut program(&["/bin/true"])) }).await?;
        table.time("live session", daemon.run_true("warm")).await?;
        let (mut events, approval) = ask(&asking, "c").await?;
        table.time("approval to first output", approve(&asking, approval, &mut events)).await?;
        finish(events).await?;
        table.time("new session", async { daemon.open(new).await.and(daemon.run_true(new).await) }).await?;
        daemon.delete(new).await?;
    }
    table.print(|_| BARE);
    crate::crowd::throughput(Daemon::on_slow_disk(ENABLED).await?).await
}

/// Beside Sandlock, with both sides driven from Python. `scripts/bench` installs the two packages.
pub async fn from_python() -> Result<()> {
    let daemon = Daemon::start(ENABLED).await?;
    succeed(&mut program(&["target/bench/bin/python", "benches/from_python.py", &daemon.addr()]))
}

/// With 100,000 staged files that do not change, beside 10. Each round has a new session, in which nothing has run.
pub async fn large_review() -> Result<()> {
    let config = "commands.allow = ['true']\nprofiles.default.limits.files_per_transfer = 200000";
    let few = Daemon::start(config).await?;
    let many = Daemon::start(config).await?;
    make_files(&few, 10)?;
    make_files(&many, 100_000)?;
    let mut table = Table::default();
    let mut growth = 0;
    for round in 0..REVIEW_ROUNDS {
        let conversation = &round.to_string();
        for (files, daemon) in [("10", &few), ("100,000", &many)] {
            stage(daemon, conversation)?;
            // Only the review is to be timed, and not the writing back of what was staged.
            shell(daemon.dir.path(), "sync")?;
            let size_before = database_size(daemon)?;
            for moment in ["at first", "after a command"] {
                let (mut events, approval) =
                    table.time(&format!("review {moment}, {files}"), ask(daemon, conversation)).await?;
                table.time(&format!("approval {moment}, {files}"), approve(daemon, approval, &mut events)).await?;
                finish(events).await?;
            }
            growth = growth.max((database_size(daemon)? - size_before) / 2);
            let with_changes = Command { list_changes: true, ..line("true") };
            table.time(&format!("list_changes, {files}"), daemon.run(conversation, with_changes)).await?;
            daemon.delete(conversation).await?;
        }
    }
    let bases: Vec<_> = table.0.iter().map(|(name, _)| name.as_str()).filter(|name| name.ends_with(", 10")).collect();
    table.print(|name| bases.iter().find(|base| name.starts_with(**base)).unwrap_or(&""));
    println!("  an approved command adds at most {growth} bytes to the database");
    Ok(())
}

fn make_files(daemon: &Daemon, count: usize) -> Result<()> {
    let dir = daemon.dir.path().join("files");
    fs::create_dir(&dir)?;
    Ok((0..count).try_for_each(|at| fs::write(dir.join(at.to_string()), format!("{at:1000}")))?)
}

fn stage(daemon: &Daemon, conversation: &str) -> Result<()> {
    daemon.cli(daemon.dir.path(), &format!("files put -c {conversation} files"))
}

/// The pages that are in use, with those that are still in the database's log.
fn database_size(daemon: &Daemon) -> Result<i64> {
    let script = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchone())";
    let size = "SELECT (page_count - freelist_count) * page_size \
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
    let mut python = program(&["python3", "-c", script, "state/database/sandboxd.sqlite", size]);
    Ok(String::from_utf8(python.current_dir(daemon.dir.path()).output()?.stdout)?.trim().parse()?)
}

async fn ask(daemon: &Daemon, conversation: &str) -> Result<(Streaming<CallEvent>, ApproveToolCallRequest)> {
    let mut events = daemon.send(conversation, argv(&["/bin/echo"])).await?;
    let Event::Call(call) = next(&mut events).await? else { bail!("it did not pause") };
    let digest = call.review.context("it did not pause")?.digest;
    Ok((events, ApproveToolCallRequest { digest, id: call.id, ..Default::default() }))
}

async fn approve(daemon: &Daemon, approval: ApproveToolCallRequest, events: &mut Streaming<CallEvent>) -> Result<()> {
    daemon.calls().approve_tool_call(approval).await?;
    while !matches!(next(events).await?, Event::Output(_)) {}
    Ok(())
}

impl Runc {
    fn start() -> Result<Self> {
        let runc = Self(scratch()?);
        let dir = runc.0.path();
        shell(dir, "mkdir -p root/usr up once; for d in bin lib lib64; do ln -s usr/$d root/$d; done; runc spec")?;
        let mut spec: serde_json::Value = serde_json::from_slice(&fs::read(dir.join("config.json"))?)?;
        spec["root"]["path"] = json!(dir.join("root"));
        spec["process"]["terminal"] = json!(false);
        let usr = json!({ "destination": "/usr", "source": "/usr", "type": "bind", "options": ["rbind", "ro"] });
        spec["mounts"].as_array_mut().context("the spec has no mounts")?.push(usr);
        for (bundle, arguments) in [("up", json!(["/bin/sleep", "3600"])), ("once", json!(["/bin/true"]))] {
            // A relative path lies beneath the benchmark's own cgroup.
            spec["linux"]["cgroupsPath"] = json!(format!("sandboxd-bench-{}-{bundle}", std::process::id()));
            spec["process"]["args"] = arguments;
            fs::write(dir.join(bundle).join("config.json"), spec.to_string())?;
        }
        runc.call("run --detach --bundle up up").map(|()| runc)
    }

    fn call(&self, words: &str) -> Result<()> {
        let mut runc = program(&["runc", "--root"]);
        succeed(
            runc.arg(self.0.path().join("state"))
                .args(words.split(' '))
                .current_dir(self.0.path())
                .stdout(Stdio::null()),
        )
    }
}

impl Drop for Runc {
    fn drop(&mut self) {
        let _ = self.call("delete --force up");
    }
}
