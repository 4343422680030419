"""Calling a handler: its arguments, timeout and middleware, and what its return or exception means."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
import traceback
from typing import Any

from pydantic import ValidationError

from queuety_async.core import effects
from queuety_async.core.attempts import Report
from queuety_async.definition.arguments import CENTURY, explain
from queuety_async.definition.handlers import REGISTRY, Handler
from queuety_async.definition.values import decode, encode, encode_mapping, has_keys, storable
from queuety_async.errors import BudgetExceeded, InvalidPayload, NonRetryable, RetryAfter, StoreUnavailable, WaitTimeout
from queuety_async.runtime import recall
from queuety_async.runtime.attempt import Attempt
from queuety_async.runtime.context import Context

log = logging.getLogger("queuety_async")

_FINAL = (NonRetryable, BudgetExceeded, InvalidPayload, WaitTimeout)


class _Unfit(NonRetryable):
    """A stored value does not fit the handler's model."""


async def perform(attempt: Attempt, coroutine: asyncio.Task[None]) -> Report:
    """Run the attempt to its end. Nothing the handler does makes this raise."""
    engine = attempt.engine
    started_at = engine.settings.clock()
    if attempt.interrupted:
        return Report("released", started_at)
    telemetry = engine.telemetry
    detach = telemetry.attempt_started(attempt, started_at) if telemetry.enabled else None
    timeout = attempt.call.timeout
    timer = timeout and engine.loop.call_later(timeout, attempt.interrupt, "timeout")
    context: Context[Any] | None = None
    error: BaseException | None = None
    output = None
    attempt.coroutine = coroutine
    try:
        try:
            handler = REGISTRY[attempt.call.handler]
            if engine.settings.overrides:
                handler = engine.settings.overrides.get(handler.call.handler, handler)
            if attempt.state_position:
                attempt.state = await recall.state_left(attempt)
            if handler.signature.wants_context or handler.middleware or handler.signature.streams:
                context = Context(attempt, await recall.chunks(attempt) if effects.EMITTED in attempt.memos else [])
            if handler.middleware:
                call_next: Any = functools.partial(_call, attempt, handler, context)
                for middleware in reversed(handler.middleware):
                    call_next = functools.partial(middleware, context, call_next)
                output = _encode(attempt, await call_next())
            else:
                output = _encode(attempt, await _call(attempt, handler, context))
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = raised
        if context and context._parking:
            await context._settle()
    finally:
        attempt.coroutine = None
        if timer:
            timer.cancel()
        if detach:
            detach()
    if attempt.interrupted == "timeout":
        cause, error = error, TimeoutError(f"The handler ran longer than its timeout of {timeout:g} s.")
        error.__cause__ = cause
    elif attempt.interrupted:
        return Report("released", started_at)
    elif context and context._parking:
        return Report("parked", started_at, context._parking)
    return Report("ok", started_at, output) if error is None else _failure(attempt, error, started_at)


async def _call(attempt: Attempt, handler: Handler, context: Context[Any] | None) -> Any:
    signature = handler.signature
    try:
        args, kwargs = signature.bind(attempt.state, attempt.arguments, context)
    except ValidationError as error:
        raise _Unfit(f"The stored value does not fit {error.title}: {explain(error)}.") from None
    if signature.is_async:
        result = handler.function(*args, **kwargs)
    else:
        result = await attempt.engine.threads.run(functools.partial(handler.function, *args, **kwargs))
    if not signature.streams:
        return await result if signature.is_async or inspect.isawaitable(result) else result
    assert context
    emitted = context._emitted = []
    async with contextlib.aclosing(result):
        async for chunk in result:
            await context.emit(chunk)
    chunks = [*map(decode, context._continued), *map(decode, emitted)]
    return chunks if _is_whole_value(attempt) else {attempt.step_name: chunks}


def _is_whole_value(attempt: Attempt) -> bool:
    """Whether the output is one JSON value, rather than a mapping to merge."""
    task = attempt.task
    return task.role == "branch" and attempt.run.definition.steps[task.step].kind == "for_each"


def _encode(attempt: Attempt, value: Any) -> Any:
    role, capacity = attempt.task.role, attempt.engine.settings.capacity
    if role != "step":
        if inspect.iscoroutine(value):  # It would pass for true, or for a compensation that was carried out.
            value.close()
            raise NonRetryable("The handler returned a coroutine that never ran. An `await` is missing.")
        if role in ("condition", "guard"):
            return b"true" if value else b"false"
        if role in ("undo", "hook"):
            return None
        if _is_whole_value(attempt):
            return encode(value, "the branch's output", capacity)
    if type(value) is not dict and value is not None and attempt.run.definition.form == "job" and not has_keys(value):
        value = {"result": value}
    return encode_mapping(value, "the output", capacity)


def _failure(attempt: Attempt, raised: BaseException, started_at: float) -> Report:
    error = raised
    while isinstance(error, BaseExceptionGroup):
        decisive = error.subgroup((*_FINAL, RetryAfter)) or error
        if decisive is error and len(error.exceptions) > 1 and not error.subgroup(_FINAL):
            break
        error = decisive.exceptions[0]
    if isinstance(error, StoreUnavailable):  # Not the handler's doing, so it uses no attempt.
        return Report("released", started_at, delay=1.0)
    kind = "ValidationError" if isinstance(error, _Unfit) else type(error).__name__
    try:
        message = storable(str(error))
    except Exception:
        message = "(the exception could not be printed)"
    # The message may quote state, so it goes to the timeline and not to the log.
    log.warning(
        "Workflow %d: attempt %d at step %r raised %s.",
        attempt.claim.run,
        attempt.attempt,
        attempt.step_name,
        kind,
    )
    trace = storable("".join(traceback.format_exception(raised)), 16_000)
    delay = min(error.seconds, CENTURY) if isinstance(error, RetryAfter) else None
    return Report("failed", started_at, None, (kind, message, trace), not isinstance(error, _FINAL), delay)
