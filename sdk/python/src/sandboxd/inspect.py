"""The sandbox provider "sandboxd" for Inspect AI. Each sample gets a session of its own."""

import asyncio
import errno
import os
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncClient, AsyncSession, errors

__all__ = ["SandboxdConfig", "SandboxdEnvironment"]

_ERRNO = {
    errors.FileNotFound: errno.ENOENT,
    errors.FileAccessDenied: errno.EACCES,
    errors.IsADirectory: errno.EISDIR,
    errors.NotADirectory: errno.ENOTDIR,
    errors.NotARegularFile: errno.EINVAL,
    errors.DiskLimit: errno.ENOSPC,
}
_REFUSALS = (errors.Rejected, errors.ApprovalExpired, errors.FunctionDisabled, errors.CredentialDetected)
_OUTAGES = (errors.Unavailable, errors.Interrupted, errors.ProviderError, errors.Draining, errors.ConcurrencyLimit)
_OWN_USER = (None, "sandbox", "1000")
# The provider's own commands do not trust the image's PATH, since they may run as root.
_SYSTEM_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}


class SandboxdConfig(BaseModel, frozen=True, extra="forbid"):
    """Whose sessions they are. A string in place of this names the profile."""

    profile: str = ""
    org: str = ""
    user: str = ""
    agent: str = ""
    scope: str = "inspect"


class SandboxdEnvironment(SandboxEnvironment):
    """Finds the daemon through SANDBOXD_ADDR, SANDBOXD_TOKEN and SANDBOXD_CA."""

    def __init__(self, client: AsyncClient, session: AsyncSession) -> None:
        super().__init__()
        self._client = client
        self._session = session

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandboxdConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        """The daemon's default `commands_per_user`: more samples at once would queue."""
        return 4

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, BaseModel):
            config = SandboxdConfig(profile=config or "")
        client = AsyncClient()
        try:
            return {"default": cls(client, await client.open(f"inspect-{uuid.uuid4()}", **config.model_dump()))}
        except BaseException:
            await client.close()
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            async with own._client:
                await own._session.delete()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        info = self._session.info
        words = ["sandboxd", "shell", "-c", info.conversation, "--org", info.org, "--user", info.user]
        words += ["--agent", info.agent, *(["--root"] if user == "root" else [])]
        return SandboxConnection(type="sandboxd", command=shlex.join(words))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        # The daemon's timeout ends background jobs too, and Inspect's tools leave a server that later calls need.
        is_tool = bool(cmd) and cmd[0].endswith("/inspect-sandbox-tools")
        async with asyncio.timeout(timeout if is_tool else None):
            code, stdout, stderr = await self._run(cmd, user, input, cwd or "", env, None if is_tool else timeout)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        return ExecResult(code == 0, code, _text(stdout[-limit:]), _text(stderr[-limit:]))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        if user in _OWN_USER:
            with _translated(file):
                await self._session.stage({file: contents})
        else:
            await self._file_command('mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', file, user, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit, limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        if user in _OWN_USER:
            with _translated(file):
                data = await self._session.read(file, length=limit + 1)
        else:
            if (kept := self._session.info.profile.limits.output_bytes - 1) < limit:
                limit, limit_text = kept, f"{kept} bytes"
            data = await self._file_command(f'head -c {limit + 1} <"$1"', file, user)
        if len(data) > limit:
            raise OutputLimitExceededError(limit_text, None)
        return data.decode() if text else data

    async def _file_command(self, script: str, file: str, user: str | None, stdin: str | bytes | None = None) -> bytes:
        """The API's file functions have only the rights of `sandbox`, so other users go through a command."""
        code, stdout, stderr = await self._run(["/bin/sh", "-c", script, "sh", file], user, stdin, "", _SYSTEM_ENV)
        if code == 0:
            return stdout
        message = _text(stderr).strip()
        number = errno.ENOENT if message.endswith("No such file") else errno.EIO
        raise OSError(next((n for n in _ERRNO.values() if message.endswith(os.strerror(n))), number), message, file)

    async def _run(
        self,
        argv: list[str],
        user: str | None,
        stdin: str | bytes | None,
        cwd: str,
        env: dict[str, str] | None,
        timeout: int | None = None,
    ) -> tuple[int, bytes, bytes]:
        profile = self._session.info.profile
        as_root = user not in _OWN_USER
        if as_root and not profile.writable_root:
            raise SandboxUserUnsupportedError(f'only a profile with root = "writable" can run commands as {user!r}')
        if as_root and user not in ("root", "0"):
            argv = ["/usr/sbin/runuser", "-u", str(user), "--", *argv]
        longest = profile.limits.max_command_timeout.ToTimedelta().total_seconds()
        seconds = min(timeout or longest, longest)
        with _translated(cwd):
            try:
                result = await self._session.run(argv, cwd=cwd, env=env, timeout=seconds, stdin=stdin, as_root=as_root)
            except errors.CommandNotFound as error:
                if f"(os error {errno.EACCES})" in str(error):
                    raise PermissionError(errno.EACCES, str(error)) from error
                return 127, b"", str(error).encode()
        if result.outcome == "timed_out":
            raise SandboxTimeoutError(f"Command timed out after {seconds:g} seconds", result.render(), reason="command")
        code = 128 + (result.signal or 0) if result.exit_code is None else result.exit_code
        return code, result.stdout, result.stderr


sandboxenv(name="sandboxd")(SandboxdEnvironment)


@contextmanager
def _translated(path: str) -> Iterator[None]:
    """Raises the exceptions that Inspect shows to the model, instead of failing the sample."""
    try:
        yield
    except _REFUSALS as error:
        raise PermissionError(errno.EACCES, error.render()) from error
    except _OUTAGES as error:
        raise SandboxUnavailableError(error.render()) from error
    except errors.SandboxError as error:
        if number := _ERRNO.get(type(error)):
            raise OSError(number, os.strerror(number), path) from error
        raise


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
