//! The environment that a command starts with.

use std::collections::BTreeMap;

use super::session::Live;
use crate::{
    config::Profile,
    model::{Command, Stdin},
    policy::placeholder,
    sandbox::{Exec, TRUST_BUNDLE},
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/sandbox/.local/bin";
/// Between them these reach OpenSSL, Go, curl, git, Python's requests, pip, Node and cargo.
const TRUST_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
];

/// The `PATH` of a command in an image with this environment.
pub fn search_path(env: &BTreeMap<String, String>) -> &str {
    env.get("PATH").map_or(DEFAULT_PATH, String::as_str)
}

/// Each later source overrides the earlier: the defaults, the image, the profile's secrets, the request.
pub fn exec_for(live: &Live, profile: &Profile, command: &Command) -> Exec {
    let on_terminal = matches!(command.stdin, Stdin::Terminal(_));
    let (user, home) = if command.as_root { ("root", "/root") } else { ("sandbox", "/home/sandbox") };
    // `nproc` and numerical libraries would otherwise count every core of the host.
    let threads = live.limits.cpus.ceil().to_string();
    let defaults = [
        ("PATH", DEFAULT_PATH),
        ("HOME", home),
        ("USER", user),
        ("LOGNAME", user),
        ("LANG", "C.UTF-8"),
        ("OMP_NUM_THREADS", &threads),
    ];
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let mut env: BTreeMap<_, _> =
        defaults.into_iter().chain(on_terminal.then_some(("TERM", "xterm"))).map(owned).collect();
    env.extend(live.env.clone());
    for name in profile.secrets.keys() {
        env.extend(TRUST_VARIABLES.map(|variable| owned((variable, TRUST_BUNDLE))));
        env.insert(name.clone(), placeholder(name));
    }
    env.extend(command.env.clone());
    let stdin_path = command.stdin_path().map(ToString::to_string);
    Exec {
        program: command.program.clone(),
        cwd: command.cwd.to_string(),
        env,
        stdin_path,
        on_terminal,
        as_root: command.as_root,
    }
}
