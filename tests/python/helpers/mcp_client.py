"""The official MCP client, made blocking, on either of the daemon's transports."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import httpx2
import jsonschema
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, Tool

from harness import BINARY, PATIENCE, REPOSITORY, Daemon, until

#: A configuration that opens the HTTP transport.
HTTP = '[server]\nmcp = "127.0.0.1:0"\n'
#: Where scripts/test-python installs each npm package.
NPM = REPOSITORY / "target/mcp"


class Model:
    """Uses tools as a model would. Each result is checked against its tool's output schema, errors too."""

    def __init__(self, portal: BlockingPortal, client: Client) -> None:
        self._portal, self.client = portal, client
        self._schemas: dict[str, Any] = {}

    def tools(self) -> dict[str, Tool]:
        tools = {tool.name: tool for tool in self._portal.call(self.client.list_tools).tools}
        self._schemas = {name: tool.output_schema for name, tool in tools.items()}
        return tools

    def result(self, name: str, /, progress: Any = None, **arguments: Any) -> CallToolResult:
        if not self._schemas:
            self.tools()
        result = self._portal.call(partial(self.client.call_tool, name, arguments, progress_callback=progress))
        if schema := self._schemas.get(name):
            jsonschema.Draft202012Validator(schema).validate(result.structured_content)
        return result

    def call(self, name: str, /, **arguments: Any) -> Any:
        """The structured content of a result that is no error."""
        result = self.result(name, **arguments)
        assert not result.is_error, result
        return result.structured_content

    def failure(self, name: str, /, **arguments: Any) -> Any:
        """That of an error, which must say what to do next."""
        result = self.result(name, **arguments)
        assert result.is_error and result.structured_content["next"], result
        assert json.loads(text(result)) == result.structured_content
        return result.structured_content

    def reason(self, name: str, /, **arguments: Any) -> str:
        return self.failure(name, **arguments)["error"]["reason"]

    def pending(self, name: str, /, **arguments: Any) -> str:
        """The id of a call that the server pauses."""
        call = self.call(name, **arguments)["id"]
        report = self.resume(call, past=("queued",)).structured_content
        assert report["state"] == "pending" and "get_tool_call" in report["next"], report
        return call

    def resume(self, call: str, past: tuple[str, ...] = ("pending", "queued", "running")) -> CallToolResult:
        def moved_on() -> CallToolResult | None:
            result = self.result("get_tool_call", id=call)
            return None if (result.structured_content or {}).get("state") in past else result

        return until(f"the call is no longer {past}", moved_on)


def text(result: CallToolResult) -> str:
    return "".join(block.text for block in result.content if block.type == "text")


def url(daemon: Daemon) -> str:
    return f"http://127.0.0.1:{daemon.port('mcp')}/mcp"


@contextmanager
def connect(
    daemon: Daemon, token: str | None, transport: str = "http", options: Any = None, **whose: str
) -> Iterator[Model]:
    """`whose` has the conversation, user, agent and wait, as flags or headers. `options` go to the client."""

    @asynccontextmanager
    async def over_http() -> AsyncIterator[Any]:
        headers = {"Authorization": f"Bearer {token}"} | {f"Sandboxd-{key}": value for key, value in whose.items()}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False, verify=False) as http,
            streamable_http_client(url(daemon), http_client=http, max_sse_event_size=None) as streams,
        ):
            yield streams

    flags = [f"--{key}={value}" for key, value in whose.items()]
    stdio = StdioServerParameters(command=str(BINARY), args=["mcp", *flags], env=daemon.env(token))
    client = Client(
        over_http() if transport == "http" else stdio,
        read_timeout_seconds=PATIENCE,
        **options or {},
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Model(portal, client)
