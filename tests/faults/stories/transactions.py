"""Calls in a caller's transaction, and tasks that have one of their own."""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from faults.stories.telling import HELD, ending, ends, events, flow, give, story, until
from faults.verdicts import expect, require
from queuety_async import Context, Queuety, WorkflowFinished, handler, task, workflow
from queuety_async.client import transactions
from queuety_async.store.sqlite import writing


class Open:
    """A caller's transaction, as on PostgreSQL: it takes ids at once, and others see its rows only once it commits."""

    holds_the_writer = False

    def __init__(self, q):
        self._store, self._cursor, self._written = q.store, q.store._database.cursor, []
        self.keys, self.fetch = q.store.keys, q.store.fetch

    async def new_ids(self, count):
        taking = "UPDATE queuety_meta SET value = value + ? WHERE name = 'last_id' RETURNING value"
        ((last,),) = self._cursor.execute(taking, [count]).fetchall()
        return range(last - count + 1, last + 1)

    async def commit(self, changes):
        writing.verify(self._cursor, changes)
        shared = (
            changes.updates
            or changes.moves
            or changes.checks
            or any(changes.record_checks.get(put[0]) for put in changes.record_puts)
        )
        require(not shared, "A caller's transaction holds a stored row")
        self._written.append(dataclasses.replace(changes, record_checks={}))

    def end(self):
        for changes in self._written:
            writing.commit(self._cursor, changes, counted=False)
        self._store._tell_others()


async def _as_it_is(connection, blocking):
    return connection


