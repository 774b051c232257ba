use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{self, Child, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tonic::{
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use super::{admin_client::AdminClient, sandbox_client::SandboxClient, tool_calls_client::ToolCallsClient, *};

pub const BINARY: &str = env!("CARGO_BIN_EXE_sandboxd");

pub struct Daemon {
    pub dir: TempDir,
    process: Option<Child>,
    pub api: Api,
}

#[derive(Clone)]
pub struct Api(Channel, Bearer);

#[derive(Clone)]
pub struct Bearer(Option<String>);

pub type Link = InterceptedService<Channel, Bearer>;

/// What a finished program printed.
#[derive(Debug)]
pub struct Printed {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Daemon {
    pub async fn start(config: &str) -> Self {
        Self::start_in(TempDir::new().unwrap(), config).await
    }

    /// Listens on TCP too, with `cert.pem` for localhost.
    pub async fn start_with_tls(config: &str) -> Self {
        let dir = TempDir::new().unwrap();
        make_certificate(dir.path(), "localhost").await;
        let server = "[server]\nlisten = '127.0.0.1:0'\ntls_cert = 'cert.pem'\ntls_key = 'key.pem'";
        Self::start_in(dir, &format!("{config}\n{server}")).await
    }

    pub async fn start_in(dir: TempDir, config: &str) -> Self {
        fs::write(dir.path().join("config.toml"), config).unwrap();
        let api = Api::at(&format!("unix:{}/socket", dir.path().display()));
        let mut daemon = Self { dir, process: None, api };
        daemon.restart().await;
        daemon
    }

    /// Starts it on the same state, once it has been stopped.
    pub async fn restart(&mut self) {
        assert!(self.process.is_none());
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut serve = daemon_command();
        serve.args(["serve", "--config", "config.toml", "--state-dir", "state", "--socket", "socket"]);
        serve.current_dir(self.dir.path()).env("HOST_SECRET", "canary-variable").stderr(log);
        self.process = Some(serve.spawn().unwrap());
        until("the daemon listens", async || {
            let ended = self.process.as_mut().unwrap().try_wait().unwrap();
            assert!(ended.is_none(), "the daemon did not start:\n{}", self.log());
            tokio::net::UnixStream::connect(self.path("socket")).await.is_ok()
        })
        .await;
        self.api = Api::at(&self.addr());
    }

    /// Returns whether it exited with 0.
    pub async fn stop(&mut self, signal: Signal) -> bool {
        self.signal(signal);
        let mut process = self.process.take().unwrap();
        tokio::task::spawn_blocking(move || process.wait().unwrap().success()).await.unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn pid(&self) -> i32 {
        self.process.as_ref().unwrap().id() as i32
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn addr(&self) -> String {
        format!("unix:{}", self.path("socket").display())
    }

    /// The port that the system gave to `grpc`, `metrics` or `console`.
    pub fn port(&self, service: &str) -> u16 {
        let log = self.log();
        let line = log.lines().rfind(|line| line.contains(&format!("listening service=\"{service}\""))).unwrap();
        line.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn over_tls(&self) -> Api {
        let ca = Certificate::from_pem(fs::read(self.path("cert.pem")).unwrap());
        let endpoint = Endpoint::from_shared(format!("https://localhost:{}", self.port("grpc"))).unwrap();
        Api(endpoint.tls_config(ClientTlsConfig::new().ca_certificate(ca)).unwrap().connect_lazy(), Bearer(None))
    }

    /// The secret of a new token, from the words that follow `tokens create`.
    pub async fn token(&self, words: &str) -> String {
        self.words(&format!("tokens create {words}")).await.ok().stdout.trim().into()
    }

    /// The command line, given as one line.
    pub async fn words(&self, line: &str) -> Printed {
        self.cli(&shlex::split(line).unwrap().iter().map(String::as_str).collect::<Vec<_>>()).await
    }

    pub async fn reconfigure(&self, config: &str) -> Printed {
        fs::write(self.path("config.toml"), config).unwrap();
        self.words("config reload").await
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub async fn open(&self, conversation: &str) -> Workspace {
        self.api.open(OpenSessionRequest { conversation: conversation.into(), ..Default::default() }).await.unwrap()
    }

    /// The command line, pointed at this daemon and working in its directory.
    pub fn command(&self, arguments: &[&str]) -> process::Command {
        let mut command = process::Command::new(BINARY);
        command.args(arguments).env("SANDBOXD_ADDR", self.addr()).current_dir(self.dir.path());
        command
    }

    pub async fn cli(&self, arguments: &[&str]) -> Printed {
        run_program(self.command(arguments), "").await
    }

    /// The most memory that the daemon has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        status_field(self.pid(), "VmHWM").trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }

    /// The launcher, each init, and all that runs in the sandboxes, parents first.
    pub fn descendants(&self) -> Vec<i32> {
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let parents: Vec<(i32, _)> = pids.map(|pid| (pid, status_field(pid, "PPid"))).collect();
        let (mut family, mut at) = (vec![self.pid()], 0);
        while let Some(parent) = family.get(at).map(i32::to_string) {
            family.extend(parents.iter().filter(|(_, own)| *own == parent).map(|(pid, _)| pid));
            at += 1;
        }
        family.split_off(1)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
        if self.process.is_some() {
            self.signal(Signal::SIGTERM);
            // Its clients go too, so that it has nobody to wait for.
            let (mut process, socket) = (self.process.take().unwrap(), self.path("socket"));
            process.wait().unwrap();
            assert!(std::thread::panicking() || !socket.exists(), "the daemon did not stop cleanly:\n{}", self.log());
        }
    }
}

impl Api {
    pub fn at(addr: &str) -> Self {
        Self(Endpoint::from_shared(addr.to_owned()).unwrap().connect_lazy(), Bearer(None))
    }

    pub fn with(&self, token: &str) -> Self {
        Self(self.0.clone(), Bearer(Some(token.into())))
    }

    pub fn channel(&self) -> Link {
        InterceptedService::new(self.0.clone(), self.1.clone())
    }

    pub fn sandbox(&self) -> SandboxClient<Link> {
        SandboxClient::new(self.channel())
    }

    pub fn calls(&self) -> ToolCallsClient<Link> {
        ToolCallsClient::new(self.channel())
    }

    pub fn admin(&self) -> AdminClient<Link> {
        AdminClient::new(self.channel())
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        Ok(request)
    }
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
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    // A process inherits its filter from the thread that starts it.
    let started = std::thread::spawn(move || {
        let (lacking, arch) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
        let filter = SeccompFilter::new([(missing, Vec::new())].into(), SeccompAction::Allow, lacking, arch).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        tokio::runtime::Runtime::new().unwrap().block_on(run_program(command, ""))
    });
    started.join().unwrap()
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

/// The binary, in a cgroup to itself where the tests have one to give.
pub fn daemon_command() -> process::Command {
    in_own_cgroup(BINARY)
}

pub fn in_own_cgroup(program: impl AsRef<OsStr>) -> process::Command {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    static DELEGATED: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let dir = Path::new("/sys/fs/cgroup").join(own.strip_prefix("0::/")?.trim());
        (fs::read_to_string(dir.join("cgroup.procs")).ok()?.lines().count() == 1).then_some(())?;
        fs::create_dir(dir.join("tests")).ok()?;
        fs::write(dir.join("tests/cgroup.procs"), "0").ok()?;
        fs::write(dir.join("cgroup.subtree_control"), "+cpu +memory +pids").ok().map(|()| dir)
    });
    let Some(parent) = &*DELEGATED else { return process::Command::new(program) };
    let dir = parent.join(STARTED.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir(&dir).unwrap();
    let mut command = process::Command::new("/bin/sh");
    command.args(["-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#]).arg(dir).arg(program);
    command
}
