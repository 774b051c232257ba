"""Times a short command through E2B's Python SDK and through sandboxd's, in turns."""

import statistics
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from door import Door
from harness import REPOSITORY

ROUNDS = 10
TIMING = """
import time
for turn in range(120):
    began, worked = time.perf_counter(), time.process_time()
    run("true")
    if turn >= 20:
        print(time.perf_counter() - began, time.process_time() - worked)
"""
CLIENTS = {
    "sandboxd": ("python", "import sandboxd; run = sandboxd.Client().open('bench').run"),
    "e2b 2.68": ("e2b/newest", "import e2b; run = e2b.Sandbox.create().commands.run"),
    "e2b 2.31": ("e2b/pinned", "import e2b; run = e2b.Sandbox.create().commands.run"),
}


def main() -> None:
    samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in CLIENTS}
    with tempfile.TemporaryDirectory() as directory, closing(Door(Path(directory))) as door:
        door.start()
        key = door.key("free")
        env = {name: value for name, value in door.env(key).items() if not name.lower().endswith("_proxy")}
        for _ in range(ROUNDS):
            for name, (folder, start) in CLIENTS.items():
                command = [REPOSITORY / "target" / folder / "bin/python", "-c", start + TIMING]
                lines = subprocess.check_output(command, env=env | door.variables(key), text=True).splitlines()
                samples[name] += [tuple(1000 * float(word) for word in line.split()) for line in lines]
    net = {name: statistics.median(wall - own for wall, own in times) for name, times in samples.items()}
    print("| Client | In all, ms | Less the client's processor time, ms | Ratio |\n|---|---|---|---|")
    for name, times in samples.items():
        whole = statistics.median(wall for wall, _ in times)
        print(f"| {name} | {whole:.1f} | {net[name]:.1f} | {net[name] / net['sandboxd']:.2f} |")


main()
