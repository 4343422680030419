"""Faults to plant in the engine, to show that the audit can fail. A stand-in gets the real function first."""

import asyncio
import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import click

from queuety_async.core.commands import (
    control,
    debouncing,
    dispatch,
    effects,
    posting,
    purging,
    restarts,
    schedules,
    signals,
)
from queuety_async.core.lifecycle import deliveries, doubts, tags, tasks
from queuety_async.core.model import hidden, lanes, state
from queuety_async.core.model.data import Data
from queuety_async.core.model.functions import FAULT
from queuety_async.core.model.functions import Fault as BodyFault
from queuety_async.core.model.selection import Selection
from queuety_async.core.spending import budgets, limits, periods
from queuety_async.core.steps.function import resuming, turns
from queuety_async.core.steps.then import ThenKind
from queuety_async.core.waiting import deadlocks, dependencies
from queuety_async.runtime import engine
from queuety_async.runtime.functions.body import Body
from queuety_async.runtime.handlers.replay import Repeats, Replay
from queuety_async.runtime.handlers.transactions import Transaction
from queuety_async.runtime.scheduling.poller import Poller
from queuety_async.store.encryption import rewriting
from queuety_async.store.queries import runs
from queuety_async.store.writer import Writer


class Fault(NamedTuple):
    owner: Any
    name: str
    stand_in: Callable
    verdict: str
    """Words from the audit's report of it."""
    story: str | None = None
    """The story that shows it, if random traffic does not."""


_DEPOSITS = "transactional_tasks"


def _read_nothing(read, transaction, stored):
    read(transaction, None)


def _drop_early_signals(send, tx, run_id, *rest):
    if tx.run(run_id).waits:
        send(tx, run_id, *rest)


def _repeat_first_step(result, kind, tx, run, step, task, output):
    if task.id == 1:
        tasks.start(tx, run, "step", step.call)
    else:
        result(kind, tx, run, step, task, output)


def _forget_original(begin_at, point, *rest):
    point.original = None
    return begin_at(point, *rest)


def _double_children(read_items, tx, run, key):
    return read_items(tx, run, key) * (2 if key == "kids" else 1)


def _forget(check, record, key, *rest, **options):
    return key != "first" and check(record, key, *rest, **options)


def _fits_its_own_run(fits, tx, run, *rest):
    return bool(run.origin.caps) or fits(tx, run, *rest)


async def _never_take_over(check_workers, poller):
    pass


def _ignoring_shared(kind):
    return lambda admit, tx, task, shared: admit(tx, task, [each for each in shared if f":{kind}" not in each.name])


def _ignoring_budget(ignored):
    return lambda check, run, name, *rest: name == ignored or check(run, name, *rest)


def _nothing(*_, **__):
    pass


def _stale_snapshot(snapshot, data, now):
    taken = snapshot(data, now)
    taken.spaces[""] |= dict.fromkeys(taken.spaces[""].keys() & {"tenant"}, '"b"')
    return taken


def _forget_calls(recording, claim, key, note, also, command, tx, *args):
    return command(tx, *args)


def _repeat_everything(is_repeat, *args, **options):
    return False


def _forget_failures(failed, replay, key, error, *rest, **options):
    return error


def _fail_the_whole_batch(isolate, writer, error, due_work):
    for command in [*writer._batch]:
        writer._reject(command, error)
    return asyncio.sleep(0, True)


def _warn(pause, *args):
    warnings.warn("Something is deprecated.", DeprecationWarning, stacklevel=1)
    pause(*args)


def _retry_from_the_start(resume, tx, run, body):
    run.data.put(FAULT, "", BodyFault(0))
    resume(tx, run, body)


def _shift_the_clock(check, body, run, recorded, clock):
    return check(body, run, recorded, clock and clock + 0.01)


def _garble_results(tell, tx, run, kind, operation=0, value=b"null", name=""):
    is_answer = kind == "result" and value.isdigit() and int(value) > 10**6  # And not a run's id.
    tell(tx, run, kind, operation, value + b"0" * is_answer, name)


def _skip_journals(again, keys, encrypt, table, row):
    return None if table.name == "queuety_journal" else again(keys, encrypt, table, row)


def _leave_names_behind(need, tx, names):
    return need(tx, [hidden.name(tx.policy, name) for name in names])


