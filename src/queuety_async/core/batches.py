"""Creating a batch or a chain: several runs that refer to each other, in one commit."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pydantic_core import to_json

from queuety_async.core import dependencies, dispatch
from queuety_async.core.dispatch import Order
from queuety_async.core.steps import batch
from queuety_async.core.tx import Missing, Tx, refusing


def _admit(tx: Tx, orders: Sequence[Order], parent_id: int | None, keyed: Order) -> int | None:
    """Ask for all that the orders need and refuse any that is unfit. Returns the run that has the key, if any."""
    if keyed.origin.key is not None and (owner := tx.key_owner(keyed.origin.key)):
        dispatch.check_same_work(tx, keyed, owner, "idempotency key")
        return owner
    tx.need([parent_id] if parent_id else ())
    if len(tx.ids) < len(orders):
        raise Missing(ids=len(orders))
    with refusing():
        for order in orders:
            dispatch.prepare(tx, order)
    return None


def create_batch(tx: Tx, orders: Sequence[Order], parent_id: int | None) -> list[int]:
    """Command: the first order is the batch, and the rest become its children. Returns the batch's id."""
    if owner := _admit(tx, orders, parent_id, orders[0]):
        return [owner]
    (batch_id,) = dispatch.dispatch(tx, orders[:1], parent_id)
    jobs = dispatch.dispatch(tx, orders[1:], batch_id)
    tx.run(batch_id).data.put(dependencies.GROUPS, batch.JOBS, to_json(jobs))
    return [batch_id]


def create_chain(tx: Tx, orders: Sequence[Order], parent_id: int | None) -> list[int]:
    """Command: each run starts once the one before has completed. Returns the id of the last."""
    if owner := _admit(tx, orders, parent_id, orders[-1]):
        return [owner]
    previous: list[int] = []
    for order in orders:
        previous = dispatch.dispatch(tx, [dataclasses.replace(order, after=previous)], parent_id)
    return previous
