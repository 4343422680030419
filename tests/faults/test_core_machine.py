"""A state machine over the pure core. Its database is two dicts, and any batch may be rolled back first."""

import copy
from random import Random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from faults import workflows
from queuety_async import Capacity
from queuety_async.core import journal
from queuety_async.core.commands import charges, control, dispatch, effects, signals, timers, workers
from queuety_async.core.lifecycle.attempts import Claim, Report
from queuety_async.core.lifecycle.parking import Request
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model import lanes, memos
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.errors import AttemptError
from queuety_async.core.model.records import Record
from queuety_async.core.model.run import Origin
from queuety_async.core.model.tx import Slots, Tx
from queuety_async.core.spending import budgets
from queuety_async.core.waiting import dependencies
from queuety_async.store.deciding import Command, decide
from queuety_async.store.queries import Loader
from queuety_async.values import join, public, split
from queuety_async.values.keyring import Keyring

PICK = st.integers(0, 1000)


def picture(run):
    """All that a run is, in a form that later changes cannot reach."""
    spaces = {name: dict(space) for name, space in run.data.spaces.items()}
    return copy.deepcopy((run.head(), run.version, run.ended_at, run.lanes(), spaces, [*run.state]))


class Rows:
    """Stands in for the database and for the cache in front of it."""

    def __init__(self):
        self.loader = Loader(None, Keyring())
        self.rows, self.entries, self.definitions, self.stored_records = {}, {}, {}, {}
        self.lanes = set()
        self.runs, self.records, self.damaged = {}, {}, set()

    def load(self, run_id, known=None):
        row = self.rows[run_id]
        entries = self.entries[run_id][max(row.base - 1, known.version if known else 0) :]
        return journal.load(row, self.definitions[row.definition], entries, known)

    async def refresh(self, tx, runs, records):
        for run_id in runs:
            if run_id not in self.rows:
                tx.absent.add(run_id)
            elif run_id not in self.runs:
                self.runs[run_id] = self.load(run_id)
        for name in set(records) - self.records.keys():
            self.records[name] = Record(name, *self.stored_records.get(name, ()))
            self.records[name].restore()

    async def supply(self, tx, wanted):
        for missing in wanted:
            await self.refresh(tx, missing.runs, missing.records)
            first = max([0, *self.rows, *tx.runs, *tx.ids]) + 1
            tx.ids.extend(range(first, first + missing.ids))

    def write(self, changes):
        self.definitions |= {name: each.definition for name, each in changes.definitions.items()}
        self.rows |= {row[0]: RunRow(*row) for row in changes.inserts}
        for row in (*changes.moves, *changes.updates):
            assert self.rows[row[0]].version == row[1] - 1
            self.rows[row[0]] = RunRow(*row, *self.rows[row[0]][len(row) :])
        for run_id, _, entry in changes.journal:
            self.entries.setdefault(run_id, []).append(entry)
        assert self.lanes >= set(changes.lanes_removed)
        self.lanes = self.lanes - set(changes.lanes_removed) | set(changes.lanes_added)
        self.stored_records |= {name: (version, tuple(rest)) for name, version, *rest in changes.record_puts}
        for name in changes.record_deletes:
            del self.stored_records[name]


