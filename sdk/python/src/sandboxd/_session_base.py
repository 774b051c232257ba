"""What every function of a session shares: its name, its generation, and the life of a call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from . import errors
from ._calls import Call
from ._channel import Channel
from .v1 import session_pb2


class SessionBase:
    def __init__(self, channel: Channel, info: session_pb2.Session, generation: int) -> None:
        self._channel = channel
        self._info = info
        self._generation = generation

    @property
    def info(self) -> session_pb2.Session:
        """The session as it was when opened, reset or restored, with its profile and limits."""
        return self._info

    @property
    def generation(self) -> int:
        """The generation of the workspace that requests rely on."""
        return self._generation

    def _ref(self) -> session_pb2.SessionRef:
        info = self._info
        return session_pb2.SessionRef(org=info.org, conversation=info.conversation, generation=self._generation)

    @asynccontextmanager
    async def _call(self, request_id: str | None, wait: bool) -> AsyncIterator[Call]:
        call = Call(self._channel, request_id, wait)
        try:
            yield call
        except errors.SandboxError as error:
            error.request_id = call.request_id
            if isinstance(error, errors.WorkspaceReset):
                self._generation = int(error.metadata["generation"])
            raise
        except BaseException as error:
            # Only a caller who chose the id can come back for the call.
            if not request_id:
                is_cut_off = not isinstance(error, Exception | GeneratorExit)
                await self._channel.transport.clean_up(call.abandon(self._info if is_cut_off else None))
            raise
