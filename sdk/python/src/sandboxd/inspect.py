"""The sandbox provider "sandboxd" for Inspect AI. Each sample gets a session of its own."""

import asyncio
import errno
import os
import shlex
import uuid
from collections.abc import Iterator, Sequence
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
_SANDBOX = ("sandbox", "1000")
_ROOT = ("root", "0")
# The provider's own commands do not trust the image's PATH, since they may run as root.
_SYSTEM_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
# runuser takes only names. The arguments are a user and a group, each a name or a number, and then the command.
_RUN_AS = """
name() { found=$(/usr/bin/getent "$1" "$3") && echo "${found%%:*}" || { echo "$2 $3 does not exist" >&2; false; }; }
user=$(name passwd user "$1") && group=${2:+$(name group group "$2")} || exit 1
shift 2
exec /usr/sbin/runuser -u "$user" ${group:+-g "$group"} -- "$@"
"""

#: As Docker takes it: a name or a uid, and optionally a colon and a group's name or gid.
User = str | int | None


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
        self._identity: list[str] | None = None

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

    async def connection(self, *, user: User = None) -> SandboxConnection:
        info = self._session.info
        words = ["sandboxd", "shell", "-c", info.conversation, "--org", info.org, "--user", info.user]
        words += ["--agent", info.agent, *(["--root"] if _is(user, _ROOT, _ROOT) else [])]
        return SandboxConnection(type="sandboxd", command=shlex.join(words))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: User = None,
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

    async def write_file(self, file: str, contents: str | bytes, *, user: User = None) -> None:
        if await self._is_default(user):
            with _translated(file):
                await self._session.stage({file: contents}, follow_links=True)
        else:
            await self._file_command('mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', file, user, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: User = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: User = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: User = None) -> str | bytes:
        limit, limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        if await self._is_default(user):
            with _translated(file):
                data = await self._session.read(file, length=limit + 1)
        else:
            if (kept := self._session.info.profile.limits.output_bytes - 1) < limit:
                limit, limit_text = kept, f"{kept} bytes"
            data = await self._file_command(f'head -c {limit + 1} <"$1"', file, user)
        if len(data) > limit:
            raise OutputLimitExceededError(limit_text, None)
        return data.decode() if text else data

    async def _is_default(self, user: User) -> bool:
        """Whether commands run as `user` anyway. A profile may have them run as its image's own user."""
        profile = self._session.info.profile
        if user is None:
            return True
        if not profile.user:
            return _is(user, _SANDBOX, _SANDBOX)
        if self._identity is None:
            ask = ["/bin/sh", "-c", 'for flag in u un g gn; do echo "$(id -$flag)"; done']
            try:
                _, stdout, _ = await self._run(ask, None, None, "", _SYSTEM_ENV)
            except PermissionError:
                return False
            self._identity = _text(stdout).splitlines()
        return _is(user, self._identity[:2], self._identity[2:])

    async def _file_command(self, script: str, file: str, user: User, stdin: str | bytes | None = None) -> bytes:
        """The API's file functions have only the rights of the profile's user, so others go through a command."""
        code, stdout, stderr = await self._run(["/bin/sh", "-c", script, "sh", file], user, stdin, "", _SYSTEM_ENV)
        if code == 0:
            return stdout
        message = _text(stderr).strip()
        number = errno.ENOENT if message.endswith("No such file") else errno.EIO
        raise OSError(next((n for n in _ERRNO.values() if message.endswith(os.strerror(n))), number), message, file)

    async def _run(
        self,
        argv: list[str],
        user: User,
        stdin: str | bytes | None,
        cwd: str,
        env: dict[str, str] | None,
        timeout: int | None = None,
    ) -> tuple[int, bytes, bytes]:
        profile = self._session.info.profile
        as_root = not await self._is_default(user)
        if as_root and not profile.writable_root:
            raise SandboxUserUnsupportedError(f'only a profile with root = "writable" can run commands as {user!r}')
        if as_root and not _is(user, _ROOT, _ROOT):
            argv = [*_switch_to(user), *argv]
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


def _is(user: User, names: Sequence[str], groups: Sequence[str]) -> bool:
    """Whether `user` has one of these names or numbers and, if it has a group, one of those."""
    name, _, group = str(user).partition(":")
    return name in names and (not group or group in groups)


def _switch_to(user: User) -> list[str]:
    """The words before a command with which root runs it as `user`."""
    name, _, group = str(user).partition(":")
    if group or name.isdecimal():
        return ["/bin/sh", "-c", _RUN_AS, "sh", name, group]
    return ["/usr/sbin/runuser", "-u", name, "--"]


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
