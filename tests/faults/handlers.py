"""The handlers of generated workflows. Each tells a witness what it really did, for the audit to compare."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from faults import internals
from faults.verdicts import digest
from queuety_async import END, NonRetryable, Queuety, RetryAfter, WaitTimeout, WorkflowFinished, handler

AT_ONCE = 2
"""What each shared limit below allows: a tenant's group, a handler's own limit, and a cost budget."""
RATE = (3, 0.2)
METERED = ("metered", 5)
"""A group and its budget. Where that is not set, the group runs one call at a time."""


@dataclass
class Witness:
    """One process's `deps`. Its notes outlive the process, as the effects of real handlers do."""

    process: str
    random: Random
    write: Callable[[list], None]
    pace: float = 1.0
    """Scales how long handlers take."""

    def note(self, kind, *fields):
        self.write([self.process, kind, *fields])

    def nonce(self):
        return self.random.getrandbits(48)

    def block(self, seconds, then):
        time.sleep(seconds * self.pace)
        then()

    async def work(self):
        if seconds := self.random.choice((0, 0, 0.002, 0.03, 0.3)):
            await asyncio.sleep(seconds * self.pace)


async def _begin(ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    await ctx.deps.work()


def _output(state, ctx):
    """`_steps` counts the results that were taken, and `trail` grows as a chat history does."""
    nonce = ctx.deps.nonce()
    return {
        "_steps": state.get("_steps", 0) + 1,
        f"k{nonce % 4}": nonce,
        "trail": [*state.get("trail", [])[-20:], f"{nonce:024}"],
    }


@handler(name="faults.plain")
async def plain(state, ctx):
    await _begin(ctx)
    return _output(state, ctx)


@handler(name="faults.flaky", cost_units=2, backoff=[0, 0.05])
async def flaky(state, ctx):
    await _begin(ctx)
    luck = ctx.deps.random.random()
    if luck < 0.4:
        raise NonRetryable("for good") if luck < 0.08 else RetryAfter(0.02) if luck < 0.15 else OSError("for now")
    return _output(state, ctx)


@handler(name="faults.slow", timeout=0.1, backoff=0.01)
async def slow(state, ctx):
    try:
        await _begin(ctx)
    finally:
        await ctx.deps.work()
    return _output(state, ctx)


async def _within(limit, state, ctx):
    place = ctx.deps.nonce()
    ctx.deps.note("entered", limit, place, AT_ONCE)
    try:
        await _begin(ctx)
    finally:
        ctx.deps.note("left", limit, place)
    return _output(state, ctx)


@handler(name="faults.grouped", concurrency_group="tenant:{tenant}", concurrency_limit=AT_ONCE)
async def grouped(state, ctx):
    return await _within(f"tenant:{state['tenant']}", state, ctx)


@handler(name="faults.metered", concurrency_group=METERED[0], cost_units=2)
async def metered(state, ctx):
    return await _within("a cost budget", state, ctx)


@handler(name="faults.rated", rate_limit=RATE, concurrency_limit=AT_ONCE)
async def rated(state, ctx):
    ctx.deps.note("admitted", *internals.admission(ctx))
    return await _within("a handler's limit", state, ctx)


@handler(name="faults.hanger", timeout=0.1, backoff=0, concurrency_limit=AT_ONCE)
def hanger(state, ctx):
    """Its thread may outlive its timeout. That keeps its place, and the retry waits for it."""
    witness, ticket = ctx.deps, ctx.deps.nonce()
    limits = {"a limit on threads": AT_ONCE, f"the visit {ctx.idempotency_key}": 1}
    witness.note("began", ctx.idempotency_key)
    witness.note("blocked")
    for limit, most in limits.items():
        witness.note("entered", limit, ticket, most)
    witness.block(witness.random.choice((0.01, 0.01, 0.5)), lambda: [witness.note("left", at, ticket) for at in limits])
    return _output(state, ctx)


async def _spend(ctx, nested=False):
    async with ctx.reserve(4):
        luck, units = ctx.deps.random.random(), ctx.deps.random.randint(0, 4)
        if luck < 0.15 and not nested:
            await _spend(ctx, nested=True)
        ctx.deps.note("spent", ctx.workflow_id, units)
        await ctx.deps.work()
        if luck > 0.85 and not nested:
            raise OSError("paid for, and no answer")
        await ctx.charge(units)


@handler(name="faults.reserver", backoff=0)
async def reserver(state, ctx):
    await _begin(ctx)
    await asyncio.gather(*[_spend(ctx) for _ in range(ctx.deps.random.randint(1, 2))], return_exceptions=True)
    return _output(state, ctx)


@handler(name="faults.charger")
async def charger(state, ctx):
    await _begin(ctx)
    await ctx.charge(3)
    ctx.deps.note("charged", ctx.workflow_id, 3)
    return _output(state, ctx)


def _payer(ctx):
    version = internals.claim_version(ctx)

    async def pay(key, odds_of_failure=0):
        ctx.deps.note("paid", ctx.idempotency_key, key, version)
        await ctx.deps.work()
        if ctx.deps.random.random() < odds_of_failure:
            raise OSError("the provider is down")
        return ctx.deps.nonce()

    return pay


@handler(name="faults.agent", backoff=0)
async def agent(state, ctx):
    """A tool loop: paid calls, chunks, and a wait between them."""
    witness, pay = ctx.deps, _payer(ctx)
    await _begin(ctx)
    for key in ("first", "second"):
        witness.note("recalled", ctx.idempotency_key, key, await ctx.once(key, pay, key))
        await ctx.emit(key)
        if witness.random.random() < 0.15:
            raise OSError("between calls")
        with contextlib.suppress(WaitTimeout):
            if key == "first" and state["tenant"] == "a":
                await ctx.wait_for_signal("tool", "tool", timeout=0.3)
            elif key == "first":
                await ctx.wait_for_decision("tool", {"tool": key})
    return _output(state, ctx)


async def _nap(ctx, key, seconds=0.2):
    """The data of a signal, if one comes in time."""
    with contextlib.suppress(WaitTimeout):
        return await ctx.wait_for_signal(key, "tool", timeout=seconds)


@handler(name="faults.forgiver", backoff=0)
async def forgiver(state, ctx):
    """Once it has got past a failure, every later start must take the same way round it."""
    pay = _payer(ctx)
    await _begin(ctx)
    try:
        way = await ctx.once("primary", pay, "primary", 0.6)
    except OSError:
        way = await ctx.once("fallback", pay, "fallback")
    ctx.deps.note("recalled", ctx.idempotency_key, "the way taken", way)
    await _nap(ctx, "nap")
    return _output(state, ctx)


@handler(name="faults.recorder", backoff=0)
async def recorder(state, ctx):
    """None of what it does before its waits may be done again after them."""
    key = ctx.idempotency_key
    ctx.deps.note("began", key)
    child = await Queuety.dispatch(plain, {"order": key})
    ctx.deps.note("dispatched", child, key, None, False)
    with contextlib.suppress(WorkflowFinished):
        await Queuety.signal(ctx.workflow_id, "noise", {"sent": key})
        ctx.deps.note("signalled", ctx.workflow_id, key)
    await ctx.emit(key)
    await ctx.charge(1)
    await ctx.deps.work()  # Before the charge, it could be a paid call.
    await ctx.put_artifact("draft", key)
    await ctx.progress(1, 2)
    await _nap(ctx, "first")
    await _nap(ctx, "second", 0.05)
    ctx.deps.note("recorded", key)
    return _output(state, ctx)


@handler(name="faults.racer", backoff=0)
async def racer(state, ctx):
    """Several waits at once, beside a paid call. Tenant a gives the slower ones up."""
    await _begin(ctx)
    waits = [asyncio.create_task(_nap(ctx, name, seconds)) for name, seconds in (("short", 0.2), ("long", 0.6))]
    try:
        await ctx.once("call", _payer(ctx), "call")
        await asyncio.wait(
            waits, return_when=asyncio.FIRST_COMPLETED if state["tenant"] == "a" else asyncio.ALL_COMPLETED
        )
        answers = [wait.result() for wait in waits if wait.done()]
    finally:
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
    for answer in filter(None, answers):
        ctx.deps.note("took", ctx.idempotency_key, answer["sent"])
    return _output(state, ctx)


@handler(name="faults.delegator", backoff=0)
async def delegator(state, ctx):
    await _begin(ctx)
    key = ctx.key_for("child")
    options = {"idempotency_key": key} if state["tenant"] == "b" else {}
    await Queuety.result(await Queuety.dispatch(flaky, {"order": key}, **options))
    return _output(state, ctx)


@handler(name="faults.jumper")
async def jumper(state, ctx):
    await _begin(ctx)
    return _output(state, ctx) | ({"_next_step": END} if ctx.deps.random.random() < 0.3 else {})


@handler(name="faults.reducer", cost_units=1)
async def reducer(state, aggregate, ctx):
    await _begin(ctx)
    return {"succeeded": aggregate["succeeded"]}


@handler(name="faults.coin")
async def coin(state, ctx):
    await _begin(ctx)
    return ctx.deps.random.random() < 0.5


@handler(name="faults.undo", backoff=0.01)
async def undo(state, ctx):
    ctx.deps.note("undid", ctx.idempotency_key, digest(state))
    await _begin(ctx)
    if ctx.deps.random.random() < 0.2:
        raise OSError("could not undo")


@handler(name="faults.hook")
async def hook(state, ctx):
    await _begin(ctx)


WORKERS = (
    *(plain, plain, flaky, slow, hanger, grouped, metered, rated, reserver, reserver, charger),
    *(agent, agent, forgiver, recorder, racer, delegator),
)
