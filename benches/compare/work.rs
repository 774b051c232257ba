//! Moving bytes, and doing a real job, beside the same on the host.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use anyhow::Result;

use crate::{daemon::*, measure::*};

const ROOMY: &str = "profiles.default.limits = { file_size = '2GiB', transfer_in = '99GiB', transfer_out = '99GiB' }\n";
const GIB: usize = 1 << 30;

/// Unpacks a small project, compiles its C, and runs its tests.
const JOB: &str = "rm -rf project; tar xzf project.tgz; cd project; for c in *.c; do gcc -O2 -fPIC -c $c; done; \
                   gcc -shared -o libjob.so *.o; pytest-3 -q";
const PROJECT: &str = r#"mkdir project; cd project
    for i in $(seq 40); do
        for j in $(seq 20); do echo "int f${i}_$j(int n) { int s = 0; while (n) s += n-- % $((j + 1)); return s; }"; done >m$i.c
        printf 'import ctypes, pytest\n@pytest.mark.parametrize("n", range(20))\ndef test(n):
    assert ctypes.CDLL("./libjob.so").f%s_1(n) == (n + 1) // 2\n' $i >test_$i.py
    done
    mkdir data; for i in $(seq 2000); do echo $i >data/$i; done
    cd ..; tar czf project.tgz project"#;

pub async fn transfer() -> Result<()> {
    let large = [("stage", "files put -c c data"), ("read", "files get -c c data copy")];
    compare("1 GiB", "head -c 768M /dev/urandom | base64 | head -c 1G >data", "copy", &large).await?;
    let small = "mkdir data; seq -f %999g 10000 | split -l 1 -a 4 - data/";
    compare("10,000 files", small, "copy/*", &[("stage", "files put -c c data")]).await
}

/// With a daemon of its own, whose memory so shows this work alone.
async fn compare(what: &str, make: &str, copies: &str, ways: &[(&str, &str)]) -> Result<()> {
    let daemon = Daemon::start(ROOMY).await?;
    let mut table = Table::default();
    let base = format!("{what}, cp and sha256sum");
    let dir = daemon.dir.path();
    let status = format!("/proc/{}/status", daemon.pid());
    shell(dir, make)?;
    daemon.open("first").await?;
    let before = proc_sum(&status, &["VmRSS"])?;
    for round in 0..3 {
        let tidy = || shell(dir, "rm -rf copy; sync -f .");
        tidy()?;
        table.time(&base, async { shell(dir, &format!("cp -r data copy; sha256sum {copies}")) }).await?;
        daemon.open(&round.to_string()).await?;
        for (way, words) in ways {
            tidy()?;
            let words = words.replace("-c c", &format!("-c {round}"));
            table.time(&format!("{what}, {way}"), async { daemon.cli(dir, &words) }).await?;
        }
        daemon.delete(&round.to_string()).await?;
    }
    table.print(|_| &base);
    println!("  the daemon's memory rose by at most {:.0} MiB", (proc_sum(&status, &["VmHWM"])? - before) / 1024.0);
    Ok(())
}

pub async fn egress() -> Result<()> {
    let network = "network.hosts = { 'local.test' = '127.0.0.1' }\n\
                   profiles.default.network = { allow = ['local.test:8000'], allow_private = ['127.0.0.1/32'] }";
    let daemon = Daemon::start(&format!("{ENABLED}{network}")).await?;
    let mut table = Table::default();
    let server = TcpListener::bind("127.0.0.1:8000")?;
    std::thread::spawn(move || {
        let block = vec![0; 1 << 20];
        for mut client in server.incoming().flatten() {
            let _ = client
                .read(&mut [0; 4096])
                .and_then(|_| write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {GIB}\r\n\r\n"));
            let _ = (0..GIB / block.len()).try_for_each(|_| client.write_all(&block));
        }
    });
    let _relay = Started(program(&["socat", "TCP-LISTEN:8001,bind=127.0.0.1,fork", "TCP:127.0.0.1:8000"]).spawn()?);
    daemon.open("c").await?;
    for _ in 0..5 {
        let fetch = |place: &str| format!("curl -fsS -o /dev/null http://{place}/");
        table.time("1 GiB through sandboxd", daemon.run("c", line(&fetch("local.test:8000")))).await?;
        table.time("1 GiB through socat", async { shell(daemon.dir.path(), &fetch("127.0.0.1:8001")) }).await?;
    }
    table.print(|_| "1 GiB through socat");
    Ok(())
}

pub async fn job() -> Result<()> {
    let daemon = Daemon::start(ENABLED).await?;
    let mut table = Table::default();
    shell(daemon.dir.path(), PROJECT)?;
    daemon.cli(daemon.dir.path(), "files put -c c project.tgz")?;
    for _ in 0..7 {
        table.time("on the host", async { shell(daemon.dir.path(), JOB) }).await?;
        table.time("in a session", daemon.run("c", line(&format!("set -e; {JOB}")))).await?;
    }
    table.print(|_| "on the host");
    Ok(())
}
