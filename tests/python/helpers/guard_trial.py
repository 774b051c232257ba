"""Works on each project as an agent would, and counts what the credential guard does. Run by scripts/measure-guard."""

import random
import string
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from harness import ENABLED, Daemon
from sandboxd import Client, errors

#: Each is a prefix, and the length of its random part.
TOKENS = [("ghp_", 36), ("glrt-", 20), ("xapp-1-", 64), ("GOCSPX-", 28), ("cio", 32), ("dckr_pat_", 27), ("whsec_", 32)]
TOKENS += [("SecretAccessKey: ", 40), ("SessionToken: ", 400), ("postgres://app:", 24)]


def outcome(daemon: Daemon, act: Callable[..., object]) -> tuple[str, list[str]]:
    """Whether a call passed, was refused, or asked. One that asks is approved, and its marked files are returned."""
    try:
        act(wait=False)
    except errors.CredentialDetected:
        return "refused", []
    except errors.ApprovalPending as pending:
        files = daemon.json(f"calls show {pending.call.id}")["files"]
        daemon.cli(f"calls approve {pending.call.id} --yes")
        act(request_id=pending.request_id)
        return "asked", [file["path"] for file in files if "credential" in file["marks"]]
    return "passed", []


def work_on(daemon: Daemon, client: Client, project: Path) -> str:
    session = client.open(project.name)
    counts: Counter[str] = Counter()
    first, marked = outcome(daemon, lambda **how: session.stage({".": project}, **how))
    counts[first] += 1
    for path in marked:
        edited = {path: b"\n" + session.read(path)}
        counts[outcome(daemon, lambda edited=edited, **how: session.stage(edited, **how))[0]] += 1
        published = outcome(daemon, lambda path=path, **how: session.publish(path, **how))[0]
        counts[published] += 1
        if published == "refused":
            print(f"  refused: {path}")

    chance = random.Random(project.name)
    sources = sorted(path for path in project.rglob("*") if path.suffix in {".py", ".js", ".rs"} and path.is_file())
    found = 0
    for prefix, length in TOKENS:
        source = chance.choice(sources)
        lines = source.read_bytes().splitlines(keepends=True)
        token = prefix + "".join(chance.choices(string.ascii_letters + string.digits, k=length)) + "@db.example.org"
        lines.insert(chance.randint(0, len(lines)), f'\nKEY = "{token}"\n'.encode())
        planted = {str(source.relative_to(project)): b"".join(lines)}
        found += outcome(daemon, lambda planted=planted, **how: session.stage(planted, **how))[0] == "asked"
    session.delete()
    summary = f"{len(marked):3} files marked, {counts['asked']} asked, {counts['refused']} refused"
    return f"{project.name:16}{summary}, {found} of {len(TOKENS)} planted tokens found"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        daemon = Daemon(Path(directory), f'{ENABLED}publish_files = "enabled"')
        daemon.start()
        try:
            with Client(daemon.addr) as client:
                for project in map(Path, sys.argv[1:]):
                    print(work_on(daemon, client, project), flush=True)
        finally:
            daemon.close()


if __name__ == "__main__":
    main()
