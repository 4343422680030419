"""What users do to a runtime, through the public API. Each call's verdict is noted for the audit."""

import contextlib

from faults import handlers, internals, workflows
from faults.bodies import FUNCTIONS
from faults.programs import Programs
from faults.verdicts import digest
from queuety_async import (
    BudgetExceeded,
    DamagedData,
    InvalidPayload,
    InvalidTransition,
    KeyConflict,
    NotRunning,
    OutcomeUnknown,
    StoreUnavailable,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
)

REFUSALS = (
    *(BudgetExceeded, DamagedData, InvalidTransition, KeyConflict, NotRunning, StoreUnavailable, WorkflowNotFound),
    TimeoutError,
)


@contextlib.contextmanager
def _noting_refusal(witness, token, unsure=OutcomeUnknown):
    try:
        yield
    except REFUSALS as error:
        if not isinstance(error, unsure):
            witness.note("refused", token)
        raise


class Traffic:
    def __init__(self, random, orders=0, *, steers=True, purges=False):
        self.random = random
        self.generator = workflows.Generator(random)
        self.programs = Programs(random)
        self.runs = []
        self._machines = []
        self._orders = orders
        starting = [*[self.dispatch] * 4, self.job, self.job, self.jobs, self.burst, self.schedule, self.machine]
        steering = [self.signal, self.cancel, self.pause, self.retry, self.retry, self.rewind, self.lift, self.queue]
        steering += [self.signal, self.fork, self.replay, *[self.purge] * purges]
        starting += [self.function] * 3
        self._steers = steers
        self._starting, self._steering = workflows.favour(random, starting), workflows.favour(random, steering)
        self.opening = self.dispatch
        if random.random() < 0.25:
            self.only_functions()

    def only_functions(self):
        self.opening, self._starting = self.function, [self.function]

    async def act(self, q, witness, action=None):
        """Make a call, by default a random one, and put up with a refusal."""
        if action is None:
            steers = self._steers and self.runs and self.random.random() < 0.65
            action = self.random.choice(self._steering if steers else self._starting)
            action = self.event if self._machines and self.random.random() < 0.3 else action
        with contextlib.suppress(*REFUSALS):
            await action(q, witness)

    def _pick(self):
        # Now and then the next id, which is often a child.
        return self.random.choice(self.runs[-4:]) + self.random.choice((0, 0, 0, 1))

    async def _place(self, q, witness, target, arguments=None, **options):
        random = self.random
        self._orders += 1
        token, key = f"order-{witness.nonce()}", random.choice((None, f"key-{self._orders // 2}"))
        peers = random.sample(self.runs[-8:], min(len(self.runs), 2))
        payload = (arguments or self.generator.payload()) | {"order": token, "peers": peers}
        with _noting_refusal(witness, token):
            run_id = await q.dispatch(target, payload, idempotency_key=key, **options)
        witness.note("dispatched", run_id, token, key, "unique" in options)
        self.runs.append(run_id)
        return run_id

    async def dispatch(self, q, witness):
        await self._place(q, witness, self.generator.workflow())

    async def function(self, q, witness):
        name, tenant = self.programs.function(), self.random.choice("aab")
        target = name if self.random.random() < 0.15 else FUNCTIONS[name]
        await self._place(q, witness, target, self.programs.arguments() | {"tenant": tenant})

    async def job(self, q, witness):
        options = [{}, {"delay": 0.2}, {"unique": "one"}, {"priority": "urgent"}, {"after": self.runs[-2:]}]
        target = "faults.plain" if self.random.random() < 0.1 else self.generator.worker()
        await self._place(q, witness, target, **self.random.choice(options))

    async def jobs(self, q, witness):
        random, generator = self.random, self.generator
        tokens = [f"order-{witness.nonce()}" for _ in range(random.randint(1, 3))]
        jobs = [(generator.worker(), generator.payload() | {"order": token}) for token in tokens]
        callbacks = {role: handlers.plain for role in ("then", "catch", "finally_") if random.random() < 0.5}
        witness.note("grouped", tokens, False)
        if random.random() < 0.3:
            self.runs.append(await q.chain(jobs))
        else:
            self.runs.append(await q.create_batch(jobs, allow_failures=random.random() < 0.5, **callbacks))
        witness.note("grouped", tokens, True)

    async def burst(self, q, witness):
        """More calls of one handler than its shared limit admits."""
        tokens = [f"order-{witness.nonce()}" for _ in range(5)]
        target = self.random.choice((handlers.grouped, handlers.metered, handlers.rated))
        witness.note("grouped", tokens, False)
        self.runs += await q.dispatch_many(target, [{"tenant": "a", "order": token} for token in tokens])
        witness.note("grouped", tokens, True)

    async def schedule(self, q, witness):
        choose, name = self.random.choice, f"schedule-{witness.nonce()}"
        policies = {"overlap": choose(("allow", "skip", "buffer")), "catch_up": choose(("latest", "all", "none"))}
        await q.schedules.add(name, handlers.flaky, {"schedule": name}, every=0.25, **policies)

    async def machine(self, q, witness):
        self._machines.append(await self._place(q, witness, self.generator.machine()))

    async def event(self, q, witness, run_id=None, name="flip"):
        token, run_id = f"event-{witness.nonce()}", run_id or self._machines[-1]
        # Guards go on deciding when the sender's runtime stops.
        with _noting_refusal(witness, token, unsure=(OutcomeUnknown, NotRunning)):
            await q.machine_event(run_id, name, {"sent": token}, timeout=0.2)
        witness.note("signalled", run_id, token)

    async def signal(self, q, witness, run_id=None, name=None):
        token, run_id = f"signal-{witness.nonce()}", run_id or self._pick()
        with _noting_refusal(witness, token):
            await q.signal(run_id, name or self.random.choice((*workflows.SIGNALS, "tool")), {"sent": token})
        witness.note("signalled", run_id, token)

    async def cancel(self, q, witness):
        run_id, cascade = self._pick(), self.random.random() < 0.5
        await q.cancel_workflow(run_id, cascade=cascade, force=self.random.random() < 0.2)
        witness.note("cancelled", run_id, cascade)

    async def pause(self, q, witness):
        await q.pause_workflow(self._pick())

    async def retry(self, q, witness):
        run_id, after_cleanup = self._pick(), self.random.random() < 0.3
        if after_cleanup:
            witness.note("going back", run_id)
        await q.retry_workflow(run_id, after_cleanup=after_cleanup, **self._lifted())

    async def rewind(self, q, witness):
        with contextlib.suppress(ValueError):  # The run has not been to that step.
            witness.note("going back", run_id := self._pick())
            await q.rewind_workflow(run_id, self.random.choice((0, 0, 1)))

    async def fork(self, q, witness):
        token, run_id = f"fork-{witness.nonce()}", self._pick()
        if (info := await q.workflow_status(run_id)) and info.name in FUNCTIONS:
            with contextlib.suppress(ValueError):  # It has made no such call.
                self.runs.append(await q.fork_workflow(run_id, at_step=self.random.choice((None, 1, 2, 3, "plain"))))
            return
        with contextlib.suppress(ValueError), _noting_refusal(witness, token):  # The run has not been to that step.
            at_step = self.random.choice((None, 0, 1))
            self.runs.append(await q.fork_workflow(run_id, at_step=at_step, state={"order": token, "copy": {}}))
            witness.note("dispatched", self.runs[-1], token, None, False)

    async def replay(self, q, witness):
        token, export = f"replay-{witness.nonce()}", await q.export_workflow(self._pick())
        export["state"] |= {"order": token, "copy": dict(export["budget"])}
        with contextlib.suppress(InvalidPayload), _noting_refusal(witness, token):  # It may be a batch or a function.
            self.runs.append(await q.replay_workflow(export))
            witness.note("dispatched", self.runs[-1], token, None, False)

    async def purge(self, q, witness):
        witness.note("provoked", "WorkflowNotFound")
        await q.purge(self.random.choice((0, 0, 0.2)))

    async def lift(self, q, witness):
        await q.set_limits(self._pick(), **self._lifted())

    def _lifted(self):
        return {name: None for name in workflows.LIMITS if self.random.random() < 0.5}

    async def queue(self, q, witness):
        choose = self.random.choice
        if self.random.random() < 0.4:
            await q.queues.pause(choose(("default", "other")))
        else:
            await q.queues.set_budget(choose(("default", "other")), choose((None, 4, 9)), per=choose((None, 0.1)))

    async def follow(self, q, witness, run_id):
        """Wait for a run's end, as a request handler would."""
        with contextlib.suppress(WorkflowFailed, WorkflowCancelled, NotRunning, WorkflowNotFound, DamagedData):
            witness.note("result", run_id, digest(await q.result(run_id)))

    async def attend(self, q, witness):
        """Give each run what only a person can. Others are not touched, so a lost wake-up stays lost."""
        for schedule in await q.schedules.list():
            await q.schedules.remove(schedule.name)
        for queue in await q.queues.stats():
            if queue.paused:
                await q.queues.resume(queue.name)
        for run_id, status in await internals.read(q, internals.UNFINISHED):
            with contextlib.suppress(InvalidTransition):
                try:
                    if status == "paused":
                        await q.resume_workflow(run_id)
                    elif status in ("waiting_for_signal", "cancelled", "failed"):
                        await self._answer(q, witness, await q.workflow_status(run_id))
                except BudgetExceeded:
                    await q.set_limits(run_id, max_transitions=None, max_state_bytes=None, max_for_each_items=None)

    async def _answer(self, q, witness, info):
        if not (details := info and info.wait_details):
            return
        if info.name in FUNCTIONS and self.random.random() < 0.2:  # Neither fits.
            with contextlib.suppress(InvalidPayload):
                await q.signal(info.workflow_id, self.random.choice(workflows.SIGNALS))
                await q.submit_workflow_input(info.workflow_id, {"text": 7})
        if details.get("gate") == "input":
            await q.submit_workflow_input(info.workflow_id, {"text": "hello"}, token=info.wait_token)
        elif details.get("gate") == "event":
            await self.event(q, witness, info.workflow_id, "finish")
        elif details.get("gate"):
            answer = q.approve_workflow if self.random.random() < 0.8 else q.reject_workflow
            await answer(info.workflow_id, token=info.wait_token)
        elif info.wait_type == "signal" and not details["until"]:
            for name in details["remaining"]:
                await self.signal(q, witness, info.workflow_id, name)
