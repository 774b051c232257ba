"""Chooses and describes the files of an upload, and makes its messages."""

import logging
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ._ignore import Rules, parse_excludes, rules_above
from .v1.call_pb2 import FILE_KIND_DIRECTORY, FILE_KIND_SYMLINK
from .v1.sandbox_pb2 import FilePart, StageFilesRequest

Files = Mapping[str, bytes | str | os.PathLike[str]]
_CHUNK = 1 << 20
_log = logging.getLogger("sandboxd")


class Entry(NamedTuple):
    first_part: FilePart
    #: The bytes, or the local file that has them.
    content: bytes | Path = b""


def collect(files: Files, exclude: str | Iterable[str] = (), gitignore: bool = False) -> list[Entry]:
    """Lists all there is to send. Each attempt sends this same list, so a time that changes cannot spoil a retry."""
    patterns = parse_excludes(exclude)
    entries = []
    for path, source in files.items():
        if not path:
            # The API would take it for more data of the file before.
            raise ValueError("a path to stage is empty")
        if not isinstance(source, os.PathLike):
            entries.append(Entry(FilePart(path=path), source.encode() if isinstance(source, str) else source))
            continue
        local = Path(source)
        found = local.stat()
        if stat.S_ISREG(found.st_mode):
            entries.append(_describe(path, local, found))
        elif stat.S_ISDIR(found.st_mode):
            # The top folder may already exist in the workspace, so it keeps its time.
            entries.append(Entry(FilePart(path=path, kind=FILE_KIND_DIRECTORY)))
            top = local.resolve()
            ignored = rules_above(top) if gitignore else None
            entries.extend(_walk(path.rstrip("/"), top, Rules().extended(top, patterns), ignored))
        else:
            raise ValueError(f"{local} is neither a regular file nor a folder")
    return entries


def _walk(path: str, folder: Path, excluded: Rules, ignored: Rules | None) -> Iterator[Entry]:
    """`ignored` has the rules of the .gitignore files above `folder`, or is None if such files do not count."""
    ignored = ignored.entering(folder) if ignored else None
    for name in sorted(os.listdir(folder)):
        local = folder / name
        found = local.lstat()
        is_folder = stat.S_ISDIR(found.st_mode)
        # Git never ignores its own files: a pattern such as `tags` or `logs` would damage the repository.
        ignored_here = None if name == ".git" else ignored
        if excluded.ignore(local, is_folder) or (ignored_here and ignored_here.ignore(local, is_folder)):
            continue
        if not (is_folder or stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            _log.warning("skipped %r: it is a socket, a FIFO or a device", str(local))
            continue
        yield _describe(f"{path}/{name}", local, found)
        if is_folder:
            yield from _walk(f"{path}/{name}", local, excluded, ignored_here)


def _describe(path: str, local: Path, found: os.stat_result) -> Entry:
    try:
        part = FilePart(path=path)
        if stat.S_ISLNK(found.st_mode):
            return Entry(FilePart(path=path, kind=FILE_KIND_SYMLINK, link_target=os.readlink(local)))
    except ValueError:
        problem = f"the name or link target of {str(local)!r} is not UTF-8; exclude it, or stage an archive of it"
        raise ValueError(problem) from None
    part.modify_time.FromNanoseconds(found.st_mtime_ns)
    if stat.S_ISDIR(found.st_mode):
        part.kind = FILE_KIND_DIRECTORY
        return Entry(part)
    part.mode = found.st_mode & 0o777
    return Entry(part, local)


def messages(header: StageFilesRequest, entries: Sequence[Entry]) -> Iterator[StageFilesRequest]:
    """The stream of one attempt. Its first message has the fields of `header`."""
    message = StageFilesRequest()
    message.CopyFrom(header)
    size = 0
    for entry in entries:
        for part in _parts(entry):
            if size >= _CHUNK:
                yield message
                message, size = StageFilesRequest(), 0
            message.parts.append(part)
            size += part.ByteSize()
    message.complete = True
    yield message


def _parts(entry: Entry) -> Iterator[FilePart]:
    yield entry.first_part
    if isinstance(entry.content, Path):
        with entry.content.open("rb") as file:
            while data := file.read(_CHUNK):
                yield FilePart(data=data)
    else:
        for start in range(0, len(entry.content), _CHUNK):
            yield FilePart(data=entry.content[start : start + _CHUNK])
