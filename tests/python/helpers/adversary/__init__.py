"""What the two adversaries share: their seeds, and a plain gRPC channel."""

import os

import grpc

from harness import Daemon


def seeds(default: str) -> list[int]:
    """The seeds in `ADVERSARY_SEEDS`, or else in `default`. Both are written like `7` or `1-8,20`."""
    chosen: list[int] = []
    for part in os.environ.get("ADVERSARY_SEEDS", default).split(","):
        first, _, last = part.partition("-")
        chosen += range(int(first), int(last or first) + 1)
    return chosen


def channel_to(daemon: Daemon) -> grpc.Channel:
    """Unlike the SDK, it sends each request exactly as written, and only once."""
    return grpc.insecure_channel(daemon.addr, [("grpc.default_authority", "localhost")])
