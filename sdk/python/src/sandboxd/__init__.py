"""The client of sandboxd, which gives AI-agent conversations isolated Linux workspaces."""

from . import errors
from ._blocking import Client, Session
from ._client import AsyncClient
from ._result import Result
from ._session import AsyncSession
from .errors import SandboxError
from .v1.call_pb2 import Artifact, File, Grant, Snapshot, ToolCall

__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncSession",
    "Client",
    "File",
    "Grant",
    "Result",
    "SandboxError",
    "Session",
    "Snapshot",
    "ToolCall",
    "errors",
]
