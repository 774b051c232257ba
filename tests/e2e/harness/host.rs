//! Programs on the host, beside the daemon.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{self, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use nix::sched::{CloneFlags, unshare};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

use super::*;

/// What a finished program printed.
#[derive(Debug)]
pub struct Printed {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn fails_with(self, text: &str) -> Self {
        assert!(self.code != 0 && (self.stderr.contains(text) || self.stdout.contains(text)), "{text}: {self:?}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }
}

pub async fn run_program(mut command: process::Command, stdin: &str) -> Printed {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    let _ = tokio::io::AsyncWriteExt::write_all(&mut child.stdin.take().unwrap(), stdin.as_bytes()).await;
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Printed { code: output.status.code().unwrap_or(-1), stdout, stderr }
}

/// Runs a shell line on the host, and returns its stdout.
pub async fn host_shell(dir: &Path, line: &str) -> String {
    let mut shell = process::Command::new("bash");
    shell.args(["-ec", line]).current_dir(dir);
    run_program(shell, "").await.ok().stdout
}

/// Writes `key.pem` and a self-signed `cert.pem` for these comma-separated names, and returns the latter.
pub async fn make_certificate(dir: &Path, names: &str) -> String {
    let line = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
         -addext subjectAltName=DNS:{} -addext basicConstraints=critical,CA:FALSE 2>/dev/null; cat cert.pem",
        names.replace(',', ",DNS:")
    );
    host_shell(dir, &line).await
}

/// Runs the binary on a kernel that seems to lack one system call.
pub fn without_system_call(missing: i64, command: process::Command) -> Printed {
    let started = std::thread::spawn(move || {
        refuse_system_call(missing, Vec::new(), libc::ENOSYS);
        tokio::runtime::Runtime::new().unwrap().block_on(run_program(command, ""))
    });
    started.join().unwrap()
}

/// Has a system call fail, if it matches a rule or there is none, for this thread and all that it starts.
pub fn refuse_system_call(number: i64, rules: Vec<SeccompRule>, error: i32) {
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let refusal = SeccompAction::Errno(error as u32);
    let filter = SeccompFilter::new([(number, rules)].into(), SeccompAction::Allow, refusal, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// Empty if the process has gone.
pub fn status_field(pid: i32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim().into()
}

/// Moves the test's thread, and so every server and daemon that it starts, into a network that has only loopback.
pub fn leave_the_network() {
    if unshare(CloneFlags::CLONE_NEWNET).is_ok() {
        assert!(process::Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    }
    let devices = fs::read_to_string("/proc/thread-self/net/route").unwrap();
    assert!(devices.lines().count() <= 1, "run this test as root, or in a network namespace of its own");
}

/// Gives the test's thread, and all that it starts, mounts of their own.
pub fn leave_the_mounts() {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    assert!(process::Command::new("mount").args(["--make-rprivate", "/"]).status().unwrap().success());
}

/// The binary, in a cgroup to itself where the tests have one to give.
pub fn daemon_command() -> process::Command {
    in_own_cgroup(BINARY.as_str())
}

pub fn in_own_cgroup(program: impl AsRef<OsStr>) -> process::Command {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    static DELEGATED: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let dir = Path::new("/sys/fs/cgroup").join(own.strip_prefix("0::/")?.trim());
        let members = || fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
        members().lines().all(is_ours).then_some(())?;
        fs::create_dir(dir.join("tests")).ok()?;
        while let Some(pid) = members().lines().next() {
            let _ = fs::write(dir.join("tests/cgroup.procs"), pid);
        }
        fs::write(dir.join("cgroup.subtree_control"), "+cpu +memory +pids").ok().map(|()| dir)
    });
    let Some(parent) = &*DELEGATED else { return process::Command::new(program) };
    let dir = parent.join(STARTED.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir(&dir).unwrap();
    let mut command = process::Command::new("/bin/sh");
    command.args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#]).arg(dir).arg(program);
    command
}

/// Whether it is the tests' process, or one that a test started. One that has just ended has no parent to name.
fn is_ours(pid: &str) -> bool {
    pid.is_empty()
        || pid == process::id().to_string()
        || (pid != "0" && is_ours(&status_field(pid.parse().unwrap(), "PPid")))
}

/// Starts a Python program that serves until this is dropped, and returns the ports that it prints.
pub async fn python_servers(dir: &Path, program: &str) -> (tokio::process::Child, Vec<u32>) {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let mut python = tokio::process::Command::new("python3");
    let mut servers =
        python.args(["-c", program]).current_dir(dir).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line = BufReader::new(servers.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (servers, line.split(' ').map(|port| port.parse().unwrap()).collect())
}