class Core(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = Rows()
        self.now = 1000.0
        self.batch = []
        self.running = {}
        """Each claim that a worker holds, with the units it has reserved."""
        self.followers = {}
        """Each run as another process has it: brought up to date entry by entry."""

    def _decide(self, free):
        store = self.store
        tx = Tx(self.now, self.random, Capacity(), Slots("w", free, lambda *_: True), store.runs, store.records)
        deciding = decide(tx, store, self.batch)
        try:
            deciding.send(None)
            while True:  # It only ever yields to be fair to the event loop.
                deciding.send(None)
        except StopIteration:
            return tx, journal.collect(tx)

    def _commit(self):
        store, random = self.store, self.random
        free = random.choice((0, 1, 3, 10, 10))
        if random.random() < 0.3:
            store.runs.clear()
            store.records.clear()
        if random.random() < 0.4:
            journal.rollback(self._decide(free)[0])
            for run in store.runs.values():
                assert picture(run) == picture(store.load(run.id)), "rolling back gives the run as committed"
        tx, changes = self._decide(free)
        store.write(changes)
        journal.confirm(tx, changes)
        for run in tx.runs.values():
            run.events = []
            self.followers[run.id] = store.load(run.id, self.followers.get(run.id))
            assert picture(run) == picture(store.load(run.id)), "reloading gives the same run"
            assert picture(run) == picture(self.followers[run.id]), "catching up gives the same run"
        self.running |= {Claim(run.id, task.id, task.starts): (run, task, 0) for run, task in tx.claims}
        for command in self.batch:
            claim = command.args[0]
            if command.function is charges.reserve and not command.error and command.result and claim in self.running:
                run, task, reserved = self.running[claim]
                self.running[claim] = (run, task, reserved + command.args[1])
        self.batch = []

    def _submit(self, function, *args):
        self.batch.append(Command(function, args))
        if self.random.random() < 0.6:
            self._commit()

    def _run(self, pick):
        return [*self.store.rows][pick % len(self.store.rows)]

    def _claim(self, pick):
        return [*self.running][pick % len(self.running)]

    @initialize(seed=st.integers(0, 2**32))
    def begin(self, seed):
        self.random = Random(seed)
        self.generator = workflows.Generator(self.random)
        self.dispatch()
        self._commit()

    @rule()
    def dispatch(self):
        payload = self.generator.payload() | {"peers": [*self.store.rows][-2:]}
        definition = self.generator.workflow().definition
        self._submit(dispatch.dispatch, [NewRun(definition, split(payload), Origin(definition.priority))])

    @rule(seconds=st.sampled_from((0, 0.05, 1)), endings=st.integers(1, 8))
    def work(self, seconds, endings):
        """What a worker does: fire timers, claim, and finish attempts."""
        self.now += seconds
        for lane, rank, run_id in sorted(self.store.lanes):
            if lane == lanes.TIMER and rank <= lanes.time_rank(self.now):
                self._submit(timers.tick, run_id)
            elif lane[0] in (lanes.READY, lanes.LIMITED):
                self._submit(workers.claim, run_id, lanes.NO_RANK)
        for _ in range(endings):
            if self.running:
                self.end_attempt(self.random.randrange(1000), "ok")

    @precondition(lambda self: self.running)
    @rule(pick=PICK, outcome=st.sampled_from(("ok", "failed", "parked", "released")))
    def end_attempt(self, pick, outcome):
        claim = self._claim(pick)
        run, task, _ = self.running.pop(claim)
        report = Report(outcome)
        if outcome == "failed":
            report.error, report.retry = AttemptError("OSError", "no"), pick % 2 == 0
        elif outcome == "parked" and task.role in ("step", "branch"):
            report.output = [Request("tool", self.random.choice(("tool", None)), 0.5)]
        else:
            fanned = task.role == "branch" and run.definition.steps[task.step].kind == "for_each"
            output = split({f"k{pick % 4}": "x" * (pick % 150), "_private": pick})
            report = Report("ok", output=b"%d" % (pick % 2) if fanned or task.role == "condition" else output)
        self._submit(workers.report, claim, report)

    @precondition(lambda self: self.running)
    @rule(pick=PICK, units=st.integers(1, 8))
    def spend(self, pick, units):
        claim = self._claim(pick)
        run, task, reserved = self.running[claim]
        if reserved:
            self.running[claim] = (run, task, 0)
            self._submit(charges.charge, claim, min(units, reserved), min(units, reserved), "handler")
            self._submit(charges.close_reservation, claim, max(reserved - units, 0), pick % 2 == 0)
        else:
            self._submit(charges.reserve, claim, units, 0, 0)

    @precondition(lambda self: self.running)
    @rule(pick=PICK)
    def memoise(self, pick):
        change = memos.Change(f"key{pick % 2}", b'"%b"' % (b"x" * 40 * pick), memos.Note("once"))
        self._submit(effects.memoise, self._claim(pick), change.key, [change], pick % 3)

    @rule(pick=PICK)
    def lose_worker(self, pick):
        self._submit(workers.recover, self._run(pick), "w")

    @rule(pick=PICK, name=st.sampled_from((*workflows.SIGNALS, "tool")))
    def signal(self, pick, name):
        self._submit(signals.send, self._run(pick), name, b'{"sent":%d}' % pick, None, False)

    @rule(pick=PICK, outcome=st.sampled_from(("approved", "rejected", "submitted")))
    def answer(self, pick, outcome):
        self._submit(signals.answer, self._run(pick), outcome, b"null", None)

    @rule(pick=PICK, action=st.sampled_from(("cancel", "pause", "resume", "retry", "retry")))
    def steer(self, pick, action):
        lifted = {name: None for name in workflows.LIMITS if self.random.random() < 0.3}
        arguments = {"cancel": (pick % 2 == 0,), "retry": (lifted,)}.get(action, ())
        self._submit(getattr(control, action), self._run(pick), *arguments)

    @invariant()
    def no_limit_is_passed(self):
        for run in self.followers.values():
            used = budgets.report(run)
            assert used["public_state_bytes"] == len(join(public(run.state)))
            used |= {"state_bytes": used["public_state_bytes"], "for_each_items": run.fan.total if run.fan else 0}
            used["cost_units"] += run.cost.held - budgets.unsettled(run)
            if run.tree:
                used["tree_cost_units"] += run.tree.held - budgets.unsettled(run)
            for name, limit in run.limits.items():
                assert used[name.removeprefix("max_")] <= limit, name

    @invariant()
    def accounts_add_up(self):
        runs = self.followers.values()
        for run in runs:
            assert run.cost.declared == sum(task.declared for task in run.claimed.values())
            assert run.cost.held - run.cost.declared == sum(
                task.reserved for task in (run.claimed | run.revoked).values()
            )
            if run.tree:
                below = [other for other in runs if run.id in (other.origin.caps or ())]
                assert run.tree.spent == sum(each.cost.spent for each in (run, *below))
                assert run.tree_live == sum(not each.finished for each in below)

    @invariant()
    def no_waiter_is_left_on_ended_runs(self):
        for run in self.followers.values():
            if not run.paused and any(wait.type == "workflow" for wait in run.waits):
                assert not all(self.followers[target].finished for target in dependencies.targets(run))

    @invariant()
    def every_live_run_has_a_way_on(self):
        expected = {(lane, rank, run.id) for run in self.followers.values() for lane, rank in run.lanes().items()}
        assert self.store.lanes == expected
        for run in self.followers.values():
            awaits_nested = run.outcome and run.nested and not self.followers[run.nested].finished
            assert run.finished or run.paused or run.waits or run.lanes() or awaits_nested, run.head()


TestCore = Core.TestCase
TestCore.settings = settings(
    max_examples=60,
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[*HealthCheck],
)
