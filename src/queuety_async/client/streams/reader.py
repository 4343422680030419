"""Following journals. The reader pulls a page at a time, so one that stalls holds no lock and one page."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import Any, Self

from queuety_async.client.history import past
from queuety_async.client.streams.chunks import Chunk, announcement
from queuety_async.client.streams.cursor import START, Cursor, Position, Span
from queuety_async.client.streams.watching import RunView, Watcher
from queuety_async.core.model.events import Emitted, Event, Finished, Started
from queuety_async.definition.arguments import run_id as checked_id
from queuety_async.errors import DamagedData, WorkflowNotFound
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader
from queuety_async.store.queries import runs as queries
from queuety_async.values import decode

_ENTRIES = 32
"""Entries in one page. Each may hold hundreds of chunks."""
_SETTLED = 60
"""Seconds by which a cursor's horizon trails the clock: more than a commit takes, or than workers' clocks differ."""


def _stamp(view: RunView) -> int:
    return int(view.created_at * 1e6) % 2**24


class _Reader:
    def __init__(self, engine: Engine, root: int, after: str | None, descendants: bool, events: bool) -> None:
        self._engine = engine
        self._events = events
        self._watcher = Watcher(engine)
        self._loader = Loader(self._watcher.fetch, engine.store.keys)
        self._cursor, self._unchecked = (
            (Cursor(root, descendants), []) if after is None else Cursor.parse(after, root, descendants)
        )
        self._root: RunView | None = None
        self._next: dict[int, Position] = {}
        """Where to read on in each open run. The cursor moves only when it must, which keeps it short."""
        self._finishes: dict[int, int] = {}
        """How often each descendant that was read from its start has finished."""
        self._lingering: dict[int, RunView] = {}
        """Descendants that are listed only until the horizon passes their ending."""
        self._unsought = self._cursor.failures

    async def open(self) -> RunView:
        if self._root is None:
            cursor = self._cursor
            root = (await self._watcher.read([cursor.root])).get(cursor.root)
            if root is None:
                raise WorkflowNotFound(cursor.root)
            if root.damage:
                raise DamagedData(root.damage)
            if cursor.stamp not in (None, _stamp(root)) or cursor.position[0] > root.version:
                raise ValueError(f"This cursor is from workflow {root.id} of another database. Start without one.")
            cursor.stamp = _stamp(root)
            self._next[root.id] = cursor.position
            family: set[int | None] = {root.id}
            for span in self._unchecked:
                await self._adopt(span, family)
            self._root = root
        return self._root

    async def _adopt(self, span: Span, family: set[int | None]) -> None:
        """A cursor may come from a browser, so what it names is followed only if it descends from the root."""
        fetch, first = self._watcher.fetch, span.first
        while first <= span.last and (rows := await queries.parents_between(fetch, first, span.last)):
            ids = [*rows]
            family.update(ids)
            above = {*rows.values()} - family
            while above:
                found = await queries.parents(fetch, [*filter(None, above)])
                if len(found) < len(above):
                    raise ValueError(f"This cursor names runs that do not descend from workflow {self._cursor.root}.")
                family.update(above)
                above = {*found.values()} - family
            for run_id in ids:
                self._enter(run_id, span.position)
            first = ids[-1] + 1

    def _enter(self, run_id: int, position: Position) -> None:
        self._next[run_id] = position
        self._cursor.move(run_id, position)

    def _leave(self, run_id: int) -> None:
        for kept in (self._next, self._finishes, self._lingering):
            kept.pop(run_id, None)
        self._cursor.move(run_id, None)
        self._watcher.forget(run_id)

    async def _entries(self, view: RunView, first: int) -> AsyncIterator[tuple[int, list[Event]]]:
        if view.damage:
            raise DamagedData(view.damage)
        async for seq, entry in self._loader.entries(view.id, first, view.version, _ENTRIES):
            yield seq, past.decoded(view.id, entry)

    async def _history(self, view: RunView) -> AsyncIterator[tuple[Position, Event]]:
        """Each event with the position just after it, as far as they can be read."""
        with contextlib.suppress(DamagedData, WorkflowNotFound):
            async for seq, events in self._entries(view, 1):
                count = 0
                for event in events:
                    count += len(event.chunks) if isinstance(event, Emitted) else 1
                    yield (seq, count), event

    async def _seek_failures(self, root: RunView) -> None:
        """Find again the failed descendants that the cursor has passed, and where it left each."""
        pending = [root]
        while pending:
            view = pending.pop()
            listed, reached, failed = self._next.get(view.id), None, False
            started: list[tuple[Position, list[int]]] = []
            async for position, event in self._history(view):
                if isinstance(event, Started):
                    started.append((position, [*event.workflow_ids]))
                elif isinstance(event, Finished) and not listed and (not reached or event.at <= self._cursor.horizon):
                    reached, failed = position, event.status == "failed"
            if reached and failed:
                self._next[view.id] = reached
            for position, ids in started:
                if position <= (listed or reached or START):
                    pending += await self._own_children(view, ids)

    async def _rest(self, view: RunView) -> None:
        """Take a descendant that has been read to its end off the list, if a resumed stream can tell as much."""
        if (view.ended_at or 0) > self._cursor.horizon:
            if view.id not in self._finishes:
                self._finishes[view.id] = sum([isinstance(event, Finished) async for _, event in self._history(view)])
            if self._finishes[view.id] > 1:
                self._enter(view.id, self._next[view.id])
                self._lingering[view.id] = view
                self._watcher.watch(view.id)
                return
        if view.outcome == "failed":  # It may yet be retried.
            self._cursor.failures = True
            self._cursor.move(view.id, None)
            self._watcher.watch(view.id)
        else:
            self._leave(view.id)

    async def _survey(self) -> dict[int, RunView | None]:
        """Every open descendant as the store has it. That lets the horizon move up."""
        cursor = self._cursor
        horizon = int(self._engine.settings.clock()) - _SETTLED
        ids = self._next.keys() - {cursor.root}
        views = await self._watcher.read(ids)
        for view in views.values():
            if self._next[view.id][0] <= view.version:
                self._enter(view.id, self._next[view.id])
        if cursor.descendants:
            cursor.horizon = max(cursor.horizon, horizon)
        return dict.fromkeys(ids) | views

    def _lingered_enough(self) -> bool:
        oldest = next(iter(self._lingering.values()), None)
        return oldest is not None and (oldest.ended_at or 0) < self._engine.settings.clock() - 2 * _SETTLED

    async def follow(self) -> AsyncGenerator[Chunk]:
        root = await self.open()
        moved: dict[int, RunView | None] | None = None
        with contextlib.closing(self._watcher):
            if self._unsought:
                await self._seek_failures(root)
            while True:
                # Once the root has ended, so that all that descendants committed before that is read.
                if moved is None or root.outcome or self._lingered_enough():
                    moved = await self._survey()
                for run_id in [run_id for run_id, view in moved.items() if view is None]:
                    self._leave(run_id)
                # A stack, because a chain of runs can be deeper than Python's. The root goes last: it tells of
                # what its descendants have done.
                stack = [self._read_all([*(view for _, view in sorted(moved.items()) if view), root])]
                while stack:
                    async for item in stack[-1]:
                        if isinstance(item, Chunk):
                            yield item
                        else:
                            stack.append(self._read_all(item))
                            break
                    else:
                        stack.pop()
                if root.outcome:
                    return
                moved = await self._watcher.moved()
                latest = moved.pop(root.id, root)
                if latest is None:
                    raise WorkflowNotFound(root.id)
                root = latest

    async def _read_all(self, views: Iterable[RunView]) -> AsyncIterator[Chunk | list[RunView]]:
        """Each run's items up to the version in view. A list is of children, to be read before their parent goes on."""
        for view in views:
            if view.id not in self._next:
                continue
            self._lingering.pop(view.id, None)
            is_root = view.id == self._cursor.root
            try:
                async for seq, events in self._entries(view, self._next[view.id][0]):
                    async for item in self._read_entry(view, seq, events):
                        yield item
                    self._next[view.id] = (seq + 1, 0)
            except (DamagedData, WorkflowNotFound) as error:
                if is_root:
                    raise
                if isinstance(error, DamagedData):
                    self._engine.reader.complain(str(error), view.id)
                self._leave(view.id)
                continue
            if view.outcome and not is_root:
                await self._rest(view)
            else:
                self._watcher.watch(view.id)

    async def _read_entry(self, view: RunView, seq: int, events: list[Event]) -> AsyncIterator[Chunk | list[RunView]]:
        resume_seq, passed = self._next[view.id]
        passed = passed if seq == resume_seq else 0
        count = 0
        for event in events:
            if isinstance(event, Emitted):
                step = view.definition.step_name(event.step)
                place = {"step": step, "visit": event.visit, "branch": event.branch, "attempt": event.attempt}
                for text in event.chunks:
                    count += 1
                    if count > passed:
                        yield self._chunk(view, (seq, count), kind="chunk", data=decode(text), **place)
                continue
            count += 1
            if count <= passed:
                continue
            if isinstance(event, Finished) and view.id in self._finishes:
                self._finishes[view.id] += 1
            if isinstance(event, Started) and self._cursor.descendants:
                children = await self._own_children(view, [*event.workflow_ids])
                children = [child for child in children if child.id not in self._next]
                for child in children:
                    self._enter(child.id, START)
                    self._finishes[child.id] = 0
                self._cursor.move(view.id, (seq, count))
                yield children
            elif self._events and (told := announcement(event, view.definition)):
                yield self._chunk(view, (seq, count), **told)

    async def _own_children(self, parent: RunView, ids: Sequence[int]) -> list[RunView]:
        """A forked or replayed run's history also names children that belong to another run."""
        views = await self._watcher.read(ids)
        return [child for _, child in sorted(views.items()) if child.parent == parent.id]

    def _chunk(self, view: RunView, position: Position, **told: Any) -> Chunk:
        self._cursor.move(view.id, position)
        return Chunk(cursor=str(self._cursor), workflow_id=view.id, **told)


class Stream:
    """An async iterator of `Chunk`. As an `async with` block, it checks the run and the cursor on entry."""

    def __init__(self, engine: Engine, root: int, after: str | None, descendants: bool, events: bool) -> None:
        self._reader = _Reader(engine, root, after, descendants, events)
        self._chunks = self._reader.follow()
        self.finished = False
        """Whether the run had finished when the block was entered, so that reading will not wait for it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        self.finished = (await self._reader.open()).outcome is not None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def stream(
    engine: Engine, workflow_id: int, after: str | None = None, *, descendants: bool = False, events: bool = False
) -> Stream:
    """Iterate over what the run's handlers emit, live and from any process, until the run has finished.

    Only committed chunks are yielded. `after` is a chunk's `cursor`: the stream goes on from there with no
    gap or repeat. `descendants` adds the runs it started, to any depth, as far as they have got when it
    finishes. `events` adds steps, gates and endings. Storage faults are waited out. Raises
    `WorkflowNotFound`, or `ValueError` for a cursor that is not from this stream.
    """
    return Stream(engine, checked_id(workflow_id), after, bool(descendants), events)
