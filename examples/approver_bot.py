"""An approver that lets plain commands run on small text files, and leaves other functions to a person.

usage: SANDBOXD_TOKEN=APPROVERS_TOKEN python examples/approver_bot.py

Its rules show the API. They are no security boundary: a staged script can do whatever the sandbox allows.
"""

import re
from contextlib import suppress

from sandboxd import Client, ToolCall, errors

PROGRAMS = {"cat", "head", "ls", "python3", "wc"}
MAX_FILE_SIZE = 1 << 20


def objection(call: ToolCall) -> str | None:
    command = call.command
    if not re.fullmatch(r"[\w ./=-]*", command.shell):
        return "Send one plain command, with no shell syntax."
    words = list(command.argv) or command.shell.split()
    if not words or words[0] not in PROGRAMS:
        return f"Use one of these programs: {', '.join(sorted(PROGRAMS))}."
    if command.as_root or command.env:
        return "Run it as the ordinary user, with no variables."
    if any(file.size > MAX_FILE_SIZE for file in call.files):
        return "A file is too large to review."
    return None


def has_binary_file(client: Client, call: ToolCall) -> bool:
    return any(b"\0" in client.read_review_file(call, file.path) for file in call.files if file.sha256)


def decide(client: Client, call: ToolCall) -> None:
    if reason := objection(call) or (has_binary_file(client, call) and "Use only text files."):
        client.reject(call, reason)
        print(f"rejected {call.id}: {reason}", flush=True)
    else:
        client.approve(call)
        print(f"approved {call.id}", flush=True)


def main() -> None:
    with Client() as client:
        for call in client.watch_pending(all_files=False):
            if call.function != "run_command":
                continue
            try:
                decide(client, call)
            except (errors.Unavailable, errors.Unauthenticated):
                raise
            except errors.SandboxError as error:
                # Such as when someone else decided first, or a file changed under the review.
                print(f"left {call.id}: {error.reason}", flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
