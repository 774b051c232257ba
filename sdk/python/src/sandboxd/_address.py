"""Where the daemon is, and how a channel to it is set up."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

import grpc

_SYSTEM_SOCKET = Path("/run/sandboxd/sandboxd.sock")
_OPTIONS: dict[str, int | str] = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A stream may be silent for as long as an approval takes, so only pings find a dead peer.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_receive_message_length": 16 << 20,
    # An error's details travel as metadata, and may quote long paths.
    "grpc.max_metadata_size": 1 << 20,
}


@dataclass(frozen=True)
class Address:
    target: str
    credentials: grpc.ChannelCredentials | None
    options: list[tuple[str, int | str]]


def resolve(addr: str | None, ca: str | os.PathLike[str] | None) -> Address:
    addr = addr or os.environ.get("SANDBOXD_ADDR") or f"unix:{_default_socket()}"
    options = list(_OPTIONS.items())
    if addr.startswith("unix:"):
        # gRPC would send the escaped path as the authority, which is no valid host.
        options.append(("grpc.default_authority", "localhost"))
        return Address(f"unix:{quote(os.path.abspath(addr.removeprefix('unix:').removeprefix('//')))}", None, options)
    url = urlsplit(addr)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"the address {addr!r} must start with unix:, https:// or http://")
    if url.scheme == "https":
        ca = ca or os.environ.get("SANDBOXD_CA")
        credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None)
        return Address(f"dns:///{url.netloc}", credentials, options)
    if not _is_loopback(url.hostname):
        raise ValueError(f"{addr} would carry the token in the clear; use https://")
    return Address(f"dns:///{url.netloc}{'' if url.port else ':80'}", None, options)


def _default_socket() -> Path:
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        base = Path(runtime)
    else:
        base = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    own = base / "sandboxd/sandboxd.sock"
    return own if os.path.exists(own) and os.geteuid() != 0 else _SYSTEM_SOCKET


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
