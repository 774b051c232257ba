"""What an upload leaves out of a folder: patterns as in .gitignore, and the files that hold them."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

# pathspec matches a path through any of its parents, so `!src` would bring back every ignored file in `src`. Git judges
# each entry by itself. Ending both pattern and path with a character that no name holds has that effect.
_END = "\0"


class Pattern:
    """One line. An invalid one raises ValueError; a comment or a blank one matches nothing."""

    def __init__(self, line: str) -> None:
        self.ignores = GitIgnoreSpecPattern(line).include
        line = re.sub(r"(?<!\\) +$", "", line)
        self._only_folders = line.endswith("/")
        line = line.removesuffix("/")
        self._compiled = GitIgnoreSpecPattern(f"{line}/*{_END}" if line.endswith("/**") else f"{line}{_END}")

    def matches(self, relative: str, is_folder: bool) -> bool:
        if self.ignores is None or (self._only_folders and not is_folder):
            return False
        return self._compiled.match_file(relative + _END) is not None


class Rules:
    """The patterns in force in one folder, each with the folder that it is relative to. The last match decides."""

    def __init__(self, patterns: Sequence[tuple[str, Pattern]] = ()) -> None:
        self._patterns = patterns

    def ignore(self, path: Path, is_folder: bool) -> bool:
        text = path.as_posix()
        for prefix, pattern in reversed(self._patterns):
            if pattern.matches(text.removeprefix(prefix), is_folder):
                return bool(pattern.ignores)
        return False

    def extended(self, folder: Path, patterns: Iterable[Pattern]) -> "Rules":
        prefix = f"{folder.as_posix().rstrip('/')}/"
        return Rules([*self._patterns, *((prefix, pattern) for pattern in patterns)])

    def entering(self, folder: Path) -> "Rules":
        """Adds the folder's .gitignore. A repository's top starts afresh, from its info/exclude."""
        rules = self
        if (folder / ".git").exists():
            rules = Rules().extended(folder, _read(_git_folder(folder) / "info/exclude"))
        return rules.extended(folder, _read(folder / ".gitignore"))


def parse_excludes(lines: str | Iterable[str]) -> list[Pattern]:
    """The caller's own patterns, in which `./build` means `/build`."""
    return [Pattern(re.sub(r"^\./", "/", line)) for line in ([lines] if isinstance(lines, str) else lines)]


def rules_above(folder: Path) -> Rules:
    """Those from the top of the repository down to the folder's parent. Outside a repository there are none."""
    top = next((n for n, parent in enumerate(folder.parents) if (parent / ".git").exists()), -1)
    rules = Rules()
    for parent in reversed(folder.parents[: top + 1]):
        rules = rules.entering(parent)
    return rules


def _git_folder(top: Path) -> Path:
    """In a worktree or a submodule, .git is a file that names the real folder."""
    git = top / ".git"
    if git.is_file():
        git = top / _text(git).removeprefix("gitdir:").strip()
    return git / _text(git / "commondir").strip()


def _read(file: Path) -> list[Pattern]:
    patterns = []
    for line in _text(file).split("\n"):
        # Git passes over an invalid line too.
        with suppress(ValueError, re.error):
            pattern = Pattern(line.removesuffix("\r"))
            if pattern.ignores is not None:
                patterns.append(pattern)
    return patterns


def _text(file: Path) -> str:
    return os.fsdecode(file.read_bytes().removeprefix(b"\xef\xbb\xbf")) if file.is_file() else ""
