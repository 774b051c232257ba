"""Moving a project in and out: what is left out, times, links, review and broken streams."""

import asyncio
import hashlib
import os
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from harness import ENABLED
from relay import Relay
from sandboxd import AsyncClient, Client, File, errors
from sandboxd._save import Disk
from sandboxd.v1.call_pb2 import FILE_KIND_DIRECTORY, FILE_KIND_FILE
from sandboxd.v1.sandbox_pb2 import FolderPart, ReadFileResponse

LONG_AGO = 1_000_000_000_123_456_000


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(ENABLED)


@pytest.fixture
def session(client, request):
    session = client.open(request.node.name)
    yield session
    session.delete()


def make(top: Path, files: dict[str, bytes]) -> Path:
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    return top


def contents(top: Path) -> dict[str, bytes]:
    files = (path for path in top.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(top)): path.read_bytes() for path in files}


def staged(session, folder: str) -> set[str]:
    files = session.list_files(folder, recursive=True)
    return {file.path.removeprefix(f"/workspace/{folder}/") for file in files if file.kind == FILE_KIND_FILE}


def git(folder: Path, *words: str) -> str:
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *author, *words], cwd=folder, env=env, text=True)


def test_an_upload_skips_special_files_with_a_note(session, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(make(tmp_path, {".git/HEAD": b""}))
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(".git/monitor.ipc")
    session.stage({"app": Path()})
    assert staged(session, "app") == {".git/HEAD"}
    assert [note.split("'")[1] for note in caplog.messages] == [f"{tmp_path}/.git/monitor.ipc", f"{tmp_path}/pipe"]
    with pytest.raises(ValueError, match="neither"):
        session.stage({"pipe": Path("pipe")})


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ([], set()),
        ("*.log", {"a.log", "src/b.log"}),
        (["*.log", "!src/b.log"], {"a.log"}),
        (["*.log", "!src"], {"a.log", "src/b.log"}),
        (["build"], {"build/out", "src/build"}),
        (["build/"], {"build/out"}),
        (["./build"], {"build/out"}),
        (["src/**", "!src/build"], {"src/b.log"}),
    ],
)
def test_exclude_takes_patterns_as_in_gitignore(session, tmp_path, exclude, left_out):
    names = {"a.log", "build/out", "src/b.log", "src/build", ".gitignore"}
    session.stage({"app": make(tmp_path, dict.fromkeys(names, b"*"))}, exclude=exclude)
    assert staged(session, "app") == names - left_out


def test_a_name_that_is_not_utf8_is_refused_until_it_is_excluded(session, tmp_path):
    make(tmp_path, {os.fsdecode(b"bad\xff"): b"", "good": b""})
    with pytest.raises(ValueError, match=r"bad.*not UTF-8; exclude it"):
        session.stage({"app": tmp_path})
    session.stage({"app": tmp_path}, exclude=["bad*"])
    assert staged(session, "app") == {"good"}


