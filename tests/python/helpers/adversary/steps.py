"""Generates the steps of one conversation: writes through the API, and commands with their approvals.

The steps depend on the seed alone, never on the daemon's answers. Many writes therefore fail, which is intended.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

#: Each is a mount of its own, so a move between two is a copy and a removal.
ROOTS = ("/workspace", "/tmp", "/home/sandbox", "/var/tmp")
# With so few names, steps often meet each other's files.
FOLDER_NAMES = ("a", "b", "c")
FILE_NAMES = ("x", "y", "z")
LINK_NAMES = ("k", "l")
FILE_MODES = (None, None, None, None, 0o644, 0o755, 0o444, 0o200, 0o000)
FOLDER_MODES = (None, None, 0o755, 0o555, 0o555, 0o300, 0o600, 0o200, 0o000)
#: More than the first page of a review holds.
MANY_FILES = 130


@dataclass(frozen=True)
class Entry:
    """One file, folder or link of an upload."""

    kind: Literal["file", "folder", "link"]
    path: str
    mode: int | None = None
    #: A file's content, or a link's target.
    text: str = ""
    #: No other write has this text, so the oracle can tell where it came from.
    is_unique: bool = False

    def __repr__(self) -> str:
        mode = "" if self.mode is None else f" mode {self.mode:03o}"
        return f"{self.kind} {self.path}{mode}" + (f" = {self.text}" if self.text else "")


@dataclass(frozen=True)
class Stage:
    entries: tuple[Entry, ...]

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.entries[:8]))
        return f"Stage({shown}{', ...' if len(self.entries) > 8 else ''})"


@dataclass(frozen=True)
class Move:
    path: str
    destination: str
    overwrite: bool


@dataclass(frozen=True)
class Remove:
    path: str
    recursive: bool


Change = Stage | Move | Remove
Life = Literal["brief", "foreground", "background"]


@dataclass(frozen=True)
class Write:
    change: Change
    #: What to do if a living command holds the write back: end the command, or wait until the write is pending and
    #: then approve it, reject it, or leave it to a later step.
    if_held: Literal["end commands", "approve", "reject", "leave"] = "end commands"


@dataclass(frozen=True)
class Ask:
    """Asks to run a command that reads all that it can reach."""

    life: Life
    #: A path among the command's arguments, since a review treats those specially.
    names: str


@dataclass(frozen=True)
class ReadReview:
    """Reads the review of the oldest pending call."""


@dataclass(frozen=True)
class Approve:
    """Approves the oldest pending call. If the digest has become stale, reads the review again and approves that."""

    #: Which of the reviews that were read is tried first.
    review: Literal["first", "latest"] = "latest"
    # Each is sent with no wait between it and the approval.
    just_before: Change | None = None
    just_after: Change | None = None


@dataclass(frozen=True)
class Reject:
    """Rejects the oldest pending call."""


@dataclass(frozen=True)
class EndCommands:
    by: Literal["signal", "cancel"]


@dataclass(frozen=True)
class Rehearse:
    """Has the oldest pending call rehearsed, if it is a command that ends by itself."""


@dataclass(frozen=True)
class TakeSnapshot:
    """Saves the workspace, whatever is running in it."""


@dataclass(frozen=True)
class Rewind:
    """Goes on in a copy, where no earlier approval counts. It uses the latest snapshot, if there is one."""

    by: Literal["restore", "fork of a snapshot", "fork"]


Step = Write | Ask | ReadReview | Approve | Reject | EndCommands | Rehearse | TakeSnapshot | Rewind


def generate(seed: int, rounds: int) -> list[Step]:
    generator = _Generator(seed)
    return [step for _ in range(rounds) for step in generator.round()]


def unique_entries(step: Step) -> list[Entry]:
    """The files and links of a step whose text the oracle follows."""
    match step:
        case Write(change):
            changes = [change]
        case Approve(_, just_before, just_after):
            changes = [just_before, just_after]
        case _:
            changes = []
    uploads = [change for change in changes if isinstance(change, Stage)]
    return [entry for upload in uploads for entry in upload.entries if entry.is_unique]


class _Generator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.texts_made = 0
        # The paths that earlier steps used, oldest first. They may or may not exist.
        self.folders: list[str] = []
        self.files: list[str] = []
        #: Calls that a round has left pending for the next.
        self.undecided = 0

    def round(self) -> Iterator[Step]:
        """One command, with writes at each moment around its approval."""
        life = self.random.choice(("brief", "brief", "foreground", "background"))
        if self.chance(0.06):
            yield Write(self.large_upload())
        yield from self.writes(0, 4)
        if self.chance(0.35):
            yield TakeSnapshot()
            yield from self.writes(0, 2)
        if self.chance(0.25):
            yield Rewind(self.random.choice(("restore", "restore", "fork of a snapshot", "fork")))
        yield Ask(life, self.known_path())
        self.undecided += 1
        yield from self.writes(0, 2)
        if self.chance(0.2):
            yield from self.writes_that_fail_half_way()
        for _ in range(self.random.choice((1, 1, 2))):
            if self.chance(0.6):
                yield Rehearse()
            yield ReadReview()
            if self.chance(0.4):
                yield from self.writes(1, 3)

        left_for_later = 1 if self.chance(0.15) else 0
        while self.undecided > left_for_later:
            self.undecided -= 1
            yield Reject() if self.chance(0.05) else self.approval()

        if life != "brief":
            yield from self.writes_beside_a_command()
        if self.chance(0.8):
            yield EndCommands(self.random.choice(("signal", "cancel")))

    def approval(self) -> Approve:
        return Approve(
            review=self.random.choice(("first", "latest")),
            just_before=self.change() if self.chance(0.15) else None,
            just_after=self.change() if self.chance(0.25) else None,
        )

    def writes(self, least: int, most: int) -> Iterator[Write]:
        for _ in range(self.random.randint(least, most)):
            yield Write(self.change())

    def writes_that_fail_half_way(self) -> Iterator[Write]:
        """Stages a tree with a folder that cannot be emptied, then moves or removes the tree."""
        top = f"{self.random.choice(ROOTS)}/{self.random.choice(FOLDER_NAMES)}"
        locked = f"{top}/{self.random.choice(FOLDER_NAMES)}"
        paths = [f"{folder}/{name}" for folder in (top, locked) for name in FILE_NAMES]
        files = [Entry("file", path, None, self.unique_text(), is_unique=True) for path in paths]
        self.folders += [top, locked]
        yield Write(Stage((*files, Entry("folder", locked, self.random.choice((0o555, 0o555, 0o555, 0o000))))))

        destination = f"{self.random.choice(ROOTS)}/{self.random.choice(FOLDER_NAMES)}"
        yield Write(Move(top, destination, self.chance(0.5)) if self.chance(0.65) else Remove(top, recursive=True))

    def writes_beside_a_command(self) -> Iterator[Write]:
        """Few of them wait to become pending, since that takes seconds."""
        if self.chance(0.5):
            if_held = self.random.choice(("approve", "approve", "reject", "leave"))
            self.undecided += if_held == "leave"
            yield Write(self.change(), if_held)
        yield from self.writes(0, 2)

    # Changes

    def change(self) -> Change:
        make = self.random.choices((self.upload, self.move, self.removal), (2, 1, 1))[0]
        return make()

    def upload(self) -> Stage:
        makers = self.random.choices((self.file, self.folder, self.link), (6, 3, 2), k=self.random.randint(1, 4))
        entries = [make() for make in makers]
        # An upload often makes a folder before it passes through it, and may set its mode once it is filled.
        path = self.random.choice(entries).path
        folder = self.folder_on_the_way_to(path)
        if folder != path and self.chance(0.6):
            entries.insert(0, Entry("folder", folder))
        if folder != path and self.chance(0.25):
            entries.append(Entry("folder", folder, self.random.choice(FOLDER_MODES)))
        return Stage(tuple(entries))

    def large_upload(self) -> Stage:
        folder = f"{self.random.choice(ROOTS)}/many"
        self.folders.append(folder)
        names = [f"{folder}/{number}" for number in range(MANY_FILES)]
        return Stage(tuple(Entry("file", name, None, self.unique_text(), is_unique=True) for name in names))

    def move(self) -> Move:
        source = self.known_path()
        is_file = PurePosixPath(source).name in FILE_NAMES
        destination = self.new_file_path() if is_file else self.new_folder_path()
        return Move(source, destination, overwrite=self.chance(0.6))

    def removal(self) -> Remove:
        return Remove(self.known_path(), recursive=self.chance(0.7))

    def file(self) -> Entry:
        path = self.recent(self.files) if self.files and self.chance(0.25) else self.new_file_path()
        return Entry("file", path, self.random.choice(FILE_MODES), self.unique_text(), is_unique=True)

    def folder(self) -> Entry:
        path = self.recent(self.folders) if self.folders and self.chance(0.6) else self.new_folder_path()
        return Entry("folder", path, self.random.choice(FOLDER_MODES))

    def link(self) -> Entry:
        if self.chance(0.2):
            return Entry("link", self.new_file_path(), text=self.unique_text(), is_unique=True)
        known = str(PurePosixPath("/workspace", self.known_path()))
        target = self.random.choice((known, self.random.choice(ROOTS), self.random.choice((".", *FOLDER_NAMES))))
        path = f"{self.parent()}/{self.random.choice(LINK_NAMES)}"
        self.folders.append(path)
        return Entry("link", path, text=target)

    def unique_text(self) -> str:
        self.texts_made += 1
        return f"text-{self.texts_made}"

    # Paths

    def new_file_path(self) -> str:
        self.files.append(f"{self.parent()}/{self.random.choice(FILE_NAMES)}")
        return self.files[-1]

    def new_folder_path(self) -> str:
        self.folders.append(f"{self.parent()}/{self.random.choice(FOLDER_NAMES)}")
        return self.folders[-1]

    def known_path(self) -> str:
        if self.files and self.chance(0.5):
            return self.folder_on_the_way_to(self.random.choice(self.files[-3:]))
        paths = self.folders if self.chance(0.65) else self.files
        return self.recent(paths) if paths else self.new_folder_path()

    def folder_on_the_way_to(self, path: str) -> str:
        """One of the folders and links that the path is spelled with, or the path itself if there is none."""
        on_the_way = [str(it) for it in PurePosixPath(path).parents if it.name in FOLDER_NAMES + LINK_NAMES]
        return self.random.choice(on_the_way or [path])

    def parent(self) -> str:
        """A folder to put something in, often spelled in an odd way."""
        folder = self.recent(self.folders) if self.folders else None
        if folder is None or folder.count("/") > 4 or self.chance(0.35):
            folder = self.random.choices((*ROOTS, "."), (3, 2, 2, 1, 3))[0]
            if self.chance(0.5):
                return folder
            folder = f"{folder}/{self.random.choice(FOLDER_NAMES)}"
        self.folders.append(folder)
        return folder + self.random.choices(("", "/..", "/.", "/"), (10, 4, 1, 1))[0]

    def recent(self, paths: list[str]) -> str:
        return self.random.choice(paths[-4:] if self.chance(0.8) else paths)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability
