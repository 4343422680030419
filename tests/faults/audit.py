"""After the faults: compare what the database says with what handlers and callers saw."""

import json
import zlib
from collections import Counter, defaultdict

from faults.handlers import AT_ONCE, RATE
from queuety_async.core import events, journal
from queuety_async.core.run import Ledger
from queuety_async.store.queries import Loader
from queuety_async.values import decode, decode_mapping, public

_WORTH_COUNTING = ("admitted", "charged", "dispatched", "entered", "paid", "refused", "signalled", "spent")


class Broken(AssertionError):
    """A guarantee did not hold."""


def require(holds, message):
    if not holds:
        raise Broken(message)


def digest(state):
    return zlib.crc32(json.dumps(state).encode())


async def audit(fetch, notes, unheard=None):
    """Raise `Broken` at the first broken guarantee. Returns what the runs covered. Every run must have ended."""
    ids = [row[0] for row in await fetch("SELECT id FROM queuety_runs")]
    runs = await Loader(fetch).runs(ids, {})
    history = defaultdict(list)
    for run_id, seq, entry in await fetch("SELECT run, seq, events FROM queuety_journal ORDER BY run, seq"):
        history[run_id] += [{"kind": e[0], "seq": seq, **events.fields(e)} for e in journal.events([entry])]
    seen = defaultdict(list)
    for _, kind, *fields in notes:
        seen[kind].append(fields)

    require(not seen["problem"], f"The engine reported: {seen['problem'][:1]}")
    _each_failure_was_logged_once(history, seen, unheard)
    for run in runs.values():
        _ended_cleanly(run, history[run.id])
        _kept_its_limits(run, history[run.id], runs)
    _nothing_acknowledged_is_lost(runs, history, seen)
    _no_committed_step_ran_again(runs, history, seen)
    _no_committed_once_was_paid_again(history, seen)
    _spending_is_accounted_for(runs, history, seen)
    _no_child_is_doubled(runs, history)
    _shared_limits_held(notes)
    _the_rate_held(seen)
    await _nothing_is_left_over(fetch)

    covered = Counter(f"runs {run.outcome}" for run in runs.values())
    covered.update(f"noted {kind}" for _, kind, *_ in notes if kind in _WORTH_COUNTING)
    covered["tree caps"] = sum(bool(run.tree) for run in runs.values())
    covered["ticks"] = sum(bool(run.origin.scheduled_at) for run in runs.values())
    for run_id, happened in history.items():
        covered.update(f"attempts {e['outcome']}" for e in happened if e["kind"] == "attempt")
        covered.update(
            f"steps {runs[run_id].definition.steps[e['step']].kind}" for e in happened if e["kind"] == "step"
        )
    return covered


def _of(happened, kind):
    return [event for event in happened if event["kind"] == kind]


def _each_failure_was_logged_once(history, seen, unheard):
    """A process that dies just after a commit logs nothing of it. Without `unheard`, that may be any commit."""
    logged, failed, heard = Counter(map(tuple, seen["logged failure"])), Counter(), Counter()
    for run_id, happened in history.items():
        for event in _of(happened, "ended"):
            if event["status"] == "failed":
                failed[run_id, event["error"][0]] += 1
                heard[run_id, event["error"][0]] += unheard is not None and (run_id, event["seq"]) not in unheard
    require(logged <= failed, f"Failures were logged too often: {logged - failed}")
    require(heard <= logged, f"Failures were not logged: {heard - logged}")


def _ended_cleanly(run, happened):
    require(run.finished, f"Run {run.id} never ended: {run.head()}")
    require(not (run.waits or run.ready or run.idle or run.claimed or run.revoked), f"Run {run.id} kept {run.head()}")
    for ledger in (run.cost, run.tree or Ledger()):
        require(not (ledger.held or ledger.reserved or ledger.pinned), f"Run {run.id} still sets aside {ledger}")
    require(not run.tree_live, f"Run {run.id} counts {run.tree_live} live descendants")
    errors = [event["error"] for event in happened if event.get("error") and event.get("outcome") != "released"]
    for kind, message, *_ in errors:
        # Anything else is the engine's own exception, or a storage fault that reached a handler.
        require(kind in _EXPECTED_ERRORS, f"Run {run.id} met {kind}: {message}")


_EXPECTED_ERRORS = {
    *("OSError", "NonRetryable", "RetryAfter", "TimeoutError", "WorkflowFailed", "WorkflowCancelled", "WorkerCrashed"),
    *("BudgetExceeded", "DeadlineExceeded", "DependencyFailed", "ForEachFailed", "MaxIterationsExceeded"),
    *("Rejected", "WaitTimeout"),
}


