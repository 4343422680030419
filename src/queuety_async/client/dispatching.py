"""Starting runs."""

from __future__ import annotations

import asyncio
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from pydantic_core import to_json

from queuety_async.client import transactions
from queuety_async.client.options import Prepared, Target, own_options, prepare_run
from queuety_async.core.commands import dispatch as dispatch_commands
from queuety_async.core.commands.dispatch import unless_cascaded
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.definition.draft import DispatchOptions, Payload
from queuety_async.definition.tags import Key
from queuety_async.errors import KeyConflict
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.store.interface import Session
from queuety_async.values import join, join_list, raised_by

T = TypeVar("T")

_BETWEEN_YIELDS = 1000
_TWO_FORMS = "dispatch_many takes a target and its payloads, or one list of prepared calls."


def _identity(new: NewRun) -> bytes:
    tags = [to_json(sorted(new.origin.tags.items()))] if new.origin.tags else []
    name = to_json(new.debounce.key if new.debounce else new.origin.unique)
    return join_list([to_json(new.definition.name), join(new.payload), name, *tags])


async def dispatch(
    engine: Engine,
    target: Target,
    payload: Payload = None,
    *,
    idempotency_key: Key | None = None,
    connection: Any = None,
    **options: Unpack[DispatchOptions],
) -> int:
    """Start a builder, a handler (as a job) or a handler's name, and return the run's id.

    The run is on disk on return. A used `idempotency_key` returns the first run's id. Called inside a
    handler, it starts a child of that handler's run, under the same tree cap, and does so once however often
    the handler starts again. With a `connection` or session of your own to the same database, the run commits or rolls
    back with its transaction instead.
    """
    connection = own_options(target).get("connection") if connection is None else connection
    new = prepare_run(engine.settings, target, payload, options, idempotency_key, connection)
    return (await start_runs(engine, [new], connection))[0]


async def dispatch_many(
    engine: Engine,
    target: Target | Iterable[Prepared],
    payloads: Iterable[Payload] | None = None,
    *,
    connection: Any = None,
    **options: Unpack[DispatchOptions],
) -> list[int]:
    """Start one run for each payload in one commit, all or none, and return the ids in order.

    Instead of a target and payloads, it takes a list of what `prepare` gives, of any tasks and workflow functions.
    """
    prepare = functools.partial(prepare_run, engine.settings, options=options, connection=connection)
    if isinstance(target, str) or not isinstance(target, Iterable):
        if payloads is None:
            raise TypeError(_TWO_FORMS)
        new_runs = await prepare_runs(engine, payloads, functools.partial(prepare, target))
        if len(new_runs) > 1 and new_runs[0].origin.key is not None:
            raise ValueError(
                "This builder has an idempotency key, so only the first payload would run. "
                "Remove the key, or call dispatch with a key for each payload."
            )
    elif payloads is None:
        new_runs = await prepare_runs(engine, target, lambda call: prepare(call, None))
        _check_repeats(new_runs)
    else:
        raise TypeError(_TWO_FORMS)
    return await start_runs(engine, new_runs, connection) if new_runs else []


def _check_repeats(new_runs: Sequence[NewRun]) -> None:
    """The second would be answered with the run of the first. There is no run yet for a `KeyConflict` to name."""
    first: dict[tuple[str, str], object] = {}
    for new in new_runs:
        origin, name = new.origin, new.definition.name
        for label, key, work in (
            ("idempotency key", origin.key, (name, origin.arguments, origin.tags)),
            ("unique name", origin.unique and origin.unique[1:], name),
        ):
            if key and first.setdefault((label, key), work) != work:
                raise ValueError(f"Two of these calls differ and have the same {label}, {key!r}. Give each its own.")


async def prepare_runs(engine: Engine, sources: Iterable[T], make: Callable[[T], NewRun]) -> list[NewRun]:
    most = engine.settings.capacity.items
    new_runs: list[NewRun] = []
    known = operator.length_hint(sources)
    for source in sources:
        if known > most or len(new_runs) == most:
            raise ValueError(f"One call starts at most {most:,} runs {raised_by('items')}.")
        new_runs.append(make(source))
        if not len(new_runs) % _BETWEEN_YIELDS:
            await asyncio.sleep(0)
    return new_runs


async def start_runs(
    engine: Engine,
    new_runs: Sequence[NewRun],
    connection: Any = None,
    command: Callable[[Tx, Sequence[NewRun], int | None], list[int]] = dispatch_commands.dispatch,
    what: str | None = None,
) -> list[int]:
    """Commit the new runs under one dispatch span.

    A handler that starts again gets the same ids: for equal runs, or for the same `what` if that is given.
    """
    commit, attempt = engine.settings.commit_dispatch or commit_runs, engine.executor.caller()
    if attempt:
        command = functools.partial(unless_cascaded, command, attempt.claim.task)
    try:
        if connection is not None:
            async with transactions.session_of(engine, connection) as session:
                if session:
                    for new in new_runs if attempt else ():
                        key = new.origin.key or transactions.handlers_key(engine, "a dispatch", _identity(new))
                        new.origin.key = key
                    return await commit(engine, new_runs, session, attempt.run if attempt else None, command)
        if attempt is None:
            return await commit(engine, new_runs, None, None, command)
        send = functools.partial(commit, engine, new_runs, None, attempt.run)
        details = [] if what else [*map(_identity, new_runs)]
        what = what or f"a dispatch of {new_runs[0].definition.name!r}"
        keyed = any(new.origin.key is not None for new in new_runs)
        return await attempt.part(Replay).call(what, None if keyed else join_list(details), command, send)
    except KeyConflict as conflict:
        conflict.run = engine.owner.get_run(conflict.workflow_id)
        raise


async def commit_runs(
    engine: Engine,
    new_runs: Sequence[NewRun],
    session: Session | None,
    parent: Run | None,
    command: Callable[..., list[int]],
) -> list[int]:
    parent_id = parent.id if parent else None
    with engine.telemetry.dispatching(new_runs[0].definition) as (trace, span):
        for new in new_runs:
            new.origin.trace = parent.origin.trace if parent and not span.is_recording() else trace
        if session is None:
            ids = await engine.writer.call(parent_id, command, new_runs, parent_id)
        else:
            ids = await transactions.commit(engine, session, command, new_runs, parent_id)
        span.set_attribute("queuety.workflow.id", ids[0])
        return ids
