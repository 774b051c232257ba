//! Timing, and printing what was timed.

use std::{
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// Before each run, since a tight loop hides the kernel's slow paths.
pub const GAP: Duration = Duration::from_millis(25);

/// Named series of times, in the order in which they first came.
#[derive(Default)]
pub struct Table(pub Vec<(String, Vec<Duration>)>);

impl Table {
    pub async fn time<T>(&mut self, name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::sleep(GAP).await;
        let began = Instant::now();
        let outcome = work.await.with_context(|| name.to_owned())?;
        let took = began.elapsed();
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some((_, times)) => times.push(took),
            None => self.0.push((name.into(), vec![took])),
        }
        Ok(outcome)
    }

    /// In milliseconds.
    pub fn percentile(&self, name: &str, percent: usize) -> f64 {
        let mut times = self.0.iter().find(|(own, _)| own == name).map(|(_, times)| times.clone()).unwrap_or_default();
        times.sort();
        times.get(times.len() * percent / 100).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
    }

    /// `bases` gives, for each row, the row whose median its own is divided by.
    pub fn print<'a>(&self, base_of: impl Fn(&str) -> &'a str) {
        println!("  {:<44}{:>6}{:>12}{:>10}{:>8}", "", "runs", "median ms", "p99 ms", "ratio");
        for (name, times) in &self.0 {
            let median = self.percentile(name, 50);
            let p99 = self.percentile(name, 99);
            let base = base_of(name);
            let ratio = median / self.percentile(base, 50);
            println!("  {name:<44}{:>6}{median:>12.2}{p99:>10.2}{ratio:>8.2} to {base}", times.len());
        }
    }
}

/// Without Cargo's library path, which would slow the loader down for this side alone.
pub fn program(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stdin(Stdio::null());
    command
}

pub fn succeed(command: &mut Command) -> Result<()> {
    ensure!(command.status().with_context(|| format!("{command:?}"))?.success(), "{command:?} failed");
    Ok(())
}

pub fn shell(dir: &Path, line: &str) -> Result<()> {
    succeed(program(&["bash", "-ec", line]).current_dir(dir).stdout(Stdio::null()))
}

/// On a real disk, which /tmp may not be.
pub fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in("/var/tmp")?)
}

/// The sum of the numbers after these names in a file of /proc.
pub fn proc_sum(file: &str, names: &[&str]) -> Result<f64> {
    let text = std::fs::read_to_string(file)?;
    let fields = text.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| names.contains(name));
    Ok(fields.filter_map(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok()).sum())
}

/// A server that ends with the benchmark.
pub struct Started(pub std::process::Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.id() as i32), nix::sys::signal::SIGTERM);
        let _ = self.0.wait();
    }
}
