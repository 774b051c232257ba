import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from footprint import adopt_orphans, leave_the_mounts, leave_the_network

from .killer import Killer
from .ledger import CHECKS, Ledger
from .sabotage import Sabotaged
from .sites import Cluster, Guest, Site
from .trial import HostCrashes, Trial

UNCHECKED_IN_GUEST = {"all or nothing", "grants", "links", "leases", "limit on storage"} | {
    check for check in CHECKS if check.startswith("leaked")
}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/stress", description="Random work on a daemon that keeps being killed.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    parser.add_argument("--kills", type=int, default=20, help="default: 20")
    parser.add_argument("--calls", type=int, default=Killer.most_calls, help="the most between two kills; default: 60")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--cluster", action="store_true", help="use three nodes, with PostgreSQL and a bucket")
    kinds.add_argument("--host-crashes", action="store_true", help="run the daemon in a guest, and kill that")
    kinds.add_argument("--sabotage", action="store_true", help="break every promise, and pass if every check fails")
    options = parser.parse_args()
    Killer.most_calls = options.calls

    adopt_orphans()
    # Whatever a broken egress let through would reach nothing.
    leave_the_network()
    if options.sabotage:
        leave_the_mounts()
    directory, began = Path(tempfile.mkdtemp(prefix="stress-")).resolve(), time.monotonic()
    site = (Cluster if options.cluster else Guest if options.host_crashes else Site)(directory)
    trial = (Sabotaged if options.sabotage else HostCrashes if options.host_crashes else Trial)(site, options.seed)
    print(f"seed {options.seed}", flush=True)
    try:
        with site:
            asyncio.run(trial.run(options.kills))
    except Exception:
        traceback.print_exc()
        passed = False
        report(trial.ledger, "unfinished", CHECKS)
    else:
        passed = set(trial.ledger.failures) == set(CHECKS if options.sabotage else ())
        report(trial.ledger, "holds", [it for it in CHECKS if not (options.host_crashes and it in UNCHECKED_IN_GUEST)])
    print(f"{'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s, with seed {options.seed}")
    if passed:
        shutil.rmtree(directory)
    else:
        (directory / "failures.json").write_text(json.dumps(trial.ledger.failures, indent=2))
        print(f"the daemon's state, its log and every failure are in {directory}")
    return int(not passed)


def report(ledger: Ledger, otherwise: str, checks: Iterable[str]) -> None:
    for group, counts in groupby(sorted(ledger.counts.items()), lambda item: item[0].partition("/")[0]):
        print(f"{group}: {', '.join(f'''{name.partition('/')[2]} {count}''' for name, count in counts)}")
    for check in checks:
        failures = list(dict.fromkeys(ledger.failures.get(check, ())))
        print(f"{check:28}{f'broken {len(failures)} times' if failures else otherwise}")
        for failure in failures[:3]:
            print(f"    {failure}")


sys.exit(main())
