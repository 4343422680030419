"""Workflow functions that carry out the programs of `programs`, and their tasks.

A body keeps a trace of all that it sees, in order. It returns that, and passes a digest of it to every call, so a
replay that sees anything else, or in another order, stalls.
"""

import asyncio
import contextlib

from faults import handlers
from faults.verdicts import digest
from queuety_async import Context, QueuetyError, Run, TaskFailed, durable, task, workflow


def _task(handler, **options):
    async def call(label: str, seen: int, tenant: str) -> int:
        ctx = Context.current()
        ctx.deps.note("called", ctx.idempotency_key, label)
        await handler({"tenant": tenant}, ctx)
        return _answer(ctx, label)

    return task(name=f"tasks.{handler.__name__}", **options)(call)


def _answer(ctx, label):
    ctx.deps.note("answered", ctx.idempotency_key, label, answer := ctx.deps.nonce())
    return answer


@task(name="tasks.blocker", timeout=0.1, backoff=0)
def blocker(label: str, seen: int, tenant: str) -> int:
    ctx = Context.current()
    witness, ticket, limit = ctx.deps, ctx.deps.nonce(), f"the visit {ctx.idempotency_key}"
    witness.note("called", ctx.idempotency_key, label)
    witness.note("began", ctx.idempotency_key)
    witness.note("blocked")
    witness.note("entered", limit, ticket, 1)
    witness.block(witness.random.choice((0.01, 0.01, 0.5)), lambda: witness.note("left", limit, ticket))
    return _answer(ctx, label)


TASKS = {
    "plain": _task(handlers.plain, cost_units=1),
    "flaky": _task(handlers.flaky, cost_units=2, backoff=[0, 0.05]),
    "brittle": _task(handlers.jumper, cost_units=3).options(queue="other"),
    "slow": _task(handlers.slow, timeout=0.1, backoff=0.01, max_attempts=2),
    "grouped": _task(handlers.grouped, concurrency_group="tenant:{tenant}", concurrency_limit=handlers.AT_ONCE),
    "metered": _task(handlers.metered, concurrency_group=handlers.METERED[0], cost_units=2),
    "reserver": _task(handlers.reserver, backoff=0),
    "agent": _task(handlers.agent, backoff=0),
    "blocker": blocker,
}
TASKS["once"] = TASKS["flaky"].options(max_attempts=1)
UNDO = _task(handlers.hook, cost_units=1)
"""The only task that is called while an exception is being handled, and so the only one that may be free."""


class Refusal(Exception):
    """The body's own."""


