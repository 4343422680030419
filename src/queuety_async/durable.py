"""What the body of a workflow function has, beside its tasks and asyncio. Each gives the same on every replay."""

from __future__ import annotations

import asyncio
import logging
import uuid as uuids
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from random import Random
from typing import Any, NoReturn, TypeVar, overload

from queuety_async.core.model.functions import unwrap
from queuety_async.definition.arguments import NAME, check, check_key
from queuety_async.definition.parameters import Typed
from queuety_async.definition.tags import Key, checked_tags, too_many
from queuety_async.errors import InvalidPayload
from queuety_async.runtime.functions.body import Body, running_body
from queuety_async.runtime.functions.loop import BodyLoop
from queuety_async.values import decode, encode

T = TypeVar("T")

__all__ = [
    "Decision",
    "Info",
    "decision",
    "emit",
    "info",
    "input",
    "log",
    "now",
    "patched",
    "publish",
    "random",
    "receive",
    "restart",
    "retire_patch",
    "tag",
    "uuid",
]


@dataclass(frozen=True)
class Decision:
    """The answer to `decision`."""

    approved: bool
    data: Any = None


@dataclass(frozen=True)
class Info:
    """The run that a body belongs to. `key` is its idempotency key."""

    id: int
    key: str | None
    tags: dict[str, str]


def _is_live(_: logging.LogRecord) -> bool:
    loop = asyncio._get_running_loop()
    return not (type(loop) is BodyLoop and loop.quiet)


log = logging.getLogger("queuety_async.workflow")
"""A logger that is silent during replay."""
log.addFilter(_is_live)


_cached_type = lru_cache(maxsize=256)(Typed)


def _typed(annotation: Any) -> Typed:
    try:
        return _cached_type(annotation, "the value")
    except TypeError:  # `Annotated` may hold what has no hash.
        return Typed(annotation, "the value")


def _set_aside(body: Body, name: str, error: InvalidPayload, gate: int = 0) -> None:
    # The reason is no part of what a replay must repeat: pydantic may word it otherwise by then.
    reason = encode(str(error), "the reason", body.settings.capacity)
    body.begin(*body.written("misfit", name, {"gate": b"%d" % gate, "reason": reason}, digest=f"gate {gate}"))


@overload
async def receive(name: str, type: type[T]) -> T: ...
@overload
async def receive(name: str, type: Any = Any) -> Any: ...
async def receive(name: str, type: Any = Any) -> Any:
    """The next signal of this name. One that does not fit `type` is set aside, in the timeline, and the wait goes on.

    If it is cancelled, as by a timeout, it consumes nothing.
    """
    body, typed = running_body("durable.receive"), _typed(type)
    body.note("receive", check_key(name, "signal name", body.settings.capacity), {})
    while True:
        while (kept := body.signals.get(name)) and not body.closed:
            arrival, data = kept.popleft()
            body.turn.consumed.append((name, arrival))
            try:
                return typed.decode(data)
            except InvalidPayload as error:
                _set_aside(body, name, error)
        listener = body.loop.create_future()
        body.listeners[listener] = name
        try:
            await listener
        finally:
            del body.listeners[listener]


def _open_gate(body: Body, kind: str, request: object) -> int:
    return body.begin(*body.written("gate", kind, {"request": encode(request, "the request", body.settings.capacity)}))


async def decision(request: Any = None) -> Decision:
    """Wait for `approve_workflow` or `reject_workflow`. Whoever decides is shown `request`."""
    body = running_body("durable.decision")
    answer = decode(unwrap((await body.outcome(_open_gate(body, "decision", request), "gate")).value))
    return Decision(answer["outcome"] == "approved", answer["data"])


@overload
async def input(request: Any = None, *, type: type[T]) -> T: ...
@overload
async def input(request: Any, type: type[T]) -> T: ...
@overload
async def input(request: Any = None, type: Any = Any) -> Any: ...
async def input(request: Any = None, type: Any = Any) -> Any:
    """Wait for `submit_workflow_input`. An input that does not fit `type` is refused to its sender."""
    body, typed = running_body("durable.input"), _typed(type)
    gate = _open_gate(body, "input", request)
    while True:
        try:
            return typed.decode(unwrap((await body.outcome(gate, "gate")).value))
        except InvalidPayload as error:
            _set_aside(body, "input", error, gate)


def now() -> datetime:
    """The time of the present turn, in UTC."""
    return datetime.fromtimestamp(running_body("durable.now").loop.now, UTC)


def random() -> Random:
    """The run's own source of random values. It is not for secrets."""
    return running_body("durable.random").random


def uuid() -> uuids.UUID:
    """A new random UUID."""
    return uuids.UUID(int=running_body("durable.uuid").random.getrandbits(128), version=4)


def info() -> Info:
    """The run's id, idempotency key and tags. Those that its tasks add are left out, since a replay could not agree."""
    body = running_body("durable.info")
    return Info(body.run_id, body.origin.key, {**body.tags})


def publish(key: str, value: Any) -> None:
    """Put a value in the run's public state, where `Run.value` and its status show it."""
    body = running_body("durable.publish")
    if key == "result":
        raise ValueError("The key 'result' is for what the function returns. Publish under another.")
    capacity = body.settings.capacity
    body.note("publish", check_key(key, "key", capacity), {"value": encode(value, f"the value of {key!r}", capacity)})


def emit(chunk: Any) -> None:
    """Add a chunk to the run's stream."""
    body = running_body("durable.emit")
    body.note("emit", "", {"chunk": encode(chunk, "the chunk", body.settings.capacity)})


def tag(**tags: Key) -> None:
    """Add tags to the run, or change them. The runs that it starts from now on inherit them."""
    body, checked = running_body("durable.tag"), checked_tags(tags)
    if message := too_many({*body.tags, *checked}):
        raise ValueError(message)
    body.note("tag", "", {name: encode(value, "the tag", body.settings.capacity) for name, value in checked.items()})
    body.tags |= checked


def restart(*args: Any, **kwargs: Any) -> NoReturn:
    """Start the function over with these arguments and an empty record. Calls that are open are cancelled.

    The run keeps its id, key, tags, budgets, published values, stream and unconsumed signals.
    """
    body = running_body("durable.restart")
    parameters = body.handler.parameters
    body.restart(parameters.encode(parameters.by_name(args, kwargs), body.settings.capacity))


def patched(name: str) -> bool:
    """`False` for a run that passed this point under code without this call, and otherwise `True`."""
    return running_body("durable.patched").patched(check(NAME, name, "patch name"), retired=False)


def retire_patch(name: str) -> None:
    """Stands where `patched` stood, once no run takes the old branch. It can go when no run has `patched` recorded."""
    running_body("durable.retire_patch").patched(check(NAME, name, "patch name"), retired=True)