def _cost(event):
    """What the event added to the cost, apart from unreserved charges, which may pass a cap."""
    return event.get("cost_units", 0) if event.get("handler") != "faults.charger" or event["kind"] != "charge" else 0


def _is_agent(run):
    return run.definition.name.startswith("agent")


def _kept_its_limits(run, happened, runs):
    limits, used = run.definition.limits.given, Counter()
    for event in happened:
        if event["kind"] == "limits":
            limits = event["limits"]
        used["max_transitions"] += event["kind"] == "step"
        used["max_cost_units"] += _cost(event)
        used["max_started_workflows"] += sum(_is_agent(runs[child]) for child in event.get("workflow_ids", ()))
        if event.get("role") == "branch" and run.definition.steps[event["step"]].kind == "for_each":
            used["max_for_each_items"] = event["branch"] + 1
        for name, amount in used.items():
            require(amount <= limits.get(name, amount), f"Run {run.id} reached {amount} with {name}={limits.get(name)}")
    require(run.transitions == used["max_transitions"], f"Run {run.id} miscounts its transitions")
    size = len(json.dumps(decode_mapping(public(run.state)), separators=(",", ":")))
    require(size == max(run.public_bytes + 1, 2), f"Run {run.id} miscounts its {size} bytes")
    require(size <= limits.get("max_state_bytes", size), f"Run {run.id} holds {size} bytes")


def _nothing_acknowledged_is_lost(runs, history, seen):
    orders = defaultdict(list)
    for run in runs.values():
        if "order" in run.state and (run.parent is None or run.definition.form == "job"):
            orders[decode(run.state["order"])].append(run.id)
    for token, ids in orders.items():
        require(len(ids) == 1, f"One dispatch, {token}, made the runs {ids}")
    owners = {}
    for run_id, token, key, unique in seen["dispatched"]:
        require(run_id in runs, f"The acknowledged run {run_id} is lost")
        require(key or unique or orders[token] == [run_id], f"Run {run_id} is not the one dispatched")
        require(not key or unique or owners.setdefault(key, run_id) == run_id, f"The key {key} gave two ids")
    signals = Counter(
        (run_id, decode(event["data"])["sent"])
        for run_id, happened in history.items()
        for event in happened
        if event["kind"] == "signal" or (event["kind"] == "event" and event["outcome"] == "accepted")
    )
    for run_id, token in seen["signalled"]:
        require(signals[run_id, token] == 1, f"Run {run_id} has {token} {signals[run_id, token]} times")
    stored = {token for _, token in signals} | {token for token, ids in orders.items() if ids}
    for (token,) in seen["refused"]:
        require(token not in stored, f"{token} was refused, yet stored")
    for run_id, cascade in seen["cancelled"]:
        endings = {event["status"] for event in _of(history[run_id], "ended")}
        require("cancelled" in endings or (cascade and "completed" in endings), f"Run {run_id} lost its cancel")
    for tokens, acknowledged in seen["grouped"]:
        made = {bool(orders[token]) for token in tokens}
        require(made == {True} or (made == {False} and not acknowledged), f"Only some of the jobs {tokens} exist")
    for run_id, state in seen["result"]:
        final = digest(decode_mapping(public(runs[run_id].state)))
        require(final == state or _of(history[run_id], "rewound"), f"Run {run_id} changed its result")


def _place(idempotency_key):
    run_id, _, visit, role, index = idempotency_key.split("-")
    return int(run_id), int(visit), role, int(index) if role == "branch" else None


def _was_taken(attempt, happened):
    """Whether an attempt's output was taken: one that passes a budget is refused, and fails the run."""
    following = happened[happened.index(attempt) + 1 :][:1]
    return attempt["outcome"] == "ok" and not (following and following[0]["kind"] == "ended")


def _no_committed_step_ran_again(runs, history, seen):
    claims = Counter()
    for run_id, happened in history.items():
        committed = set()
        for attempt in _of(happened, "attempt"):
            place = (run_id, attempt["visit"], attempt["role"], attempt["branch"])
            claims[place] += 1
            if attempt["outcome"] != "revoked" and attempt["role"] not in ("hook", "guard"):
                require(place not in committed, f"{place} was claimed again after it had committed")
                if _was_taken(attempt, happened):
                    committed.add(place)
        visits = [event["visit"] for event in _of(happened, "step")]
        require(len(visits) == len(set(visits)), f"Run {run_id} completed a visit twice")
        run = runs[run_id]
        if not ({"parallel", "state"} & {step.kind for step in run.definition.steps} or _of(happened, "rewound")):
            steps = [run.definition.steps[event["step"]] for event in _of(happened, "step")]
            taken = sum(step.kind == "then" for step in steps)
            counted = decode(run.state.get("_steps", b"0"))
            require(counted == taken, f"Run {run_id} took {taken} results, and its state has {counted}")
    for place, calls in Counter(_place(key) for (key,) in seen["began"]).items():
        require(calls <= claims[place], f"{place} ran {calls} times on {claims[place]} committed claims")


