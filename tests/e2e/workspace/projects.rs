//! Moving whole projects in and out.

use crate::harness::*;

/// Each entry's kind, time, link target and content.
const DESCRIBE: &str = r"find . -mindepth 1 \( -type l -printf '%p -> %l\n' -o -printf '%p %y %Ts\n' \) | LC_ALL=C sort; find . -type f | LC_ALL=C sort | xargs cat | cksum";

async fn reads_so_far(daemon: &Daemon) -> usize {
    daemon
        .api
        .records(ListToolCallsRequest::default())
        .await
        .iter()
        .filter(|call| call.function != "stage_files")
        .count()
}

#[tokio::test]
async fn a_project_comes_back_as_it_went_in_with_one_call_each_way() {
    let daemon = Daemon::start(ENABLED).await;
    let dir = daemon.dir.path();
    let make = r"mkdir -p project/{docs,many,empty}; cd project; echo hello >README.md; ln -s ../README.md docs/index.md
        head -c 700K /dev/urandom >large; head -c 200K /dev/urandom >medium; touch nothing
        for number in $(seq 2500); do echo $number >many/$number; done
        touch -d '2020-02-03 04:05:06' README.md large docs many empty";
    host_shell(dir, make).await;
    let before = host_shell(&dir.join("project"), DESCRIBE).await;
    daemon.words("files put -c c project").await.ok();
    daemon.words("files get -c c project back").await.ok();
    assert_eq!(reads_so_far(&daemon).await, 1);
    assert_eq!(host_shell(&dir.join("back"), DESCRIBE).await, before);
    assert_eq!(daemon.open("c").await.sh(&format!("cd project; {DESCRIBE}")).await, before);
}

#[tokio::test]
async fn an_upload_leaves_out_sockets_and_what_it_is_told_to() {
    let daemon = Daemon::start(ENABLED).await;
    let make = r#"mkdir -p p/{.git,build,src/gen}; cd p; touch .git/config build/a src/{a.py,a.log,keep.log,gen/b} notes.txt
        printf '\xef\xbb\xbfbuild/\r\n*.log\r\n!keep.log\r\nconfig\r\n.*\r\n' >.gitignore; echo gen >src/.gitignore
        python3 -c 'import socket as s; s.socket(s.AF_UNIX).bind(".git/ipc")'"#;
    host_shell(daemon.dir.path(), make).await;
    let staged = daemon.words("files put -c c p --gitignore --exclude *.txt --exclude .gitignore").await.ok();
    assert!(staged.stderr.contains("skipped") && staged.stderr.contains(".git/ipc"), "{}", staged.stderr);
    let list = "find . -type f | LC_ALL=C sort | xargs";
    assert_eq!(daemon.open("c").await.sh(list).await, "./p/.git/config ./p/src/a.py ./p/src/keep.log\n");
    daemon.words("files put -c all p").await.ok();
    assert_eq!(daemon.open("all").await.sh("find . -type f | wc -l").await, "9\n");
    daemon.words("run -c c --gitignore true").await.fails_with("--stage");
}

#[tokio::test]
async fn no_link_of_a_fetched_folder_leads_out_of_it() {
    let daemon = Daemon::start(ENABLED).await;
    let make = "mkdir -p p/{d,data}; cd p; touch data/f; ln -s .. d/top; ln -s ../.. d/out; ln -s top/.. d/chain; ln -s /etc root";
    daemon.open("c").await.sh(make).await;
    host_shell(daemon.dir.path(), "mkdir -p into/p elsewhere; ln -s ../../elsewhere into/p/data").await;
    daemon.words("files get -c c p into").await.ok();
    let found = host_shell(daemon.dir.path(), "find into elsewhere ! -type d | LC_ALL=C sort | xargs").await;
    assert_eq!(found, "into/p/d/top into/p/data/f\n");
}

#[tokio::test]
async fn a_folder_takes_one_review_and_obeys_the_mode_of_listing() {
    let daemon = Daemon::start(&format!("{ENABLED}read_file = 'confirm'")).await;
    let workspace = daemon.open("c").await;
    workspace.sh("mkdir p; echo a >p/a; echo b >p/b").await;
    let approve = async {
        let pending = ListToolCallsRequest { state: CallState::Pending.into(), ..Default::default() };
        until("the read is pending", async || !daemon.api.records(pending.clone()).await.is_empty()).await;
        let call = daemon.api.call(&daemon.api.records(pending).await[0].id).await;
        daemon.api.approve(&call).await.unwrap()
    };
    let (fetched, call) = tokio::join!(daemon.words("files get -c c p"), approve);
    fetched.ok();
    assert_eq!(host_shell(daemon.dir.path(), "cat p/*").await, "a\nb\n");

    workspace.sh("echo later >p/c").await;
    let again =
        ReadFileRequest { request_id: call.request_id, path: "p".into(), recursive: true, ..Default::default() };
    assert_eq!(reason(workspace.read_as(again).await), "FILE_CHANGED");

    daemon.reconfigure(&format!("{ENABLED}list_files = 'confirm'")).await.ok();
    daemon.words("files get -c c p/a").await.ok();
    daemon.reconfigure(&format!("{ENABLED}list_files = 'disabled'")).await.ok();
    daemon.words("files get -c c p").await.fails_with("list_files");
    daemon.words("files get -c c p/c").await.ok();
    let search = ReadFileRequest { search: Some(Search::default()), ..Default::default() };
    assert_eq!(reason(workspace.read_as(search).await), "FUNCTION_DISABLED");
}

#[tokio::test]
async fn a_tilde_is_the_home_and_a_link_is_written_through_on_request() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.put("~/n.txt", "home\n").await.unwrap();
    host_shell(daemon.dir.path(), "echo new >f").await;
    workspace.sh("echo old >target; ln -s target kept; ln -s target replaced; ln -s absent dangling").await;
    for words in ["f ~", "f kept --follow-links", "f replaced", "f dangling --follow-links"] {
        daemon.words(&format!("files put -c c {words}")).await.ok();
    }
    let look = "cat ~/n.txt ~/f target absent; find . -type l | sort | xargs; test ! -e '~'";
    assert_eq!(workspace.sh(look).await, "home\nnew\nnew\nnew\n./dangling ./kept\n");

    let edit = |of: &[u8]| vec![FilePart { replaces_sha256: sha256(of), ..file("target", "edited") }];
    assert_eq!(reason(workspace.stage_as("", edit(b"old\n")).await), "FILE_CHANGED");
    workspace.stage_as("", edit(b"new\n")).await.unwrap();
    assert_eq!(workspace.read("kept").await.unwrap(), "edited");
}
