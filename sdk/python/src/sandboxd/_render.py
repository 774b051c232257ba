"""Text for a model, within a budget of bytes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# Terminal escape sequences, and control characters other than tab, newline and carriage return.
_NOISE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


@dataclass(frozen=True)
class Stream:
    """What the daemon kept of stdout or stderr: `dropped` bytes are missing at `gap` in `data`."""

    name: str
    data: bytes
    gap: int = 0
    dropped: int = 0


def compose(notes: Sequence[str], streams: Sequence[Stream], budget: int) -> str:
    """The first note, the streams, then the other notes. Notes get up to half the budget if output needs the rest."""
    if budget < 0:
        raise ValueError("the budget is negative")
    streams = [stream for stream in streams if stream.data]
    excerpts = [_excerpt(stream, budget) for stream in streams]
    needs = [_size(excerpt) + 1 for excerpt in excerpts]
    notes = [_NOISE.sub("", note) for note in notes]
    # Each piece pays for a newline, and the last has none.
    room = budget + 1
    shares = _share([_size(note) + 1 for note in notes], max(room // 2, room - sum(needs)))
    first, *rest = [_clip(note, share - 1) for note, share in zip(notes, shares, strict=True)]
    for index, share in enumerate(_share(needs, room - sum(shares))):
        if share < needs[index]:
            excerpts[index] = _excerpt(streams[index], share - 1)
    return "\n".join(piece for piece in (first, *excerpts, *rest) if piece)


def _share(needs: Sequence[int], room: int) -> list[int]:
    """Equal shares, where what one does not need goes to the others."""
    shares = [0] * len(needs)
    for done, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], room // (len(needs) - done))
        room -= shares[index]
    return shares


def _excerpt(stream: Stream, room: int) -> str:
    """All of it, or as much of its head and tail as fits."""
    data, title = stream.data, f"[{stream.name}]\n"
    if not stream.dropped and len(data) <= room and _size(whole := title + _text(data).removesuffix("\n")) <= room:
        return whole
    total = len(data) + stream.dropped
    room -= _size(title + _omission(total))
    if room < 0:
        return ""
    gap = stream.gap if stream.dropped else len(data) // 2
    head, tail = data[: min(gap, room // 2)], data[max(gap, len(data) - room // 2) :]
    # A byte that is not UTF-8 grows to three, and so does each half of a character that was cut.
    while (excess := _size(_text(head)) - room // 2) > 0:
        head = head[: -max(excess // 3, 1)]
    while (excess := _size(_text(tail)) - room // 2) > 0:
        tail = tail[max(excess // 3, 1) :]
    return title + _text(head) + _omission(total - len(head) - len(tail)) + _text(tail).removesuffix("\n")


def _omission(count: int) -> str:
    return f"\n[... {count} bytes omitted ...]\n"


def _clip(text: str, room: int) -> str:
    if _size(text) <= room:
        return text
    return text.encode()[: room - 3].decode(errors="ignore") + "..." if room > 3 else ""


def _text(data: bytes) -> str:
    return _NOISE.sub("", data.decode(errors="replace"))


def _size(text: str) -> int:
    return len(text.encode())