@pytest.mark.parametrize("folder", [".", "app", "app/only"])
def test_gitignore_leaves_out_what_git_does(session, tmp_path, folder):
    rules = {
        ".gitignore": b"\xef\xbb\xbf*.log\r\n# note\r\n/top\r\napp/made/\r\ntags\r\nbad\\\r\n[z-a]\r\nspace \r\n",
        "app/.gitignore": b"!keep.log\n!sub/\n/here\ncache/**\n!cache/keep\n\\#hash\n\xff\n",
        "app/only/.gitignore": b"*\n!*/\n!*.c\n",
    }
    names = "top a.log private space app/top app/keep.log app/b.log app/sub/c.log app/sub/here app/here app/made/x"
    names += " app/cache/keep app/cache/x app/#hash app/private app/only/a.c app/only/d/b.c app/only/d/b.o"
    make(tmp_path, {".gitignore": b"*.c\ntop\n"})
    repository = make(tmp_path / "repository", rules | dict.fromkeys(names.split(), b""))
    git(repository, "init", "-q")
    make(repository, {".git/info/exclude": b"private\n", ".git/refs/tags/v1": b""})
    session.stage({"in": repository / folder}, gitignore=True)
    found = staged(session, "in")
    expected = git(repository / folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert {name for name in found if not name.startswith(".git/")} == set(expected)
    assert (".git/refs/tags/v1" in found) == (folder == ".")


def test_gitignore_stops_at_the_bounds_of_a_repository(session, tmp_path):
    make(tmp_path, {".gitignore": b"*", "plain/.gitignore": b"a", "plain/a": b"", "plain/b": b"", "plain/inner/a": b""})
    git(tmp_path / "plain/inner", "init", "-q")
    session.stage({"plain": tmp_path / "plain"}, gitignore=True, exclude=[".git"])
    assert staged(session, "plain") == {".gitignore", "b", "inner/a"}


def test_a_worktree_has_its_repositorys_excludes(session, tmp_path):
    git(tmp_path, "init", "-q", "main")
    git(tmp_path / "main", "commit", "-q", "--allow-empty", "-m", "first")
    git(tmp_path / "main", "worktree", "add", "-q", "../side")
    make(tmp_path, {"main/.git/info/exclude": b"private", "side/private": b"", "side/public": b""})
    session.stage({"side": tmp_path / "side"}, gitignore=True)
    assert staged(session, "side") == {".git", "public"}


def test_times_are_kept_both_ways(session, tmp_path):
    source = make(tmp_path / "in", {"sub/file": b"x"})
    (source / "sub/link").symlink_to("file")
    for name in ("sub/file", "sub"):
        os.utime(source / name, ns=(0, LONG_AGO))
    session.stage({"tree": source, "single": source / "sub/file"})
    assert session.run("stat -c %.6Y tree/sub tree/sub/file single").stdout == b"1000000000.123456\n" * 3
    session.fetch("tree", tmp_path / "tree", recursive=True)
    session.fetch("single", tmp_path / "single")
    assert {(tmp_path / name).stat().st_mtime_ns for name in ("tree/sub", "tree/sub/file", "single")} == {LONG_AGO}


def test_a_link_is_replaced_unless_it_is_followed(session):
    session.run("echo old >target; ln -s target followed; ln -s target replaced")
    session.stage({"followed": "new"}, follow_links=True)
    session.stage({"replaced": "other"})
    assert session.run("cat target; find . -type l").stdout == b"new./followed\n"


def test_a_tilde_is_the_home_unless_it_is_a_files_name(session, tmp_path):
    source = make(tmp_path / "in", {"~": b"b"})
    session.stage({"~/note": "a", "~": source, ".": source})
    assert session.run("cat ~/note ~/~ ./~").stdout == b"abb"
    session.fetch("~", tmp_path / "home", recursive=True)
    assert contents(tmp_path / "home").items() >= {("note", b"a"), ("~", b"b")}


def test_a_folder_comes_out_whole_in_one_call(daemon, session, tmp_path):
    files = {f"many/{n}": str(n).encode() for n in range(1100)} | {"large": os.urandom(5 << 20), "nothing": b""}
    session.stage({f"out/{name}": content for name, content in files.items()})
    session.run("mkdir out/empty; chmod 4777 out/large; chmod 600 out/nothing")
    make(tmp_path, {"large": b"old", "mine": b"kept"})
    session.fetch("out", tmp_path, recursive=True)
    assert contents(tmp_path) == files | {"mine": b"kept"}
    assert (tmp_path / "empty").is_dir()
    assert [(tmp_path / name).stat().st_mode & 0o7722 for name in ("large", "nothing")] == [0o700, 0o600]
    calls = daemon.json(f"calls list -c {session.info.conversation}")
    assert [call["function"] for call in calls] == ["read_file", "run_command", "stage_files"]


@pytest.mark.parametrize("path", ["out/", "./out/.", "/workspace/out", "link", "out/sub/.."])
def test_a_folder_can_be_named_in_any_way(session, tmp_path, monkeypatch, path):
    session.run("mkdir -p out/sub; echo a >out/sub/a; ln -s out link")
    monkeypatch.chdir(tmp_path)
    session.fetch(path, ".", recursive=True)
    assert contents(tmp_path) == {"sub/a": b"a\n"}


def test_only_a_recursive_fetch_takes_a_folder(session, tmp_path):
    session.stage({"out/a": "a"})
    with pytest.raises(errors.IsADirectory):
        session.fetch("out", tmp_path / "out")
    session.fetch("out/a", tmp_path / "a", recursive=True)
    assert os.listdir(tmp_path) == ["a"]


def test_links_come_out_only_if_they_stay_inside(session, tmp_path, caplog):
    inside = {"docs/index.md": "../README.md", "docs/top": "./..", "same": "./docs/index.md", "dangling": "none"}
    outside = {"absolute": "/workspace/out/README.md", "up": "..", "docs/back": "../../out", "via": "docs/top/.."}
    links = "; ".join(f"ln -s {target} {name}" for name, target in (inside | outside).items())
    odd = "mkfifo pipe; mkdir \"$(printf 'bad\\377')\"; touch \"$(printf 'bad\\377')/file\""
    assert session.run(f"mkdir -p out/docs; cd out; echo read >README.md; {links}; {odd}").ok
    for _ in range(2):
        caplog.clear()
        session.fetch("out", tmp_path, recursive=True)
        made = {str(path.relative_to(tmp_path)): os.readlink(path) for path in tmp_path.rglob("*") if path.is_symlink()}
        assert made == inside and contents(tmp_path) == {"README.md": b"read\n"}
        skipped = {note.split("'")[1].removeprefix("/workspace/out/") for note in caplog.messages}
        assert skipped == {*outside, "pipe", "bad\ufffd", "bad\ufffd/file"}


def test_a_fetch_never_writes_through_a_local_link(session, tmp_path):
    make(tmp_path, {"elsewhere/file": b"mine", "out/other": b""})
    (tmp_path / "out/folder").symlink_to("../elsewhere")
    (tmp_path / "out/file").symlink_to("../elsewhere/file")
    session.stage({"out/folder/file": "theirs", "out/file": "theirs"})
    session.fetch("out", tmp_path / "out", recursive=True)
    assert contents(tmp_path / "elsewhere") == {"file": b"mine"}
    assert contents(tmp_path / "out") == {"folder/file": b"theirs", "file": b"theirs", "other": b""}


@pytest.mark.parametrize(
    ("path", "digest_of", "problem"),
    [
        ("/top/file", b"other", "not those that were sent"),
        ("/top/file", None, "not those that were sent"),
        ("/top/../file", b"data", "outside"),
        ("/top/..", b"data", "outside"),
        ("/topmost/file", b"data", "outside"),
    ],
)
def test_a_damaged_or_misplaced_file_is_not_kept(tmp_path, path, digest_of, problem):
    """The real daemon sends no such stream."""
    sha256 = hashlib.sha256(digest_of).hexdigest() if digest_of else ""
    part = FolderPart(file=File(path=path, kind=FILE_KIND_FILE, mode=0o644), data=b"data", sha256=sha256)
    with closing(Disk(tmp_path / "out")) as disk, pytest.raises(errors.SandboxError, match=problem):
        disk.begin(File(path="/top", kind=FILE_KIND_DIRECTORY))
        disk.write(ReadFileResponse(parts=[part]))
        disk.finish()
    assert contents(tmp_path) == {}


def test_a_folder_is_one_review(start_daemon, tmp_path):
    daemon = start_daemon('[functions]\nread_file = "confirm"')
    with Client(daemon.addr) as client, Client(daemon.addr, token=daemon.token("alice", "approver")) as approver:
        session = client.open("test")
        session.stage({"out/a": "a", "out/sub/b": "b"})
        with pytest.raises(errors.ApprovalPending) as waiting:
            session.fetch("out", tmp_path / "out", recursive=True, wait=False)
        assert os.listdir(tmp_path) == []
        approver.approve(waiting.value.call)
        session.fetch("out", tmp_path / "out", recursive=True, request_id=waiting.value.request_id, wait=False)
        assert contents(tmp_path / "out") == {"a": b"a", "sub/b": b"b"}
        session.stage({"out/unreviewed": "c"})
        with pytest.raises(errors.FileChanged):
            session.fetch("out", tmp_path / "out", recursive=True, request_id=waiting.value.request_id)
    assert [call["function"] for call in daemon.json("calls list")].count("read_file") == 1


def test_an_upload_is_not_spoiled_by_a_time_that_changes_while_it_waits(start_daemon, tmp_path, background):
    daemon = start_daemon('[functions]\nstage_files = "confirm"')
    with Client(daemon.addr) as client, Client(daemon.addr, token=daemon.token("alice", "approver")) as approver:
        upload = background.submit(client.open("test").stage, {"app": make(tmp_path, {"sub/a": b"a"})})
        with closing(approver.watch_pending()) as pending:
            call = next(pending)
        os.utime(tmp_path / "sub", ns=(0, LONG_AGO))
        approver.approve(call)
        upload.result()


@pytest.mark.parametrize(
    ("mode", "error"), [("disabled", errors.FunctionDisabled), ("confirm", errors.ApprovalPending)]
)
def test_the_mode_of_list_files_holds_for_a_folder_and_not_for_a_file(start_daemon, tmp_path, mode, error):
    with Client(start_daemon(f'[functions]\nlist_files = "{mode}"').addr) as client:
        session = client.open("test")
        session.stage({"out/a": "a"})
        for _ in range(2):
            session.fetch("out/a", tmp_path / "a", recursive=mode == "disabled", request_id="file", wait=False)
        with pytest.raises(error):
            session.fetch("out", tmp_path / "out", recursive=True, wait=False)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.anyio
async def test_broken_streams_leave_a_whole_folder_and_one_note_each(daemon, tmp_path, caplog):
    files = {"a": b"a", "sub/large": os.urandom(12 << 20), "z": b"z"}
    source = make(tmp_path / "in", files)
    os.mkfifo(source / "pipe")
    (source / "out").symlink_to("..")
    (source / "link").symlink_to("a")
    with Relay(daemon) as relay:
        async with AsyncClient(relay.addr) as client:
            session = await client.open("broken")
            relay.cut_after(3 << 20, "up")
            await session.stage({"tree": source})
            relay.cut_after(6 << 20, "down")
            await session.fetch("tree", tmp_path / "out", recursive=True)
    assert contents(tmp_path / "out") == files and os.readlink(tmp_path / "out/link") == "a"
    assert (relay.cuts, len(caplog.messages)) == (2, 2)


@pytest.mark.anyio
async def test_a_cancelled_fetch_leaves_no_partial_file(daemon, tmp_path, monkeypatch):
    loop = asyncio.get_running_loop()
    write = Disk.write

    def write_and_cancel(disk, response):
        write(disk, response)
        if os.listdir(tmp_path):
            loop.call_soon_threadsafe(fetch.cancel)

    monkeypatch.setattr(Disk, "write", write_and_cancel)
    async with AsyncClient(daemon.addr) as client:
        session = await client.open("cancelled")
        await session.stage({"out/large": bytes(8 << 20)})
        fetch = asyncio.create_task(session.fetch("out", tmp_path, recursive=True))
        with pytest.raises(asyncio.CancelledError):
            await fetch
    assert os.listdir(tmp_path) == []
