"""Files, and watching them."""

import asyncio
import io
import os
from datetime import UTC, datetime

import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    SandboxException,
)

from door import inside
from harness import PATIENCE, until


def test_a_file_is_written_and_read_in_each_way(sandbox):
    written = sandbox.files.write("notes/žluť.txt", "kůň")
    assert (written.name, written.path) == ("žluť.txt", "/home/user/notes/žluť.txt")
    assert sandbox.files.read("~/notes/žluť.txt") == sandbox.commands.run("cat notes/*").stdout == "kůň"
    data = os.urandom(5 << 20)
    for source, options in ((data, {}), (io.BytesIO(data), {}), (data, {"gzip": True}), (b"", {})):
        sandbox.files.write("/tmp/data", source, **options)
        expected = data if source else b""
        assert sandbox.files.read("/tmp/data", format="bytes") == expected
        assert b"".join(sandbox.files.read("/tmp/data", format="stream")) == expected


def test_many_files_are_one_call(door, sandbox):
    written = sandbox.files.write_files([{"path": f"many/{n} č", "data": f"{n}\r\n--"} for n in range(1100)])
    assert [it.path for it in written] == [f"/home/user/many/{n} č" for n in range(1100)]
    assert len(door.calls(sandbox.sandbox_id)) == 1
    assert (len(sandbox.files.list("many")), sandbox.files.read("many/7 č")) == (1100, "7\r\n--")


@pytest.mark.parametrize("name", ["back\\slash", 'q"uote', "line\nbreak", "end\\", "a%22b"])
def test_a_name_that_a_form_would_change_is_written_only_alone(sandbox, name):
    with pytest.raises(InvalidArgumentException, match="write that file alone"):
        sandbox.files.write_files([{"path": path, "data": ""} for path in ("plain", name)])
    sandbox.files.write(name, "")
    assert [it.name for it in sandbox.files.list(".")] == [name]


def test_entries_are_described_and_listed(sandbox):
    sandbox.commands.run("mkdir -p a/b/c; printf abc >a/f; chmod 640 a/f; touch -d @1700000000 a/f; ln -s f a/link")
    info = sandbox.files.get_info("a/f")
    assert (info.name, info.path, info.type, info.size) == ("f", "/home/user/a/f", FileType.FILE, 3)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "user", "user")
    assert info.modified_time.replace(tzinfo=UTC) == datetime.fromtimestamp(1_700_000_000, UTC)
    assert (sandbox.files.get_info("a").type, sandbox.files.get_info("a/link").symlink_target) == (FileType.DIR, "f")
    assert [it.name for it in sandbox.files.list("a")] == ["b", "f", "link"]
    assert [it.name for it in sandbox.files.list(".", depth=2)] == ["a", "b", "f", "link"]
    sandbox.files.write("a/link", "through")
    assert sandbox.files.read("a/f") == "through"


def test_folders_are_made_and_entries_moved_and_removed(sandbox):
    assert sandbox.files.make_dir("a/b") and not sandbox.files.make_dir("a/b")
    sandbox.files.write_files([{"path": "one", "data": "1"}, {"path": "a/two", "data": "2"}])
    assert sandbox.files.rename("one", "a/two").path == "/home/user/a/two"
    assert (sandbox.files.exists("one"), sandbox.files.read("a/two")) == (False, "1")
    for _ in range(2):
        sandbox.files.remove("a")
    assert not sandbox.files.exists("a")


def test_each_mistake_has_its_exception(sandbox):
    files = sandbox.files
    files.write("file", "")
    sandbox.commands.run("ln -s nowhere dangling")
    assert files.exists("dangling") and not files.exists("file/below")
    for attempt in (files.read, files.list, files.get_info, files.watch_dir, lambda path: files.rename(path, "b")):
        with pytest.raises(FileNotFoundException):
            attempt("missing")
    for attempt, path in ((files.read, "."), (files.list, "file"), (files.make_dir, "file"), (files.watch_dir, "file")):
        with pytest.raises(InvalidArgumentException):
            attempt(path)
    with pytest.raises(SandboxException, match="/usr/file"):
        files.write("/usr/file", "")
    for attempt in (files.read, files.list):
        with pytest.raises(SandboxException, match="does not offer file calls as anyone but"):
            attempt(".", user="root")


