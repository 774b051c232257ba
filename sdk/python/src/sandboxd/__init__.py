"""The client of sandboxd, which gives AI-agent conversations isolated Linux workspaces."""

from . import errors
from ._blocking import Client, Command, Forward, Session
from ._client import AsyncClient
from ._command import AsyncCommand, Output
from ._forward import AsyncForward
from ._result import Result
from ._session import AsyncSession
from .errors import SandboxError
from .v1.call_pb2 import Artifact, File, Grant, Link, Snapshot, ToolCall

__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncCommand",
    "AsyncForward",
    "AsyncSession",
    "Client",
    "Command",
    "File",
    "Forward",
    "Grant",
    "Link",
    "Output",
    "Result",
    "SandboxError",
    "Session",
    "Snapshot",
    "ToolCall",
    "errors",
]
