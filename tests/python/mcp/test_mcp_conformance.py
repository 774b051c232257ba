"""The protocol's conformance suite. docs/mcp.md says why its other scenarios do not apply."""

import base64
import json
import re
import subprocess
from http.client import HTTPConnection
from pathlib import Path

import playwright
import pytest

from harness import PATIENCE
from mcp_client import HTTP, NPM
from mcp_server import Quiet, listening, said, serving

# The suite needs Node 22, which is newer than many distributions have.
NODE = Path(playwright.__file__).parent / "driver/node"
DATA = base64.b64encode(b"data").decode()
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://resource", "mimeType": "text/plain", "text": "Embedded."}}
#: The tools that scenarios ask for by name. A connection has them, so they pass through the gate.
FIXTURES = {
    "test_simple_text": said("This is a simple text response for testing."),
    "test_image_content": {"content": [IMAGE]},
    "test_audio_content": {"content": [{"type": "audio", "data": DATA, "mimeType": "audio/wav"}]},
    "test_embedded_resource": {"content": [RESOURCE]},
    "test_multiple_content_types": {"content": [*said("Several:")["content"], IMAGE, RESOURCE]},
    "test_error_handling": said("This tool intentionally returns an error for testing", isError=True),
    "json_schema_2020_12_tool": None,
}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "region": {"type": "string", "x-mcp-header": "Region"}},
    "allOf": [{"anyOf": [{"required": ["address"]}, {"required": ["region"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["region"]},
    "else": {},
    "additionalProperties": False,
}
COMMON = [
    "dns-rebinding-protection",
    "json-schema-2020-12",
    "tools-list",
    *(f"tools-call-{it}" for it in ("simple-text", "image", "audio", "embedded-resource", "mixed-content", "error")),
]
APPLICABLE = {
    "2025-11-25": ["server-initialize", "ping"],
    "2026-07-28": [
        "server-stateless",
        "server-sse-multiple-streams",
        "caching",
        "http-header-validation",
        "input-required-result-unsupported-methods",
        "input-required-result-validate-input",
    ],
}
#: Checks, within those, that need prompts, resources, logging or requests to the client.
FEATURES_NOT_OFFERED = (
    "sep-2549-prompts-",
    "sep-2549-resources-",
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
    "sep-2575-http-server-no-independent-requests-on-stream",
    "sep-2575-server-no-log-without-loglevel",
)


@pytest.fixture(scope="module")
def proxy(start_module_daemon):
    """Adds the headers that the suite cannot send, and the connection's name to the fixtures'."""
    with serving() as other:
        daemon = start_module_daemon(f'{HTTP}[connections.suite]\nurl = "{other.url}"')
        for name, result in FIXTURES.items():
            other.define(name, result, inputSchema={"type": "object"} if result else SCHEMA)
            daemon.cli(f"connections accept suite.{name} --effect read --yes")
        port, token = daemon.port("mcp"), daemon.token("suite", "runtime")

        class Proxy(Quiet):
            def relay(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                headers = {name.lower(): value for name, value in self.headers.items()}
                for name in FIXTURES:
                    body = body.replace(f'"{name}"'.encode(), f'"suite__{name}"'.encode())
                if headers.get("mcp-name") in FIXTURES:
                    headers["mcp-name"] = f"suite__{headers['mcp-name']}"
                for name in {"host", "origin"} & set(headers):
                    headers[name] = headers[name].replace(f":{self.server.server_port}", f":{port}")
                headers |= {"authorization": f"Bearer {token}", "sandboxd-conversation": "suite"}
                upstream = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
                upstream.request(self.command, self.path, body, headers | {"content-length": str(len(body))})
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() not in ("transfer-encoding", "content-length"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read().replace(b'"suite__', b'"'))
                upstream.close()

            do_GET = do_POST = do_DELETE = relay

        with listening(Proxy) as own:
            yield f"http://127.0.0.1:{own}/mcp"


@pytest.mark.parametrize("version", APPLICABLE)
def test_the_applicable_scenarios_pass(proxy, version, tmp_path):
    suite = [NODE, NPM / "conformance/node_modules/.bin/conformance", "server", "--url", proxy, "--suite", "all"]
    subprocess.run([*suite, "--spec-version", version, "-o", tmp_path], capture_output=True, timeout=PATIENCE)
    # Each folder is server-SCENARIO-TIME.
    results = {re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", it.parent.name): it for it in tmp_path.glob("*/checks.json")}
    for scenario in [*COMMON, *APPLICABLE[version]]:
        checks = json.loads(results[scenario].read_text())
        checks = [check for check in checks if not check["id"].startswith(FEATURES_NOT_OFFERED)]
        assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == [], scenario
        assert any(check["status"] == "SUCCESS" for check in checks), scenario