@handler(name="stories.clerk")
async def clerk(ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    own = Open(ctx._attempt.process.owner)
    child = await Queuety.dispatch(HELD, connection=own)
    await ctx.deps.work()
    own.end()
    await ctx.deps.work()
    return {"child": child}


@story
async def callers_transaction(q, world):
    random = world.random
    with mock.patch.object(transactions, "caller_of", _as_it_is):
        first, ended = await q.dispatch(HELD), await q.dispatch(flow().then(give))
        twice = await q.dispatch(
            flow().wait_for_signal("n", result_key="a").wait_for_signal("n", result_key="b", name="b")
        )
        late = await q.dispatch(flow().wait_for_signal("go", timeout=1))
        await ending(q, ended)
        world.note("signalled too late")
        own = Open(q)
        later = await q.dispatch(flow().then(give), after=first, connection=own)
        await q.signal(first, "go", connection=own)
        await q.signal(ended, "go", connection=own)
        for number in (1, 2):
            await asyncio.sleep(0.001)
            await q.signal(twice, "n", number, connection=own)
        await asyncio.sleep(random.choice((0, 1.2)))
        await q.signal(late, "go", connection=own)
        expect(await events(q, first, "signal"), [], "Signals before the commit")
        restore = world.damage(first) if random.random() < 0.2 else None
        own.end()
        if restore:
            await asyncio.sleep(1)
            restore()
        await ends(q, [first, later], "completed", "A run that was started or signalled in a transaction")
        expect(await q.result(twice), {"a": 1, "b": 2}, "Posted signals")
        expect(len(await events(q, first, "signal")), 1, "Deliveries of a posted signal")
        require(await ending(q, late) in ("completed", "WaitTimeout"), "A signal near its timeout")

        parent = await q.dispatch(flow().max_tree_cost_units(50).then(clerk).wait_for_signal("go"))
        await until(lambda: q.list_workflows(parent=parent))
        await asyncio.sleep(random.choice((0, 0, 0.5)))
        await q.cancel_workflow(parent, cascade=True)
        await asyncio.sleep(1)
        children = [info.workflow_id for info in await q.list_workflows(parent=parent)]
        expect(len(children), 1, "Children of a handler's transaction")
        await ends(q, children, "cancelled", "A child that its parent did not know of yet")


class async_sessionmaker:  # Named as the class that it stands for.
    """The application's database. A key is locked until its transaction ends, and any call may fail or be the last."""

    def reset(self, world):
        self.random, self.rate = world.random, world.random.choice((0, 0.1, 0.25))
        self.receipts, self.locks, self.written = {}, {}, Counter()

    def __call__(self):
        return Session(self)

    dialect = SimpleNamespace(name="postgresql")


class Session:
    def __init__(self, bank):
        self._bank, self._lock, self._receipt, self.writes = bank, None, {}, []

    def get_bind(self):
        return self._bank

    async def _hop(self):
        bank = self._bank
        await asyncio.sleep(bank.random.choice((0.001, 0.001, 0.02, 0.2)))
        if bank.random.random() < bank.rate / 4:
            raise OSError("The application's database is away.")

    async def run_sync(self, function, *args):
        """The functions of `receipts` have their stand-ins here, under their own names."""
        stand_in = getattr(self, function.__name__, None)
        return await (stand_in(*args) if stand_in else function(self))

    async def begin(self, own_file):
        await self._hop()

    async def take(self, key, run_id):
        await self._hop()
        await (lock := self._bank.locks.setdefault(key, asyncio.Lock())).acquire()
        self._lock = lock
        return self._bank.receipts.get(key)

    look = take

    async def Guard(self):
        return self

    async def sign(self, key, result):
        self._receipt = {key: result}

    async def commit(self):
        await self._hop()
        self._bank.receipts |= self._receipt
        self._bank.written.update(self.writes)
        await self.close()
        if self._bank.random.random() < self._bank.rate:
            Context.current().deps.crash()
            raise OSError("The process is dead.")
        await self._hop()

    async def close(self):
        if self._lock:
            self._lock = self._lock.release()

    async def listed(self):
        return [(key, int(key.partition("-")[0]), 2**40) for key in self._bank.receipts]

    async def clear(self, keys):
        await self._hop()
        for key in keys:
            self._bank.receipts.pop(key, None)


BANK = async_sessionmaker()


@task(name="stories.deposit", transaction=BANK, max_attempts=2, backoff=0.05, timeout=0.4)
async def deposit(label: str, fatal: bool = False) -> str:
    context = Context.current()
    context.deps.note("began", context.idempotency_key)
    context.session.writes.append(label)
    if fatal:
        context.deps.crash()
    await context.deps.work()
    return label


@workflow(name="stories.hasty")
async def hasty(label: str, patience: float) -> bool:
    try:
        async with asyncio.timeout(patience):
            await deposit(label)
    except OSError:
        return False
    return True


@story
async def transactional_tasks(q, world):
    """Each is reported as a success if and only if its writes are there, and they are there at most once."""
    random = world.random
    BANK.reset(world)
    world.note("unreliable bank")

    async def one(label):
        patience = random.choice((0.01, 0.05, 0.2, 0.5))
        form = random.choice(("job", "cancelled", "overdue", "nested", "function"))
        steps = flow().then(deposit).wait_for_signal("never", timeout=3)
        if form == "function":
            succeeded = await (await hasty.options(queuety=q).dispatch(label, patience)).result()
        else:
            target = {"overdue": steps.must_complete_within(patience), "nested": flow().run_workflow(steps)}
            run_id = await q.dispatch(target.get(form, deposit), {"label": label})
            await asyncio.sleep(patience)
            with contextlib.suppress(WorkflowFinished):
                if form in ("cancelled", "nested"):
                    await q.cancel_workflow(run_id)
            await ending(q, run_id)
            if form == "nested":
                await ending(q, run_id := (await q.list_workflows(parent=run_id))[0].workflow_id)
            succeeded = bool(await events(q, run_id, "step"))
        await asyncio.sleep(5)
        expect(BANK.written[label], int(succeeded), f"Commits of a transactional task ({form})")

    if random.random() < 0.5:
        world.spawn(world.cut_off(random.choice(world.processes), 4))
        await world.start_process()
    await asyncio.gather(*(one(str(number)) for number in range(6)))


@story(alone=True)
async def transaction_that_kills(q, world):
    """It is failed only once its receipt has been looked for."""
    BANK.reset(world)
    BANK.rate = 0
    world.calm()
    run = await deposit.options(queuety=q, timeout=60).dispatch("fatal", True)
    await ends(q, run, "WorkerCrashed", "A transactional task that kills its worker")
    expect(BANK.written, {}, "Commits of a transactional task")
