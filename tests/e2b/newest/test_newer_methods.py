"""What e2b 2.31 lacks."""

import pytest
from e2b import FileType, Sandbox, SandboxException, SandboxNotRunningException, SandboxQuery


def test_forks_are_separate_copies(door):
    with Sandbox.create(envs={"A": "1"}, metadata={"kind": "forked"}) as parent:
        parent.files.write("file", "shared")
        first, second = parent.fork(count=2, timeout=500)
        first.files.write("file", "own")
        assert [it.commands.run("cat file; echo $A").stdout for it in (parent, first, second)] == [
            "shared1\n",
            "own1\n",
            "shared1\n",
        ]
        query = SandboxQuery(metadata={"kind": "forked"}, template="base", started_after=first.get_info().started_at)
        listed = Sandbox.list(query, order="asc").next_items()
        assert [it.sandbox_id for it in listed] == [first.sandbox_id, second.sandbox_id]
    assert first.kill() and second.kill()
    with pytest.raises(SandboxNotRunningException):
        first.commands.run("true")


def test_input_is_streamed_and_another_shell_is_chosen(sandbox):
    counting = sandbox.commands.run("wc -c", background=True, stdin=True)
    sandbox.commands.stream_input(counting.pid, (b"x" * 100_000 for _ in range(50)))
    counting.close_stdin()
    assert counting.wait().stdout == "5000000\n"
    assert sandbox.commands.run("print(6 * 7)", shell=["python3", "-c"]).stdout == "42\n"


def test_a_link_says_what_it_leads_to(sandbox):
    sandbox.commands.run("ln -s /tmp link")
    info = sandbox.files.get_info("link")
    assert (info.type, info.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)


def test_creating_again_under_one_key_gives_one_sandbox(door):
    with Sandbox.create(idempotency_key="once") as first:
        assert Sandbox.create(idempotency_key="once").sandbox_id == first.sandbox_id


def test_memory_and_other_sizes_are_refused(sandbox):
    with pytest.raises(SandboxException, match="does not offer memory in a snapshot"):
        sandbox.create_snapshot(mode="full")
    with pytest.raises(SandboxException, match="other sizes than the profile's"):
        Sandbox.create("small", memory_mb=512)
    assert Sandbox.create("small", memory_mb=256).kill()
