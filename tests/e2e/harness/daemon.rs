use std::{
    fs,
    path::PathBuf,
    process::{self, Child},
    sync::LazyLock,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::{
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use super::{admin_client::AdminClient, sandbox_client::SandboxClient, tool_calls_client::ToolCallsClient, *};

pub static BINARY: LazyLock<String> =
    LazyLock::new(|| std::env::var("SANDBOXD_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_sandboxd").into()));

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
        self.restart_under(&[]).await;
    }

    /// The same, through a program that executes the rest of its arguments.
    pub async fn restart_under(&mut self, wrapper: &[&str]) {
        assert!(self.process.is_none());
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let program = [wrapper, &[BINARY.as_str()]].concat();
        let mut serve = in_own_cgroup(program[0]);
        serve.args(&program[1..]);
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

    /// Stops it and starts it again, unless it is rootless, and so would lose its workspaces.
    pub async fn restart_if_root(&mut self, signal: Signal) {
        if is_root() {
            self.stop(signal).await;
            self.restart().await;
        }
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
        Api::to(&endpoint.tls_config(ClientTlsConfig::new().ca_certificate(ca)).unwrap())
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
        let mut command = process::Command::new(&*BINARY);
        command.args(arguments).env("SANDBOXD_ADDR", self.addr()).current_dir(self.dir.path());
        command
    }

    pub async fn cli(&self, arguments: &[&str]) -> Printed {
        run_program(self.command(arguments), "").await
    }

    /// The bytes in the database's pages, with those that are still in its log.
    pub async fn database_size(&self) -> u64 {
        let mut python = process::Command::new("python3");
        let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        python
            .args(["-c", "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchone())"]);
        python.arg(self.path("state/database/sandboxd.sqlite")).arg(size);
        run_program(python, "").await.ok().stdout.trim().parse().unwrap()
    }

    /// The most memory that the daemon has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        status_field(self.pid(), "VmHWM").trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }

    /// The launcher, each init, and all that runs in the sandboxes, parents first.
    pub fn descendants(&self) -> Vec<i32> {
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let parents: Vec<(i32, _)> = pids.map(|pid| (pid, status_field(pid, "PPid"))).collect();
        let mut family = vec![self.pid()];
        let mut at = 0;
        while let Some(parent) = family.get(at).map(i32::to_string) {
            family.extend(parents.iter().filter(|(_, own)| *own == parent).map(|(pid, _)| pid));
            at += 1;
        }
        family.split_off(1)
    }

    pub fn descendants_named(&self, name: &str) -> Vec<i32> {
        self.descendants().into_iter().filter(|&pid| status_field(pid, "Name") == name).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "the end of the daemon's log:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
        if self.process.as_mut().is_some_and(|process| process.try_wait().unwrap().is_none()) {
            self.signal(Signal::SIGTERM);
            let mut process = self.process.take().unwrap();
            let socket = self.path("socket");
            process.wait().unwrap();
            assert!(std::thread::panicking() || !socket.exists(), "the daemon did not stop cleanly:\n{}", self.log());
        }
    }
}

impl Api {
    pub fn at(addr: &str) -> Self {
        Self::to(&Endpoint::from_shared(addr.to_owned()).unwrap())
    }

    /// Connections run apart from the test's thread, so that they answer a daemon's farewell while it waits for the exit.
    fn to(endpoint: &Endpoint) -> Self {
        static CONNECTIONS: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let _within = CONNECTIONS.enter();
        Self(endpoint.connect_lazy(), Bearer(None))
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
