"""The handlers of generated workflows. Each tells a witness what it really did, for the audit to compare."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from queuety_async import END, NonRetryable, Queuety, RetryAfter, WaitTimeout, handler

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
    ctx.deps.note("entered", limit, place)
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
    # It was admitted at some moment between these two.
    ctx.deps.note("admitted", ctx._attempt.run.updated_at, ctx._attempt.engine.settings.clock())
    return await _within("a handler's limit", state, ctx)


async def _spend(ctx):
    async with ctx.reserve(4):
        units = ctx.deps.random.randint(0, 4)
        ctx.deps.note("spent", ctx.workflow_id, units)
        await ctx.deps.work()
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


@handler(name="faults.agent", backoff=0)
async def agent(state, ctx):
    """A tool loop: paid calls, chunks, and a wait between them."""
    witness, version = ctx.deps, ctx._attempt.run.version
    await _begin(ctx)

    async def pay(key):
        witness.note("paid", ctx.idempotency_key, key, version)
        await witness.work()
        return witness.nonce()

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


@handler(name="faults.delegator", backoff=0)
async def delegator(state, ctx):
    await _begin(ctx)
    key = ctx.key_for("child")
    child = await Queuety.dispatch(plain, {"order": key}, idempotency_key=key)
    await Queuety.result(child)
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
    await _begin(ctx)
    if ctx.deps.random.random() < 0.2:
        raise OSError("could not undo")


@handler(name="faults.hook")
async def hook(state, ctx):
    await _begin(ctx)


WORKERS = (plain, plain, flaky, slow, grouped, metered, rated, reserver, reserver, charger, agent, agent, delegator)