def test_an_upload_that_is_too_large_or_malformed_stages_nothing(door):
    with Sandbox.create("small") as sandbox:
        for is_compressed in (False, True):
            with pytest.raises(SandboxException, match="file_size"):
                sandbox.files.write("large", bytes(50 << 20), gzip=is_compressed)
        form = inside(sandbox) | {"Content-Type": "multipart/form-data; boundary=b"}
        part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n'
        for body in (part + b"\r\ncut off", part + b"\r\nwhole\r\n--b\r\nX: " + b"x" * 400_000, b""):
            assert door.ask("/files", form, body)[0] == 400
        assert sandbox.files.list(".") == []


def changes(watcher, last):
    seen = []
    until("the last change", lambda: seen.extend(watcher.get_new_events()) or last in [it.name for it in seen])
    return [(it.type.value, it.name) for it in seen if it.name != last]


def test_a_watcher_reports_each_kind_of_change(sandbox):
    sandbox.files.make_dir("w/old")
    flat, deep = (sandbox.files.watch_dir("w", recursive=recursive) for recursive in (False, True))
    sandbox.files.write("w/a", "1")
    sandbox.files.make_dir("w/1")
    for watcher in (flat, deep):
        assert changes(watcher, "1") == [("create", "a"), ("write", "a")]
    sandbox.files.write("w/a", "2")
    sandbox.commands.run("cd w; chmod +x a; mv a b; rm b; mkdir old/new; echo >old/new/c; mkdir 2")
    expected = [("write", "a"), ("chmod", "a"), ("rename", "a"), ("create", "b"), ("remove", "b")]
    assert changes(flat, "2") == expected
    assert changes(deep, "2") == [*expected, ("create", "old/new"), ("create", "old/new/c"), ("write", "old/new/c")]
    sandbox.commands.run("cd w; mv old /tmp; touch /tmp/old/new/gone; mkdir 3")
    assert not [name for _, name in changes(deep, "3") if "gone" in name]
    flat.stop()
    sandbox.files.remove("w")
    with pytest.raises(SandboxException, match="has been removed"):
        changes(deep, "never")


def test_a_watcher_that_has_lost_changes_says_so(sandbox):
    watcher = sandbox.files.watch_dir(".")
    limit = int(sandbox.commands.run("cat /proc/sys/fs/inotify/max_queued_events").stdout)
    sandbox.commands.run(f"for ((n = 0; n < {limit}; n++)); do echo >>a; echo >>b; done")
    with pytest.raises(SandboxException, match="more changed than the watch could keep"):
        for _ in range(100):
            watcher.get_new_events()


def test_the_asyncio_client(door):
    async def work():
        sandbox = await AsyncSandbox.create()
        events, screen = asyncio.Queue(), asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", events.put_nowait)
        await sandbox.files.write("file", "hello")
        assert (await asyncio.wait_for(events.get(), PATIENCE)).name == "file"
        await watch.stop()
        await asyncio.to_thread(until, "it has ended", lambda: door.calls(sandbox.sandbox_id, "--outcome cancelled"))

        copying = await sandbox.commands.run("cat file - >copy", background=True, stdin=True)
        await sandbox.commands.send_stdin(copying.pid, " there")
        await sandbox.commands.close_stdin(copying.pid)
        assert (await copying.wait()).exit_code == 0
        terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), on_data=screen.put_nowait)
        assert await asyncio.wait_for(screen.get(), PATIENCE) and await terminal.kill()
        assert await sandbox.pause() and await (await sandbox.connect()).files.read("copy") == "hello there"
        assert await sandbox.kill()

    asyncio.run(work())
