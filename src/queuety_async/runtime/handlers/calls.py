"""Calling a handler: its arguments, timeout and middleware, and what its return or exception means."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
import traceback
from collections.abc import Sequence
from typing import Any

from queuety_async.core.lifecycle.attempts import Report
from queuety_async.core.model import memos
from queuety_async.core.model.errors import AttemptError, Cause
from queuety_async.core.steps import parallel
from queuety_async.definition.arguments import CENTURY
from queuety_async.definition.handlers import REGISTRY, Handler, Middleware
from queuety_async.definition.parameters import Parameters
from queuety_async.errors import BudgetExceeded, InvalidPayload, NonRetryable, RetryAfter, StoreUnavailable, WaitTimeout
from queuety_async.runtime.handlers import earlier, exceptions, own_lock
from queuety_async.runtime.handlers.answers import Answers
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.children import Child, Children
from queuety_async.runtime.handlers.context import Context
from queuety_async.runtime.handlers.entering import Unfit, bind, call_blocking, hooks
from queuety_async.runtime.handlers.parking import Parking
from queuety_async.runtime.handlers.rates import keep_rate
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.runtime.handlers.suspects import Suspects
from queuety_async.runtime.handlers.threads import in_thread
from queuety_async.runtime.handlers.unpaid import Unpaid
from queuety_async.store.interface import Locked
from queuety_async.values import decode, encode, encode_mapping, has_keys, storable

log = logging.getLogger("queuety_async")

_PLAIN = frozenset({dict, list, str, int, float, bool, type(None)})
"""Results that need no closer look."""
_FINAL = (NonRetryable, BudgetExceeded, InvalidPayload, WaitTimeout)


def handler_of(attempt: Attempt) -> Handler:
    handler, overrides = REGISTRY[attempt.call.handler], attempt.process.settings.overrides
    return overrides.get(handler.call.handler, handler) if overrides else handler


async def perform(attempt: Attempt, coroutine: asyncio.Task[None], suspects: Suspects, children: Children) -> Report:
    """Run the attempt to its end. Nothing the handler does makes this raise."""
    process, started_at = attempt.process, attempt.started_at
    if attempt.interrupted:
        return Report("released", started_at)
    timer = None
    context: Context[Any] | None = None
    error: BaseException | None = None
    output = replay = parking = child = None
    timeout_handled = False
    attempt.coroutine, admitted_at = coroutine, attempt.run.updated_at
    try:
        try:
            if attempt.task.crashes:
                await suspects.admit(attempt)
            handler = handler_of(attempt)
            around = process.settings.middleware + handler.middleware
            if handler.modules:  # The wait for one is no part of the timeout.
                child = await children.take(handler, around)
            if attempt.call.rate_limit:
                await keep_rate(attempt, attempt.call.rate_limit[1], admitted_at)
            if timeout := attempt.call.timeout:
                attempt.overdue = process.loop.create_future()
                timer = process.loop.call_later(timeout, attempt.interrupt, "timeout")
            if attempt.past_state:
                attempt.state = await earlier.state_left(attempt, attempt.past_state)
            if memos.STREAM in attempt.memos:
                attempt.earlier_chunks = await earlier.chunks(attempt)
            if handler.signature.wants_context or around or handler.signature.streams:
                context = attempt.part(Context)
            if attempt.memos:
                Unpaid(free=True).follow(process.loop)
            if around:

                async def call_handler() -> Any:
                    nonlocal timeout_handled
                    try:
                        if attempt.interrupted != "timeout":
                            result = await _call(attempt, handler, context, around, child)
                        if attempt.interrupted != "timeout":
                            return result
                    except BaseException as raised:
                        if attempt.interrupted != "timeout":
                            raise
                        timeout_handled = True
                        coroutine.uncancel()
                        raise _timed_out(attempt) from raised
                    timeout_handled = True
                    raise _timed_out(attempt)

                call_next: Any = call_handler
                for middleware in reversed(around):
                    call_next = functools.partial(middleware, context, call_next)
                output = _encode(attempt, handler, await call_next())
            else:
                output = _encode(attempt, handler, await _call(attempt, handler, context, around, child))
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = raised
        if attempt.parts and (replay := attempt.used(Replay)):
            if parking := attempt.used(Parking):
                parking.close()
            await replay.settle(finish=error is not None)
            error = replay.diverged or error
    finally:
        attempt.coroutine = None
        if child:
            children.give_back(child)
        if timer:
            timer.cancel()
        if attempt.task.crashes:
            suspects.clear(attempt)
    if isinstance(error, Locked) and not attempt.interrupted:
        error = await own_lock.blamed(attempt, error)
    if attempt.interrupted == "timeout" and not timeout_handled:
        cause, error = error, _timed_out(attempt)
        error.__cause__ = cause
    if attempt.interrupted and attempt.interrupted != "timeout":
        report = Report("released", started_at)
    elif parking and parking.requests and not attempt.interrupted:
        report = Report("parked", started_at, parking.requests)
    else:
        report = Report("ok", started_at, output) if error is None else _failure(attempt, error, started_at)
    if replay:
        report.changes = replay.last_changes(error, parked=report.outcome == "parked")
        if error and report.outcome == "failed" and (answers := attempt.used(Answers)):
            report.changes = [*report.changes, *answers.suspected_of(error)]
    return report


def _timed_out(attempt: Attempt) -> TimeoutError:
    return TimeoutError(f"The handler ran longer than its timeout of {attempt.call.timeout:g} s.")


async def _call(
    attempt: Attempt, handler: Handler, context: Context[Any] | None, around: Sequence[Middleware], child: Child | None
) -> Any:
    if (transaction := attempt.transaction) and not transaction.session:
        inside = functools.partial(_call, attempt, handler, context, around, child)
        return await transaction.around(inside, functools.partial(_encode, attempt, handler))
    if (
        isinstance(handler.signature, Parameters)
        and _returns(attempt)
        and (attempt.task.call or not attempt.run.origin.from_state)
    ):
        handler.signature.refuse_unknown(attempt.state.keys() - {"result"})  # A fork of a job that had ended has that.
    if child:
        return await child.call(attempt.state, attempt.arguments)
    args, kwargs = bind(handler, attempt.state, attempt.arguments, context)
    if handler.signature.is_async:
        result = handler.function(*args, **kwargs)
    else:
        result = await in_thread(attempt, functools.partial(call_blocking, hooks(around), handler, args, kwargs))
    if type(result) in _PLAIN:
        return result
    if inspect.isawaitable(result):
        result = await result
    # Only the result shows whether a decorator has consumed a generator or handed it on.
    if not (context and inspect.isasyncgen(result)):
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise InvalidPayload(
                "The handler returned a generator that never ran. Make it a list, or yield from an `async def`."
            )
        return result
    emitted = context._emitted = []
    async with contextlib.aclosing(result):
        async for chunk in result:
            await context.emit(chunk)
    # What is repeated after a wait is among the earlier chunks already.
    chunks = [*map(decode, context._continued)]
    chunks += [decode(chunk) for chunk, repeated in emitted if not (repeated and context._continued)]
    return chunks if _is_whole_value(attempt) else {attempt.step_name: chunks}


def _returns(attempt: Attempt) -> bool:
    """Whether it is a call with arguments and a result, rather than a step over a state."""
    role = attempt.task.role
    return role == "call" or (role == "step" and attempt.run.definition.returns)


def _is_whole_value(attempt: Attempt) -> bool:
    """Whether the output is one JSON value, rather than a mapping to merge."""
    task = attempt.task
    return task.role == "branch" and attempt.run.definition.steps[task.step].kind == "for_each"


def _refuse_what_never_ran(value: object) -> None:
    """It would pass for true, or for a compensation that was carried out."""
    if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        if inspect.iscoroutine(value):
            value.close()
        missing = "An `await`" if inspect.isawaitable(value) else "A loop"
        raise NonRetryable(f"The handler returned a {type(value).__name__} that never ran. {missing} is missing.")
    if isinstance(value, contextlib.ContextDecorator | contextlib.AsyncContextDecorator):
        raise NonRetryable("The handler returned a context manager that never ran. A `with` is missing.")


def _encode(attempt: Attempt, handler: Handler, value: Any) -> Any:
    role, capacity = attempt.task.role, attempt.process.settings.capacity
    if isinstance(handler.signature, Parameters) and (_returns(attempt) or _is_whole_value(attempt)):
        encoded = handler.signature.result.encode(value, capacity)
        return {"result": encoded} if role == "step" else encoded
    if role != "step":
        if type(value) not in _PLAIN:
            _refuse_what_never_ran(value)
        if role in ("condition", "guard"):
            return b"true" if value else b"false"
        if role in ("undo", "hook"):
            return None
        if _is_whole_value(attempt):
            return encode(value, "the branch's output", capacity)
    if type(value) is not dict and value is not None and attempt.run.definition.form == "job" and not has_keys(value):
        value = {"result": value}
    elif isinstance(handler.signature, Parameters) and value is not None and not has_keys(value):
        return {attempt.step_name: handler.signature.result.encode(value, capacity)}
    output = encode_mapping(value, "the output", capacity)
    if (defaults := handler.signature.settle(value, output, attempt.state)) and role == "branch":
        output[parallel.DEFAULTS] = encode(defaults, "the output", capacity)
    return output


def _failure(attempt: Attempt, raised: BaseException, started_at: float) -> Report:
    error = raised
    while isinstance(error, BaseExceptionGroup):
        decisive = error.subgroup((*_FINAL, RetryAfter)) or error
        if decisive is error and len(error.exceptions) > 1 and not error.subgroup(_FINAL):
            break
        error = decisive.exceptions[0]
    if isinstance(error, StoreUnavailable):  # Not the handler's doing, so it uses no attempt.
        return Report("released", started_at, delay=1.0)
    kind = "ValidationError" if isinstance(error, Unfit) else type(error).__name__
    attempt.raised = raised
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
    described = AttemptError(kind, exceptions.message_of(error), trace)
    cause = Cause.BUDGET_EXCEEDED if isinstance(error, BudgetExceeded) else None
    stored = exceptions.store(raised).decode() if attempt.task.role == "call" else None
    return Report("failed", started_at, stored, described, _is_worth_retrying(attempt, error), delay, cause=cause)


def _is_worth_retrying(attempt: Attempt, error: BaseException) -> bool:
    if isinstance(error, (*_FINAL, RetryAfter)):
        return isinstance(error, RetryAfter)
    names = attempt.call.retry_on
    rule: Any = handler.retry_on if (handler := REGISTRY.get(attempt.call.handler)) else None

    def matches(each: BaseException) -> bool:
        if names is not None:
            return any(exceptions.class_name(kind) in names for kind in type(each).__mro__)
        return rule is None or bool(isinstance(each, rule) if isinstance(rule, tuple) else rule(each))

    try:
        return matches(error) or (isinstance(error, BaseExceptionGroup) and all(map(matches, exceptions.leaves(error))))
    except Exception:
        log.exception("The retry_on of %r raised, so the attempt is retried.", attempt.call.handler)
        return True
