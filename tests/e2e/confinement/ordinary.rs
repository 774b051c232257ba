//! A workspace feels like ordinary Linux. Each line has broken in some sandbox, or stands for a kind that has.

use crate::harness::*;

#[rustfmt::skip]
const CASES: &[(&str, &str)] = &[
    ("python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))'", "[1, 2]\n"),
    ("echo one >/dev/stdout; echo two >/dev/stderr; cat <(echo three)", "one\nthree\n"),
    (r#"whoami >/dev/null && id -gn >/dev/null && touch ~/.probe && rm ~/.probe "$(mktemp)" && echo ok"#, "ok\n"),
    ("git init -q r && cd r && git config user.name t && git config user.email t@example.org && touch f && git add -A && git commit -qm m && git log --format=%s && cd .. && rm -rf r", "m\n"),
    (r#"getent hosts localhost >/dev/null && getent hosts "$(hostname)" >/dev/null && echo ok"#, "ok\n"),
    ("echo hi >f; python3 -m http.server 8123 --bind 127.0.0.1 >/dev/null 2>&1 & curl -s --retry 100 --retry-connrefused --retry-delay 1 127.0.0.1:8123/f; kill $!", "hi\n"),
    (r#"mkdir a b && touch a/f && ln a/f b/g && python3 -c 'import os; os.rename("a/f", "b/f")' && ls b"#, "f\ng\n"),
    ("cat; echo done", "done\n"),
    (r#"printf 'one\n\ntwo'"#, "one\n\ntwo"),
    (r#"printf '\303'; sleep 0.3; printf '\251'"#, "é"),
    ("echo 'int main(){return 7;}' >m.c && cc m.c -o m && { ./m; echo $?; }", "7\n"),
    ("echo 'a 2' | awk '{print $2 * 21}'", "42\n"),
    ("python3 -c 'import concurrent.futures as f; print(sum(f.ProcessPoolExecutor(2).map(abs, [-1, -2])))'", "3\n"),
    ("python3 -c 'import os, pty; m, s = pty.openpty(); print(os.ttyname(s)[:9], open(os.ttyname(s)).isatty())'", "/dev/pts/ True\n"),
    (r#"python3 -c 'import socket as s; a = s.socket(s.AF_UNIX); a.bind("/tmp/s"); a.listen(); s.socket(s.AF_UNIX).connect("/tmp/s"); s.create_server(("", 80)); print(1)'"#, "1\n"),
    (r#"python3 -c 'import sqlite3; c = sqlite3.connect("d"); print(c.execute("pragma journal_mode=wal").fetchone()[0])'"#, "wal\n"),
    (r#"node -e 'require("child_process").exec("echo hi", (_, out) => console.log(out.trim(), require("os").userInfo().username))'"#, "hi sandbox\n"),
    ("yes | head -n 1; echo ${PIPESTATUS[0]}", "y\n141\n"),
    ("mkfifo p; echo through >p & cat p; flock p.lock echo locked", "through\nlocked\n"),
    ("sleep 600 & ps -o pid= -p $! | grep -c .; kill $!", "1\n"),
    ("mkdir t; echo x >t/f; chmod 751 t/f; tar czf t.tgz t; rm -r t; tar xzf t.tgz; stat -c '%a %U' t/f", "751 sandbox\n"),
    ("head -c 4 /dev/urandom | wc -c; echo x >/dev/null; echo x >/dev/shm/f; echo x >/var/tmp/f; ip -o link | grep -c lo", "4\n1\n"),
    ("printf é | wc -m; umask; getconf _NPROCESSORS_ONLN >/dev/null", "1\n0022\n"),
    ("mvn -version | grep -c 'Apache Maven'", "1\n"),
    ("echo 1 >/run/a.pid; mkdir /var/run/server; cat /var/run/a.pid; flock /var/lock/l grep -cE '^[0-9a-f]{32}$' /etc/machine-id", "1\n1\n"),
];

#[tokio::test]
async fn ordinary_programs_print_what_they_print_on_plain_linux() {
    let daemon = Daemon::start(ENABLED).await;
    for (number, (line, want)) in CASES.iter().enumerate() {
        let workspace = daemon.open(&number.to_string()).await;
        assert_eq!(workspace.sh(line).await, *want, "{line}");
        workspace.delete(false).await;
    }
}

#[tokio::test]
async fn node_sizes_its_heap_to_the_memory_limit() {
    let daemon = Daemon::start(&format!("profiles.default.limits.memory = '512MiB'\n{ENABLED}")).await;
    let heap = daemon.open("c").await.sh("node -p 'v8.getHeapStatistics().heap_size_limit'").await;
    assert!(heap.trim().parse::<u64>().unwrap() <= 512 << 20, "{heap}");
}

#[tokio::test]
async fn programs_count_only_the_cpus_of_the_limit() {
    let daemon = Daemon::start(&format!("profiles.default.limits.cpus = 0.5\n{ENABLED}")).await;
    let python = "import os, multiprocessing as m; print(os.cpu_count(), m.cpu_count(), len(os.sched_getaffinity(0)))";
    let node = "os.cpus().length + ' ' + (os.availableParallelism?.() ?? 1)";
    let line = format!("python3 -c '{python}'; node -p \"{node}\"; env -i nproc; ps -o lstart= $$ | wc -l");
    assert_eq!(daemon.open("c").await.sh(&line).await, "1 1 1\n1 1\n1\n1\n");
}

#[tokio::test]
async fn as_root_the_host_image_has_a_package_s_file_in_etc_only_while_it_is_unchanged() {
    let mut daemon = Daemon::start(ENABLED).await;
    let look = "test -s /etc/maven/settings.xml && echo present; grep -rl canary-Zq7 /etc; true";
    let pristine = r"printf ' /etc/maven/settings.xml %s\n' $(md5sum <settings.xml | cut -c-32) >status";
    let mount =
        r#"mount --bind settings.xml /etc/maven/settings.xml; mount --bind status /var/lib/dpkg/status; exec "$@""#;
    let mount = format!("cd {}; {mount}", daemon.dir.path().display());
    for (change, want) in
        [(format!("echo a >settings.xml; {pristine}"), "present\n"), ("echo canary-Zq7 >>settings.xml".into(), "")]
    {
        host_shell(daemon.dir.path(), &change).await;
        daemon.stop(nix::sys::signal::SIGTERM).await;
        daemon.restart_under(&["unshare", "--mount", "sh", "-ec", &mount, "sh"]).await;
        assert_eq!(daemon.open("c").await.sh(look).await, want);
    }
}
