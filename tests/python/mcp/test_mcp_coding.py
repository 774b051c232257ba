"""What a coding agent needs of the MCP server: editing, searching, and arguments as models really send them."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ENABLED
from mcp_client import HTTP, connect, text

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
PROJECT = r"""mkdir -p .git/objects node_modules/x build src/deep; touch .git/objects/{1..200}; echo build >.gitignore
echo 'def needle' | tee .git/config node_modules/x/a.py build/a.py src/notes.txt >/dev/null
printf 'one\r\ndef needle():\r\n' >src/deep/a.py; printf 'def needle\0' >src/a.pyc; mkfifo src/pipe.py"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(HTTP + ENABLED)


@pytest.fixture
def model(daemon):
    with connect(daemon, None, "stdio", conversation=uuid.uuid4().hex, wait="2m") as model:
        yield model


def sh(model, line):
    return model.call("run_command", command=line).get("stdout", "")


def test_the_tool_list_is_small(model):
    tools = [tool.model_dump(by_alias=True, exclude_none=True) for tool in model.tools().values()]
    assert len(json.dumps(tools)) < 20_000


@pytest.mark.parametrize(
    "arguments",
    [
        {"timeout_seconds": "30", "env": {"N": 7}},
        {"timeout_seconds": 30.0, "env": '{"N": "7"}', "as_root": "False"},
        {"timeout_seconds": "30.0", "env": {"N": "7"}, "cwd": None, "reason": None, "stdin": None},
    ],
)
def test_an_argument_that_can_mean_only_one_thing_is_taken(model, arguments):
    assert model.call("run_command", command="echo $N", **arguments)["stdout"] == "7\n"


@pytest.mark.parametrize("arguments", [{"timeout_seconds": "soon"}, {"timeout_seconds": -1.5}, {"cwd": []}, {"env": 1}])
def test_a_wrong_argument_is_named(model, arguments):
    [name] = arguments
    assert name in model.failure("run_command", command="true", **arguments)["error"]["message"]


def test_an_image_comes_with_no_structured_content_to_hide_it(model):
    model.call("write_file", path="dot.png", content=PNG, base64=True)
    result = model.result("read_file", path="dot.png")
    assert result.structured_content is None and result.content[0].data == PNG
    assert json.loads(text(result))["files"][0]["path"] == "/workspace/dot.png"


def test_an_edit_changes_only_its_text_and_keeps_the_link_the_mode_and_the_line_ends(model):
    sh(model, r"printf '\xef\xbb\xbfa\r\nb\r\nb\r\n\xff' >real; chmod 750 real; ln -s real link")
    for old, problem in [("b", "2 times"), ("c", "not in the file"), ("", "empty")]:
        assert problem in model.failure("edit_file", path="link", old_string=old, new_string="x")["error"]["message"]
    model.call("edit_file", path="link", old_string="a\nb", new_string="x\ny\nb")
    model.call("edit_file", path="link", old_string="b", new_string="z", replace_all=True)
    check = r"printf '\xef\xbb\xbfx\r\ny\r\nz\r\nz\r\n\xff' | cmp - real && stat -c %a real && readlink link"
    assert sh(model, check) == "750\nreal\n"
    model.call("write_file", path="link", content="whole")
    assert sh(model, "cat real") == "whole"


def test_edits_that_are_sent_at_once_all_take_effect(model):
    sh(model, "seq -f '<%g>' 12 >f")
    with ThreadPoolExecutor(12) as pool:
        edit = lambda n: model.call("edit_file", path="f", old_string=f"<{n}>", new_string="done")  # noqa: E731
        list(pool.map(edit, range(1, 13)))
    assert sh(model, "cat f") == "done\n" * 12


def test_an_edit_goes_on_once_its_read_is_approved(start_daemon):
    daemon = start_daemon(f'{ENABLED}read_file = "confirm"')
    with connect(daemon, None, "stdio", conversation="c", wait="50ms") as model:
        model.resume(model.call("write_file", path="f", content="old")["id"])
        edit = {"path": "f", "old_string": "old", "new_string": "new"}
        paused = model.call("edit_file", **edit)
        assert "read_id" in paused["next"]
        daemon.cli(f"calls approve {paused['id']} --yes")
        model.resume(paused["id"])
        model.resume(model.call("edit_file", read_id=paused["id"], **edit)["id"])
        search = model.pending("search_files", pattern="new")
        daemon.cli(f"calls approve {search} --yes")
        assert model.resume(search).structured_content["content"] == "/workspace/f:1:new\n"


def test_a_search_finds_a_projects_own_files(model):
    sh(model, PROJECT)

    def search(**arguments):
        return model.call("search_files", **arguments)["content"].replace("/workspace/", "").splitlines()

    assert (
        search(pattern=r"needle.*:$") == search(pattern="(?i)NEEDLE", glob="*.py") == ["src/deep/a.py:2:def needle():"]
    )
    assert search(pattern="needle", path="src") == ["src/deep/a.py:2:def needle():", "src/notes.txt:1:def needle"]
    assert search(glob="src/**/a.*") == ["src/a.pyc", "src/deep/a.py"]
    assert search(pattern="needle", path="node_modules") == ["node_modules/x/a.py:1:def needle"]
    assert search(pattern="absent") == []
    assert "the pattern" in model.failure("search_files", pattern="(")["error"]["message"]
    assert model.reason("search_files", path="absent") == "FILE_NOT_FOUND"

    sh(model, "seq 100000 >many")
    first = model.call("search_files", pattern="[0-9]", path="many")
    assert first["content"].startswith("/workspace/many:1:1\n") and first["next_offset"]
    assert "stopped at its limit" in model.call("search_files", pattern="[0-9]", offset=250 << 10)["content"]


def test_a_recursive_listing_leaves_out_tools_folders(model):
    sh(model, PROJECT)
    paths = [file["path"] for file in model.call("list_files", recursive=True)["files"]]
    assert "/workspace/src/deep/a.py" in paths and not any(".git/" in it or "node_modules" in it for it in paths)
    assert len(model.call("list_files", path=".git", recursive=True)["files"]) == 100


def test_a_range_of_lines_is_read_in_pages(model):
    sh(model, "seq 100000 >f")
    assert model.call("read_file", path="f", start_line=99_999)["content"] == "99999\n100000\n"
    assert model.call("read_file", path="f", end_line=2)["content"] == "1\n2\n"
    assert model.call("read_file", path="f", start_line=200_000)["content"] == ""
    assert model.reason("read_file", path="f", start_line=3, end_line=2) == "INVALID_ARGUMENT"
    lines = {"path": "f", "start_line": 50_000, "end_line": 54_000}
    first = model.call("read_file", **lines)
    second = model.call("read_file", offset=first["next_offset"], **lines)
    assert (first["content"] + second["content"]).split() == [str(n) for n in range(50_000, 54_001)]
    assert "next_offset" not in second
