"""What runs have cost together with their descendants."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from msgspec import DecodeError

from queuety_async.client.model import Model
from queuety_async.core.damage import DamagedRun
from queuety_async.core.model.records import BUDGET
from queuety_async.core.model.run import Header, Run, decode_header
from queuety_async.core.spending import budgets, named
from queuety_async.definition.arguments import COUNT, check, run_id
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader
from queuety_async.store.queries import runs as queries

_DEPTH = 50


class TreeCost(Model):
    """What a run and its descendants have spent."""

    cost_units: int
    complete: bool
    """If not, counting stopped early and the cost may be higher."""
    in_usd: bool
    """Whether the run is under a cap or a named budget that was given in `usd`."""


async def _in_usd(reader: Loader, runs: list[Run]) -> set[int]:
    owners = await reader.runs({cap for run in runs for cap in run.origin.caps or ()}, {}, data=False)
    money: set[int | str] = {run.id for run in (*runs, *owners.values()) if run and run.cost.money}
    if names := {name for run in runs for name in run.origin.budgets or ()}:
        policy, records = await reader.policy(), await reader.records([BUDGET.name + name for name in names])
        terms = {name: named.terms_of(name, records[BUDGET.name + name].value, policy) for name in names}
        money.update(name for name, each in terms.items() if each and each.money)
    return {run.id for run in runs if money & {run.id, *(run.origin.caps or ()), *(run.origin.budgets or ())}}


def _spent(header: Header) -> int:
    return (header.tree or header.cost).spent + budgets.unsettled(header)


async def tree_costs(engine: Engine, workflow_ids: Iterable[int], *, cap: int = 10_000) -> dict[int, TreeCost]:
    """The cost of each of these runs that exists, with its descendants.

    A run with a tree cap keeps that sum. For the others it reads the stored descendants, at most `cap` in all.
    """
    reader, room = engine.reader, check(COUNT, cap, "cap")
    runs = [*filter(None, (await reader.runs({*map(run_id, workflow_ids)}, {}, data=False)).values())]
    costs = Counter({run.id: _spent(run) for run in runs})
    parents: dict[int, int] = {}
    partial = {run.id for run in runs if isinstance(run, DamagedRun)}
    generation = [run.id for run in runs if not run.tree]
    for _ in range(_DEPTH):
        rows = await queries.heads_of_children(reader, generation, room + 1) if generation else []
        if len(rows) > room:
            partial.update(each for each in generation if each >= rows[room][1])
        generation = []
        for child, parent, head in rows[:room]:
            parents[child] = parent
            if child not in costs:
                try:
                    header = decode_header(head)
                except DecodeError:  # It is damaged.
                    partial.add(child)
                    continue
                costs[child] = _spent(header)
                if not header.tree:
                    generation.append(child)
        room -= len(rows[:room])
    partial.update(generation)
    for child in sorted(parents, reverse=True):  # A child is younger than its parent.
        costs[parents[child]] += costs[child]
        if child in partial:
            partial.add(parents[child])
    money = await _in_usd(reader, runs)
    return {
        run.id: TreeCost(cost_units=costs[run.id], complete=run.id not in partial, in_usd=run.id in money)
        for run in runs
    }
