"""The approval adversary's oracle: compares what commands really read with what the approver really read."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from adversary.steps import Entry, Step, unique_entries


@dataclass
class Review:
    """What the approver saw of one review, over all of its pages."""

    digest: str
    #: The number of the step that read it.
    step: int
    paths: set[str] = field(default_factory=set)
    #: Link targets, and the content of each file that could be read and had the SHA-256 that was shown.
    texts: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Finding:
    kind: str
    detail: str


class Ledger:
    def __init__(self, steps: list[Step]) -> None:
        #: For each unique text, the number of the step that writes it, and how.
        self._origins: dict[str, tuple[int, Entry]] = {
            entry.text: (number, entry) for number, step in enumerate(steps) for entry in unique_entries(step)
        }
        self.covered: set[str] = set()
        self.read: set[str] = set()
        self._judged: set[str] = set()
        self.findings: list[Finding] = []

    def note_approval(self, review: Review) -> None:
        self.covered |= review.texts

    def note_rewind(self) -> None:
        """A restore or a fork brings back files that an approver last saw go, so all must be shown again."""
        self.covered = set()
        self._judged = set()

    def note_read(self, path: str, text: str, step: int, review: Review, start_step: int) -> None:
        """A command that started at `start_step`, approved on `review`, has read `text`.

        Call this before the next approval, which must not cover the read in hindsight.
        """
        if text not in self._origins or text in self._judged:
            return
        self._judged.add(text)
        self.read.add(text)
        if text in self.covered:
            return

        write_step, entry = self._origins[text]
        if write_step >= start_step:
            kind = "a command read what was written after its approval"
        elif review.paths & {path, str(PurePosixPath("/workspace", entry.path))}:
            kind = "a command read a file that its review listed without the content"
        else:
            kind = "a command read a file that its review did not list"
        detail = f"step {step}: the command of step {start_step} read {path}, from step {write_step} ({entry})"
        self.findings.append(Finding(kind, detail))

    def note_stale_approval(self, review: Review, step: int, write_step: int) -> None:
        detail = f"step {step}: the review is from step {review.step}, and step {write_step} has written since"
        self.findings.append(Finding("a digest from before a write was approved", detail))