_BODIES, _LIMITED = "generated_functions", "limited_workflows"
FAULTS = {
    "lost-signal": Fault(signals, "send", _drop_early_signals, " 0 times"),
    "repeated-step": Fault(ThenKind, "result", _repeat_first_step, "claimed again after it had committed"),
    "unlinked-fork": Fault(restarts, "begin_at", _forget_original, "The links between", "fork_and_replay"),
    "doubled-children": Fault(state, "read_items", _double_children, "children for"),
    "forgotten-once": Fault(Replay, "check", _forget, "was paid for again"),
    "no-takeover": Fault(Poller, "_check_workers", _never_take_over, "never ended"),
    "no-concurrency-limit": Fault(limits, "admit", _ignoring_shared("running"), "ran at once"),
    "no-rate-limit": Fault(limits, "admit", _ignoring_shared("rate"), "started within"),
    "no-shared-budget": Fault(limits, "admit", _ignoring_shared("budget"), "at once under a cost budget"),
    "no-item-limit": Fault(
        budgets, "check", _ignoring_budget("max_for_each_items"), "with max_for_each_items", _LIMITED
    ),
    "no-child-limit": Fault(
        budgets, "check", _ignoring_budget("max_started_workflows"), "with max_started_workflows", _LIMITED
    ),
    "no-cost-cap": Fault(budgets, "_shortfall", lambda *_, **__: None, "with max_cost_units", _LIMITED),
    "no-tree-cap": Fault(budgets, "fits", _fits_its_own_run, "under a cap of", _LIMITED),
    "no-named-budget": Fault(budgets, "fits", lambda *_: True, "of a named budget", "tenants"),
    "unlogged-failure": Fault(engine, "log_failures", _nothing, "were not logged"),
    "stray-warning": Fault(control, "pause", _warn, "Unexpected warning"),
    "stale-snapshot": Fault(Data, "snapshot", _stale_snapshot, "another state than its timeline"),
    "eager-purge": Fault(purging, "_is_needed", _nothing, "Kept", "purge"),
    "spared-descendants": Fault(purging, "examine", lambda real, *args: (real(*args)[0], []), "is left", "deletion"),
    "spared-messages": Fault(runs, "messages_about", lambda *_: asyncio.sleep(0, []), "is left", "deletion"),
    "lost-webhook": Fault(deliveries, "notify", _nothing, "webhook messages"),
    "unrecorded-call": Fault(effects, "recording", _forget_calls, "One dispatch"),
    "repeated-chunk": Fault(Repeats, "is_repeat", _repeat_everything, "emitted its chunk"),
    "forgotten-failure": Fault(Replay, "failed", _forget_failures, "gave two values", "caught_failures"),
    "unseen-cycle": Fault(dependencies, "check_cycle", _nothing, "A run in a cycle", "cycle"),
    "unseen-deadlock": Fault(deadlocks, "_limits_in_the_way", lambda *_: set(), "never ended", "deadlock"),
    "shared-keys": Fault(dispatch, "check_same_work", _nothing, "KeyConflict", "keys_and_names"),
    "no-period-budget": Fault(periods, "fits", lambda *_: True, "whole budget", "period_budget"),
    "clock-not-followed": Fault(schedules, "follow_clock", _nothing, "stood still", "fast_clock"),
    "ignored-pause": Fault(schedules, "set_paused", _nothing, "paused schedule", "pause_and_trigger"),
    "bunched-suspects": Fault(limits, "start_late", lambda *_: 0, "started within", "suspects_under_a_rate"),
    "retry-from-the-start": Fault(resuming, "resume", _retry_from_the_start, ") 2 times", _BODIES),
    "drifting-clock": Fault(Body, "_check", _shift_the_clock, "stalled under unchanged code", _BODIES),
    "garbled-results": Fault(turns, "tell", _garble_results, "no handler returned", _BODIES),
    "forgotten-journal": Fault(rewriting, "_again", _skip_journals, "keys in use", "key_rotation"),
    "names-left-behind": Fault(hidden, "need", _leave_names_behind, "A unique name", "key_rotation"),
    "stale-selection": Fault(Selection, "still_holds", lambda *_: True, "had left the filter", "bulk_cancel"),
    "unindexed-tags": Fault(tags, "index", _nothing, "failures of a tenant", "bulk_retry"),
    "hasty-ending": Fault(doubts, "unsure", lambda *_: [], "Commits of a transactional task", _DEPOSITS),
    "unread-receipt": Fault(Transaction, "_read", _read_nothing, "Commits of a transactional task", _DEPOSITS),
    "locking-caller": Fault(posting, "changes_what_is_shared", _nothing, "holds a stored row", "callers_transaction"),
    "no-turns": Fault(lanes, "lane_key", lambda *_: "", "small tenant waited", "fair_turns"),
    "first-payload": Fault(debouncing, "_copy_state", _nothing, "payload of a debounced", "debounced_calls"),
    "shared-debounce": Fault(debouncing, "_name", lambda *_: "@", " of a debounced run", "debounced_calls"),
    "no-isolation": Fault(Writer, "_isolate", _fail_the_whole_batch, "shared a commit", "bad_command"),
}

option = click.option("--plant", type=click.Choice(FAULTS), help="Break the engine on purpose: the run should fail.")


def planted(name):
    """A context in which the engine has the named fault, if any."""
    if name is None:
        return contextlib.nullcontext()
    owner, attribute, stand_in, *_ = FAULTS[name]
    real = getattr(owner, attribute)
    return mock.patch.object(owner, attribute, lambda *args, **options: stand_in(real, *args, **options))