class Interpreter:
    def __init__(self, tenant, peers):
        self.tenant, self.peers, self.trace = tenant, peers, []

    async def run(self, program, label):
        kind, *parts = program
        self.trace.append([kind, label, await getattr(self, "_" + kind.replace(" ", "_"))(label, *parts)])

    def _parts(self, label, programs):
        return [self.run(program, f"{label}.{index}") for index, program in enumerate(programs)]

    def _seen(self):
        return digest({"trace": self.trace})

    def _call(self, label, name):
        return TASKS[name].call(label, self._seen(), self.tenant)

    async def _sleep(self, label, seconds):
        began = durable.now()
        await asyncio.sleep(seconds)
        return round(1000 * ((durable.now() - began).total_seconds() - seconds))

    async def _receive(self, label, name):
        return (await durable.receive(name, dict[str, str]))["sent"]

    async def _decision(self, label, _):
        return (await durable.decision(label)).approved

    async def _input(self, label, _):
        return await durable.input(label, dict[str, str])

    async def _announce(self, label, _):
        durable.publish("latest", label)
        durable.emit(label)
        durable.tag(latest=label)

    async def _draw(self, label, _):
        return [str(durable.uuid()), durable.random().getrandbits(32), durable.patched("draw")]

    async def _peer(self, label, seconds):
        with contextlib.suppress(TimeoutError, QueuetyError):
            return digest({"result": await Run(self.peers[0] if self.peers else 10**6).result(seconds or None)})

    async def _raise(self, label, seconds):
        if seconds:
            raise Refusal(label)

    async def _each(self, label, *programs):
        for index, program in enumerate(programs):
            await self.run(program, f"{label}.{index}")

    async def _gather(self, label, *programs):
        async with self._tasks(label, programs, wait=False) as tasks:
            await asyncio.gather(*tasks)

    async def _settle(self, label, *programs):
        """A failure is raised long after it came."""
        async with self._tasks(label, programs) as tasks:
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome

    async def _group(self, label, *programs):
        async with asyncio.TaskGroup() as group:
            for index, program in enumerate(programs):
                group.create_task(self.run(program, f"{label}.{index}"))

    async def _race(self, label, *programs):
        async with self._tasks(label, programs) as tasks:
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return [tasks.index(each) for each in (*done, *pending)]

    async def _as_completed(self, label, *programs):
        async with self._tasks(label, programs) as tasks:
            with contextlib.ExitStack() as stack:
                for each in [stack.enter_context(contextlib.closing(each)) for each in asyncio.as_completed(tasks)]:
                    await each

    @contextlib.asynccontextmanager
    async def _tasks(self, label, programs, wait=True):
        tasks = [*map(asyncio.create_task, self._parts(label, programs))]
        for each in tasks:
            each.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            yield tasks
        finally:
            if unfinished := [each for each in tasks if wait and each.cancel()]:
                await asyncio.wait(unfinished)

    async def _timeout(self, label, seconds, program):
        try:
            async with asyncio.timeout(seconds):
                await self.run(program, f"{label}.t")
        except TimeoutError:
            return "late"

    async def _catch(self, label, _, program):
        try:
            await self.run(program, f"{label}.c")
        except Exception as error:
            name = error.type if isinstance(error, TaskFailed) else type(error).__name__
            return [name, await UNDO(label, self._seen(), self.tenant)]

    async def _finally(self, label, _, program):
        try:
            await self.run(program, f"{label}.f")
        finally:
            await UNDO(label, self._seen(), self.tenant)

    def _for_run(self, label, program):
        return {"program": program, "tenant": self.tenant, "peers": self.peers, "label": label}

    async def _child(self, label, name, program):
        return digest({"result": await FUNCTIONS[name](**self._for_run(label, program))})

    async def _leave_run(self, label, name, program):
        return await FUNCTIONS[name].dispatch(**self._for_run(label, program))

    async def _await_run(self, label, name, program):
        run = await self._leave_run(label, name, program)
        return [run, digest({"result": await run.result()})]

    async def _signal_run(self, label, name, program):
        run = await self._leave_run(label, name, ["each", ["receive", "go"], program])
        await run.signal("go", {"sent": (token := f"body-{durable.uuid()}")})
        return [run, token]

    async def _cancel_run(self, label, name, program):
        run = await self._leave_run(label, name, program)
        await asyncio.sleep(0.02)
        with contextlib.suppress(QueuetyError):
            await run.cancel()


def _function(name, **options):
    async def body(program, tenant="a", peers=(), laps=0, order=None, label=None):
        interpreter = Interpreter(tenant, peers)
        await interpreter.run(program, str(laps))
        if laps:
            durable.restart(program, tenant, peers, laps - 1, order, label)
        return interpreter.trace

    return f"functions.{name}", workflow(name=f"functions.{name}", **options)(body)


FUNCTIONS = dict(
    [
        _function("plain"),
        _function("hurried", must_complete_within=0.4, on_deadline=handlers.hook, on_cancel=handlers.hook),
        _function("thrifty", max_cost_units=4, max_started_workflows=1, on_failure=handlers.hook),
        _function("capped", max_tree_cost_units=8),
        _function("brief", max_transitions=2, queue="other"),
        _function("short", max_operations=5),
    ]
)
