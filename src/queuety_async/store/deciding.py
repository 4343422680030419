"""Running a batch of commands through the core, loading what they turn out to need."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from queuety_async.core.commands import execute, workers
from queuety_async.core.commands.salvage import review
from queuety_async.core.model.records import POLICY, SET_ASIDE
from queuety_async.core.model.tx import Missing, Tx
from queuety_async.core.waiting.waits import Overdue
from queuety_async.errors import DamagedData, QueuetyError
from queuety_async.store.cache import Cache
from queuety_async.store.encryption.enrolling import enrol
from queuety_async.store.salvaging import Salvage

_BETWEEN_YIELDS = 400
"""Commands and follow-ups decided before the event loop gets a turn."""


@dataclass(slots=True, eq=False)
class Command:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    run_id: int | None = None
    """The run it is about, which is locked in advance when processes contend."""
    on_done: Callable[[Command], None] | None = None
    deadline: float | None = None
    """When to give up during a storage fault, on the monotonic clock. Without one it is held until it commits."""
    record: str | None = None
    """A record that it is known to need fresh."""
    result: Any = None
    error: Exception | None = None


class PartlyApplied(Exception):
    """A command raised after changing something. The batch must be decided again without it."""

    def __init__(self, command: Command, error: Exception) -> None:
        self.command = command
        self.error = error


async def decide(
    tx: Tx, cache: Cache, commands: Sequence[Command], due_work: Sequence[Command] = (), *, locked: bool = True
) -> None:
    """Give each command its result or its refusal. Neither counts until the transaction commits."""
    if POLICY.name not in cache.records:
        await cache.refresh(tx, (), [POLICY.name, SET_ASIDE.name])  # The second saves a starting worker a query.
    tx.open()
    if cache.loader.keys.label:
        await enrol(tx, cache.loader.keys, cache.loader.fetch)
    commands = [*due_work, *commands]
    await _drain(tx, cache, [(command, command.function, command.args, True) for command in commands])
    reviews = [command for command in commands if command.function is review and command.result]
    if not (cache.damaged or reviews):
        return
    salvage = Salvage(tx, cache, locked=locked)
    for command in reviews:
        await salvage.take_up(command.result)
    called_for = {each.run_id for each in due_work if each.run_id}
    dead = {each.args[1] for each in due_work if each.function is workers.recover}
    while True:
        await salvage.settle(called_for, dead)
        if not tx.follow_ups:
            return
        cause = next((command for command in commands if command.run_id in cache.damaged), commands[-1])
        await _drain(tx, cache, [(cause, *tx.follow_ups.popleft(), False)])


async def _drain(tx: Tx, cache: Cache, queue: list[tuple[Command, Callable[..., Any], tuple[Any, ...], bool]]) -> None:
    follow_ups = tx.follow_ups
    decided = 0
    while queue:
        current, queue = queue, []
        wanted: list[Missing] = []
        for command, function, args, is_command in current:
            while True:
                before = tx.changes
                try:
                    result = execute(tx, function, args)
                    if is_command:
                        command.result, command.error = result, None
                except Exception as error:
                    if tx.changes != before:
                        raise PartlyApplied(command, error) from None
                    if isinstance(error, Missing):
                        wanted.append(error.with_traceback(None))
                        queue.append((command, function, args, is_command))
                    elif is_command and isinstance(error, QueuetyError | Overdue):
                        command.error = error
                    elif not isinstance(error, DamagedData):  # A damaged run stays as it is, and the rest goes on.
                        raise PartlyApplied(command, error) from None
                decided += 1
                if not decided % _BETWEEN_YIELDS:
                    await asyncio.sleep(0)
                if not follow_ups:
                    break
                function, args = follow_ups.popleft()
                is_command = False
            if tx.deferred:
                wanted += [missing for missing, _ in tx.deferred]
                queue += [(command, *follow_up, False) for _, follow_up in tx.deferred]
                tx.deferred = []
        if wanted:
            await cache.supply(tx, wanted)