def _no_committed_once_was_paid_again(history, seen):
    committed = {}
    for run_id, happened in history.items():
        for event in _of(happened, "once"):
            committed.setdefault((run_id, event["visit"], event["branch"], event["key"]), event["seq"])
    for key, name, version in seen["paid"]:
        run_id, visit, _, branch = _place(key)
        seq = committed.get((run_id, visit, branch, name))
        require(seq is None or version <= seq, f"once({name!r}) of {key} was paid for again")
    values = {}
    for key, name, value in seen["recalled"]:
        require(values.setdefault((key, name), value) == value, f"once({name!r}) of {key} gave two values")


def _spending_is_accounted_for(runs, history, seen):
    real = Counter()
    for run_id, units in (*seen["spent"], *seen["charged"]):
        real[run_id] += units
    trees, reserved_work = Counter(), Counter()
    for run in runs.values():
        happened = history[run.id]
        booked = sum(event.get("cost_units", 0) for event in happened)
        require(booked == run.cost.spent, f"Run {run.id} shows a cost of {run.cost.spent}, and its journal {booked}")
        charged = sum(event["cost_units"] for event in _of(happened, "charge"))
        require(real[run.id] <= charged, f"Run {run.id} really spent {real[run.id]} and was charged {charged}")
        for owner in (run.id, *(run.origin.caps or ())):
            trees[owner] += booked
            reserved_work[owner] += sum(map(_cost, happened))
    for run in runs.values():
        if run.tree:
            require(run.tree.spent == trees[run.id], f"Tree {run.id} shows {run.tree.spent}, not {trees[run.id]}")
            cap = run.limits.get("max_tree_cost_units", reserved_work[run.id])
            require(reserved_work[run.id] <= cap, f"Tree {run.id} spent {reserved_work[run.id]} under a cap of {cap}")


def _no_child_is_doubled(runs, history):
    ticks = [(run.state["schedule"], run.origin.scheduled_at) for run in runs.values() if run.origin.scheduled_at]
    require(len(ticks) == len(set(ticks)), f"A tick fired twice: {ticks}")
    children = defaultdict(list)
    for run in runs.values():
        children[run.parent].append(run.id)
    for run in runs.values():
        happened = history[run.id]
        started = [child for event in _of(happened, "started") for child in event["workflow_ids"]]
        require(sorted(started) == sorted(children[run.id]), f"Run {run.id} started {started}, not {children[run.id]}")
        visits = sum(run.definition.steps[event["step"]].kind == "start" for event in _of(happened, "step"))
        wanted = visits and visits * len(decode(run.state["kids"]))
        made = sum(_is_agent(runs[child]) for child in started)
        require(run.started == wanted == made, f"Run {run.id} has {made} children for {wanted} items")


def _shared_limits_held(notes):
    inside, gone = defaultdict(dict), set()
    for process, kind, *fields in notes:
        if kind == "lost":
            gone.add(process)
        elif kind == "left":
            del inside[fields[0]][fields[1]]
        elif kind == "entered":
            inside[fields[0]][fields[1]] = process
            count = sum(holder not in gone for holder in inside[fields[0]].values())
            require(count <= AT_ONCE, f"{count} handlers ran at once under {fields[0]}")


def _the_rate_held(seen):
    most, period = RATE
    for opens, _ in seen["admitted"]:
        count = sum(opens <= earliest and latest < opens + period - 1e-6 for earliest, latest in seen["admitted"])
        require(count <= most, f"{count} handlers started within {period} s")


async def _nothing_is_left_over(fetch):
    lanes = await fetch("SELECT lane, run FROM queuety_lanes")
    require(not lanes, f"Lane rows are left: {lanes}")
    for name, value in await fetch("SELECT name, value FROM queuety_records"):
        require(not name.startswith("limit:") or not decode(value)["used"], f"{name} is still in use: {value}")
        require(not name.startswith("unique:"), f"{name} is still taken")
