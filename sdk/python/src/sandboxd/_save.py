"""Saves a file or a folder that comes from a workspace, whose content is not trusted."""

import hashlib
import logging
import os
import threading
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath

from . import errors
from .v1.call_pb2 import FILE_KIND_DIRECTORY, FILE_KIND_FILE, FILE_KIND_SYMLINK, File
from .v1.sandbox_pb2 import FolderPart, ReadFileResponse

_log = logging.getLogger("sandboxd")


class Disk:
    """Takes a download to a local path. Its methods block."""

    def __init__(self, destination: str | os.PathLike[str]) -> None:
        self._destination = str(Path(destination))
        self._writer: _FileWriter | _FolderWriter | None = None
        # A cancelled task closes this while a thread may still be writing, or about to.
        self._lock = threading.Lock()
        self._is_closed = False

    def begin(self, file: File) -> None:
        """Starts an attempt, which sends everything again."""
        with self._lock:
            self._discard()
            if self._is_closed:
                return
            kind = _FolderWriter if file.kind == FILE_KIND_DIRECTORY else _FileWriter
            self._writer = kind(file, self._destination)

    def write(self, response: ReadFileResponse) -> None:
        with self._lock:
            if self._writer:
                self._writer.write(response)

    def finish(self) -> None:
        with self._lock:
            if self._writer:
                self._writer.finish()

    def close(self) -> None:
        """Removes a file that has not arrived whole."""
        with self._lock:
            self._is_closed = True
            self._discard()

    def _discard(self) -> None:
        if self._writer:
            self._writer.discard()
        self._writer = None


class _PartialFile:
    """A local file that takes its name only once it is complete."""

    def __init__(self, file: File, local: str, mode: int) -> None:
        self.file = file
        self._local = local
        self._temporary = os.path.join(os.path.dirname(local), f".sandboxd-{os.urandom(16).hex()}")
        self._digest = hashlib.sha256()
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        self._descriptor: int | None = os.open(self._temporary, flags, mode)

    def write(self, data: bytes) -> None:
        assert self._descriptor is not None
        self._digest.update(data)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def keep(self, sha256: str) -> None:
        self._close()
        if sha256 != self._digest.hexdigest():
            raise damaged(self.file.path)
        _set_time(self._temporary, self.file)
        os.replace(self._temporary, self._local)

    def discard(self) -> None:
        self._close()
        with suppress(FileNotFoundError):
            os.unlink(self._temporary)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class _FileWriter:
    def __init__(self, file: File, local: str) -> None:
        self._partial = _PartialFile(file, local, 0o666)
        self._sha256 = ""

    def write(self, response: ReadFileResponse) -> None:
        self._partial.write(response.data)
        self._sha256 = response.sha256

    def finish(self) -> None:
        self._partial.keep(self._sha256)

    def discard(self) -> None:
        self._partial.discard()


class _FolderWriter:
    """Writes only in real folders that it has made or checked itself, so never through a link."""

    def __init__(self, top: File, local: str) -> None:
        os.makedirs(local, exist_ok=True)
        self._remote_top = top.path.rstrip("/")
        #: The local path of each folder so far, by its path in the workspace.
        self._folders = {self._remote_top: os.path.realpath(local)}
        self._folder_times: list[tuple[str, File]] = []
        self._skipped: list[tuple[str, str]] = []
        self._current: _PartialFile | None = None

    def write(self, response: ReadFileResponse) -> None:
        for part in response.parts:
            self._write_part(part)

    def finish(self) -> None:
        """A folder's time is set last, since each new entry changes it. Notes come last, so a retry repeats none."""
        self._check_between_files()
        for local, folder in self._folder_times:
            _set_time(local, folder)
        for path, why in self._skipped:
            _log.warning("skipped %r: %s", path, why)

    def discard(self) -> None:
        if self._current:
            self._current.discard()

    def _write_part(self, part: FolderPart) -> None:
        if part.HasField("file"):
            self._check_between_files()
            self._begin(part.file)
        if self._current:
            self._current.write(part.data)
            if part.sha256:
                self._current.keep(part.sha256)
                self._current = None

    def _check_between_files(self) -> None:
        if self._current:
            raise damaged(self._current.file.path)

    def _begin(self, file: File) -> None:
        if file.lossy_path:
            self._skipped.append((file.path, "its name is not UTF-8"))
            return
        parent, _, name = file.path.rpartition("/")
        if parent not in self._folders or not _is_plain_name(name):
            raise errors.SandboxError(f"the daemon sent a path outside the folder: {file.path!r}")
        local = os.path.join(self._folders[parent], name)
        if file.kind == FILE_KIND_FILE:
            self._current = _PartialFile(file, local, file.mode & 0o755)
        elif file.kind == FILE_KIND_DIRECTORY:
            if os.path.islink(local):
                os.unlink(local)
            os.makedirs(local, exist_ok=True)
            self._folders[file.path] = local
            self._folder_times.append((local, file))
        elif file.kind != FILE_KIND_SYMLINK:
            self._skipped.append((file.path, "it is a socket, a FIFO or a device"))
        elif _stays_inside(file.link_target, depth=parent.removeprefix(self._remote_top).count("/")):
            with suppress(FileNotFoundError):
                os.unlink(local)
            os.symlink(file.link_target, local)
        else:
            self._skipped.append((file.path, "it is a link that may lead out of the folder"))


def damaged(path: str) -> errors.FileChanged:
    return errors.FileChanged(f"the bytes received of {path!r} are not those that were sent", {"retry": "new_id"})


def _stays_inside(target: str, depth: int) -> bool:
    """Whether a link, `depth` folders below the top, climbs no higher than the top and then only descends.

    A `..` after a name could follow another link, and so lead anywhere.
    """
    names = PurePosixPath(target).parts
    climbs = len(list(takewhile(lambda name: name == "..", names)))
    return climbs <= depth and all(map(_is_plain_name, names[climbs:]))


def _is_plain_name(name: str) -> bool:
    """False for what holds a separator or a drive of this system too."""
    return name not in ("", ".", "..") and os.path.basename(name) == name


def _set_time(local: str, file: File) -> None:
    if file.HasField("modify_time"):
        # ToNanoseconds refuses years after 9999, which a command can give to a file.
        modified = file.modify_time.seconds * 10**9 + file.modify_time.nanos
        os.utime(local, ns=(time.time_ns(), modified))
