"""Times `true` in sandboxd and in Sandlock, each through its Python package. The argument is the daemon's address."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import sandlock

from sandboxd import Client

ROUNDS = 200
GAP = 0.025


def main() -> None:
    peer = sandlock.Sandbox(fs_readable=["/usr", "/bin", "/lib", "/lib64", "/etc"])
    with Client(sys.argv[1]) as client:
        session = client.open("bench")
        sides: dict[str, Callable[[], bool]] = {
            "subprocess.run": lambda: subprocess.run(["/bin/true"]).returncode == 0,
            "sandboxd": lambda: session.run(["/bin/true"]).ok,
            "Sandlock": lambda: peer.run(["/bin/true"]).success,
        }
        times: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, run in sides.items():
                time.sleep(GAP)
                began = time.perf_counter()
                assert run(), f"{name} failed"
                times[name].append(1000 * (time.perf_counter() - began))
    for name, own in times.items():
        print(f"  {name:16} median {statistics.median(own):6.2f} ms, p99 {sorted(own)[ROUNDS * 99 // 100]:6.2f} ms")


main()
