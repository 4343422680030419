"""Starting runs."""

from __future__ import annotations

import asyncio
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from pydantic_core import to_json

from queuety_async.client.options import Target, prepare_run
from queuety_async.core.control import unless_cascaded
from queuety_async.core.dispatch import Order
from queuety_async.core.dispatch import dispatch as create_runs
from queuety_async.core.run import Run
from queuety_async.core.tx import Tx
from queuety_async.definition.draft import DispatchOptions, Payload
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.record import Record
from queuety_async.store import borrowed
from queuety_async.values import join, join_list, raised_by

T = TypeVar("T")

_BETWEEN_YIELDS = 1000


def _identity(order: Order) -> bytes:
    return join_list([to_json(order.definition.name), join(order.payload), to_json(order.origin.unique)])


async def dispatch(
    engine: Engine,
    target: Target,
    payload: Payload = None,
    *,
    idempotency_key: str | None = None,
    connection: Any = None,
    **options: Unpack[DispatchOptions],
) -> int:
    """Start a builder, a handler (as a job) or a handler's name, and return the run's id.

    The run is on disk on return. A used `idempotency_key` returns the first run's id. Called inside a
    handler, it starts a child of that handler's run, under the same tree cap, and does so once however often
    the handler starts again. With an asyncpg
    or SQLAlchemy `connection` or session, the run commits with its transaction instead.
    """
    order = prepare_run(engine.settings, target, payload, options, idempotency_key)
    return (await start_runs(engine, [order], connection))[0]


async def dispatch_many(
    engine: Engine,
    target: Target,
    payloads: Iterable[Payload],
    *,
    connection: Any = None,
    **options: Unpack[DispatchOptions],
) -> list[int]:
    """Start one run for each payload in one commit, all or none, and return the ids in order."""
    settings = engine.settings
    orders = await prepare_runs(engine, payloads, lambda payload: prepare_run(settings, target, payload, options))
    if len(orders) > 1 and orders[0].origin.key is not None:
        raise ValueError(
            "This builder has an idempotency key, so only the first payload would run. "
            "Remove the key, or call dispatch with a key for each payload."
        )
    return await start_runs(engine, orders, connection) if orders else []


async def prepare_runs(engine: Engine, sources: Iterable[T], make: Callable[[T], Order]) -> list[Order]:
    most = engine.settings.capacity.items
    orders: list[Order] = []
    known = operator.length_hint(sources)
    for source in sources:
        if known > most or len(orders) == most:
            raise ValueError(f"One call starts at most {most:,} runs {raised_by('items')}.")
        orders.append(make(source))
        if not len(orders) % _BETWEEN_YIELDS:
            await asyncio.sleep(0)
    return orders


async def start_runs(
    engine: Engine,
    orders: Sequence[Order],
    connection: Any = None,
    command: Callable[[Tx, Sequence[Order], int | None], list[int]] = create_runs,
    what: str | None = None,
) -> list[int]:
    """Commit the orders under one dispatch span.

    A handler that starts again gets the same ids: for equal orders, or for the same `what` if that is given.
    """
    commit, attempt = engine.settings.commit_dispatch or commit_runs, engine.executor.caller()
    if attempt is None:
        return await commit(engine, orders, connection, None, command)
    send = functools.partial(commit, engine, orders, connection, attempt.run)
    command = functools.partial(unless_cascaded, command, attempt.claim.task)
    details = [] if what else [*map(_identity, orders)]
    what = what or f"a dispatch of {orders[0].definition.name!r}"
    keyed = any(order.origin.key is not None for order in orders)
    return await Record.of(attempt).call(what, None if keyed else join_list(details), command, send)


async def commit_runs(
    engine: Engine, orders: Sequence[Order], connection: Any, parent: Run | None, command: Callable[..., list[int]]
) -> list[int]:
    parent_id = parent.id if parent else None
    with engine.telemetry.dispatching(orders[0].definition) as (trace, span):
        for order in orders:
            order.origin.trace = parent.origin.trace if parent and not span.is_recording() else trace
        if connection is None:
            ids = await engine.writer.call(parent_id, command, orders, parent_id)
        else:
            store, settings = engine.store.borrowing(connection), engine.settings
            ids = await borrowed.commit(store, settings.clock(), settings.capacity, command, orders, parent_id)
        span.set_attribute("queuety.workflow.id", ids[0])
        return ids
