"""Calls of the API from the body of a workflow function, where each is a recorded operation."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from queuety_async.core.model import codec
from queuety_async.core.model.functions import Command, Raised
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.errors import NotDurable, QueuetyError
from queuety_async.runtime.functions.body import Body
from queuety_async.runtime.functions.loop import BodyLoop
from queuety_async.runtime.handlers import exceptions
from queuety_async.values import Encoded, decode


def body_here() -> Body | None:
    loop = asyncio._get_running_loop()
    return loop.owner if type(loop) is BodyLoop else None


def refusable(command: Callable[[Tx, Run], object]) -> Command:
    """Its refusal becomes an error in the body."""

    def run_it(tx: Tx, run: Run) -> bytes | Raised:
        try:
            return codec.encode(command(tx, run))
        except QueuetyError as error:
            return Raised(type(error).__name__, exceptions.message_of(error), exceptions.store(error).decode())

    return run_it


async def in_body(body: Body, what: str, arguments: Encoded, command: Callable[[Tx, Run], object]) -> Any:
    return await body.perform(*body.written("command", what, arguments), refusable(command), decode)


def refuse_connection(connection: object) -> None:
    if connection is not None:
        raise NotDurable("A workflow function cannot use a connection. Move that line into a @task.")
