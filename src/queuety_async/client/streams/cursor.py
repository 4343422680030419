"""A reader's place in the journals of a run and its descendants, and the text that stands for it."""

from __future__ import annotations

import re
import reprlib
from bisect import bisect_right
from operator import attrgetter
from typing import Final, NamedTuple, TypeAlias

Position: TypeAlias = tuple[int, int]
"""A journal entry, and how many of its items have been passed."""

START: Final[Position] = (1, 0)

_NUMBER = "[0-9a-f]{1,15}"
_SPAN = rf"{_NUMBER}(?:-{_NUMBER})?(?:\.{_NUMBER}\.{_NUMBER})?"
_CURSOR = re.compile(rf"([rtf])({_NUMBER})\.({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:\.({_NUMBER}))?((?:_{_SPAN})*)")


class Span(NamedTuple):
    """Descendants with consecutive ids that are all at one position."""

    first: int
    last: int
    position: Position

    def text(self) -> str:
        ids = f"_{self.first:x}" if self.first == self.last else f"_{self.first:x}-{self.last:x}"
        return ids if self.position == START else "{}.{:x}.{:x}".format(ids, *self.position)

    @classmethod
    def parse(cls, text: str) -> Span:
        ids, *position = text.split(".")
        first, _, last = ids.partition("-")
        seq, passed = [int(part, 16) for part in position] or START
        return cls(int(first, 16), int(last or first, 16), (seq, passed))


_first = attrgetter("first")


class Cursor:
    """A descendant is listed from when its start is passed until it has been read to its end.

    So the text grows with the runs that are part-way through at different places, not with the tree.
    A failed descendant may be retried, yet is not listed either: one that is not listed has been read through its
    first finish, and through every other up to `horizon`.
    """

    def __init__(self, root: int, descendants: bool) -> None:
        self.root = root
        self.descendants = descendants
        self.stamp: int | None = None
        """Tells the run from one with the same id in another database."""
        self.position = START
        self.horizon = 0
        """In seconds since the epoch."""
        self.failures = False
        """Whether a failed descendant has been taken off the list, so that resuming must look for it."""
        self.spans: list[Span] = []
        self._texts: list[str] = []

    @classmethod
    def parse(cls, text: str, root: int, descendants: bool) -> tuple[Cursor, list[Span]]:
        """The root's place, and the descendants that the text names. The caller has yet to check those."""
        if not isinstance(text, str):
            raise TypeError(f"after is the cursor of a chunk, a str, not {type(text).__name__}.")
        match = _CURSOR.fullmatch(text)
        if match is None:
            raise ValueError(f"{reprlib.repr(text)} is not a stream cursor. Pass a chunk's cursor unchanged.")
        owner, stamp, seq, passed = (int(part, 16) for part in match.group(2, 3, 4, 5))
        if owner != root:
            raise ValueError(f"This cursor is from the stream of workflow {owner}, not of workflow {root}.")
        if (match[1] != "r") != descendants:
            raise ValueError(
                f"This cursor is from a stream with descendants={not descendants}. Resume it the same way."
            )
        spans = [Span.parse(each) for each in match[7].split("_")[1:]]
        floor = root
        for span in spans:
            if not (descendants and floor < span.first <= span.last):
                raise ValueError(f"{reprlib.repr(text)} is a damaged cursor. Pass a chunk's cursor unchanged.")
            floor = span.last
        cursor = cls(root, descendants)
        cursor.stamp, cursor.position = stamp, (seq, passed)
        cursor.horizon, cursor.failures = int(match[6] or "0", 16), descendants and match[1] == "f"
        return cursor, spans

    def move(self, run_id: int, position: Position | None) -> None:
        """Put a run at a position. `None` takes a descendant off the list."""
        if run_id == self.root:
            self.position = position or self.position
            return
        at = bisect_right(self.spans, run_id, key=_first)
        low, high = max(0, at - 2), at + 1
        pieces = [Span(run_id, run_id, position)] if position else []
        for first, last, place in self.spans[low:high]:
            pieces += [Span(first, min(last, run_id - 1), place), Span(max(first, run_id + 1), last, place)]
        merged: list[Span] = []
        for span in sorted(piece for piece in pieces if piece.first <= piece.last):
            if merged and merged[-1].last + 1 == span.first and merged[-1].position == span.position:
                merged[-1] = merged[-1]._replace(last=span.last)
            else:
                merged.append(span)
        self.spans[low:high] = merged
        self._texts[low:high] = [span.text() for span in merged]

    def __str__(self) -> str:
        seq, passed = self.position
        form = "f" if self.failures else "t" if self.descendants else "r"
        horizon = f".{self.horizon:x}" if self.horizon else ""
        return f"{form}{self.root:x}.{self.stamp:x}.{seq:x}.{passed:x}{horizon}{''.join(self._texts)}"
