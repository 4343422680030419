"""The memos of a task: what its attempts have done, so that a handler which starts again does none of it twice.

A memo is a value under a key, with a `Note` beside it. A handler chooses the keys of its `once` calls and waits.
The engine's own keys begin with a control character, which a handler's cannot hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Final, Literal, NamedTuple

import msgspec

from queuety_async.core.model import codec
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import MEMOS, Space

OWN: Final = "\x1e"
NOTE: Final = "\x1f"
STREAM: Final = ""
PARKED: Final = OWN + "parked"
CHILD_FAILED: Final = OWN + "child failed"
"""Present if the last attempt failed because a run that it awaited had."""
CHUNKS: Final = OWN + "chunks:"
CHARGES: Final = OWN + "charges:"
"""Prefixes of the lists of what had been emitted and charged when the task parked, one list for each scope."""


class Note(msgspec.Struct, array_like=True, frozen=True):
    kind: Literal["once", "failure", "signal", "decision", "call", "mark"]
    asked: str = ""
    """A wait's signal name or request, or what a call was."""
    reserved: int = 0
    """The units of the `reserve` block around a `once`."""
    passed: bool = False
    """The handler got past this failure."""
    stale: bool = False
    """It has failed its step with `ReplayDiverged`, so a retry that still differs goes its own way."""
    arrival: str = ""
    """A signal's place among those kept, should it have to be put back."""
    version: int = 0
    """Of the run, at the commit that stored it. Memos are replayed in this order."""


class Change(NamedTuple):
    """With no value, it changes only the note; with neither, it forgets the memo."""

    key: str
    value: bytes | None = None
    note: Note | None = None


class Stream(msgspec.Struct, array_like=True):
    """The memo under `STREAM`."""

    first_version: int = 0
    """Of the run, when this visit first emitted."""
    task: int = 0
    number: int = 0
    """Which attempt of that task emitted last."""
    offset: int = 0
    """The attempts of the tasks before it."""


_decode_note = codec.decoder(Note)
_decode_stream = codec.decoder(Stream)


def space(task: Task) -> Space[bytes]:
    """It outlives the task, for `retry_workflow`."""
    return Space(f"{MEMOS.name}{task.role}:{task.index}", None)


def note_of(memos: Mapping[str, bytes], key: str) -> Note | None:
    stored = memos.get(NOTE + key)
    return _decode_note(stored) if stored else None


def stream_of(memos: Mapping[str, bytes]) -> Stream:
    stream: Stream = _decode_stream(memos.get(STREAM, b"[]"))
    return stream


def apply(run: Run, task: Task, changes: Iterable[Change]) -> None:
    name = space(task)
    for key, value, note in changes:
        if value is not None:
            run.data.put(name, key, value)
        elif note is None:
            run.data.pop(name, key)
            run.data.pop(name, NOTE + key)
        if note:
            dated = note if note.version else msgspec.structs.replace(note, version=run.version + 1)
            run.data.put(name, NOTE + key, codec.encode(dated))


def forget_chunks(run: Run, task: Task) -> None:
    """The next start is a new attempt to a reader of the stream, so it emits everything again."""
    apply(run, task, [Change(key) for key in run.data.raw(space(task)) if key.startswith(CHUNKS)])
