"""After the faults: compare what the database says with what handlers and callers saw."""

import json
from collections import Counter, defaultdict

from faults import history, internals
from faults.function_audit import audit_functions
from faults.handlers import RATE
from faults.history import place
from faults.verdicts import digest, expect, require

DELIVERY = "queuety.webhook"

_EXPECTED_ERRORS = {
    *("OSError", "NonRetryable", "RetryAfter", "TimeoutError", "WorkflowFailed", "WorkflowCancelled", "WorkerCrashed"),
    *("BudgetExceeded", "DeadlineExceeded", "DependencyFailed", "ForEachFailed", "MaxIterationsExceeded"),
    *("Rejected", "WaitTimeout", "WebhookRefused", "WebhookDeferred", "Refusal", "ExceptionGroup", "WorkflowFinished"),
}
"""Anything else is the engine's own exception or a storage fault that reached a handler, unless it was `provoked`."""
_UNRESERVED = ("faults.charger", "faults.recorder")
"""Their charges are for money already spent, which is recorded even past a cap."""


async def audit(q, notes, unheard=None, purged=None):
    """Raise `Broken` at the first broken guarantee. Returns what the runs covered. Every run must have ended."""
    runs, seen, purged = await history.read(q), history.by_kind(notes), purged or {}
    nothing_unexplained_was_reported(notes)
    errors = _EXPECTED_ERRORS.union(*seen["provoked"])
    # A run that is cancelled while it cannot be read loses its counts.
    lost = {run.id for run in runs.values() if [run.id] in seen["damaged"] and run.info.status == "cancelled"}
    # So does a tree cap that is deleted, since a fork under it may outlive it.
    forked = {cap for run in runs.values() if run.is_copy and seen["deleting"] for cap in run.hidden.caps}
    lost |= (outlived := forked & purged.keys())
    whole = {run.id: run for run in runs.values() if run.id not in lost}
    audit_functions(whole, runs, seen)
    for run in runs.values():
        if run.id not in outlived:
            _ended_cleanly(run, errors)
        # One that was purged while it could not be read was counted from its descendants' rows.
        live = run.hidden.tree_live if not (run.id in lost and run.id in purged) else 0
        require(not live, f"Run {run.id} counts {live} live descendants")
    for run in whole.values():
        _kept_its_limits(run, runs)
        _started_each_child_once(run, runs)
        expect(run.info.state, run.events[-1]["state"], f"Run {run.id} loads another state than its timeline gives")
    _each_failure_was_logged_once(runs, seen, unheard)
    _no_dispatch_is_lost_or_doubled(runs, seen, purged)
    _nothing_else_acknowledged_is_lost(runs, seen, purged)
    _no_committed_step_ran_again(whole, seen)
    _no_committed_once_was_paid_again(runs, seen)
    _no_wait_repeated_an_effect(runs, seen)
    _compensations_got_their_state(runs, seen)
    _spending_is_accounted_for(whole, seen, lost)
    if not seen["short grace"]:  # A deleted run's handler gives up its place, though it may not have stopped yet.
        _shared_limits_held(notes)
    _the_rate_held(notes, seen)
    _nothing_needed_was_purged(runs, purged, on_request=bool(seen["deleting"]))
    _each_ending_was_announced_once(runs, seen)
    failed = {run.id: run.info.error for run in runs.values() if run.info.status == "failed" and run.id not in purged}
    expect(await internals.failures(q), {i: (e.type, e.step or "") for i, e in failed.items()}, "The index of failures")
    expect(await internals.leftovers(q), [], "Left over")
    return _covered(runs.values(), notes) + Counter({"purged runs": len(purged)})


def _covered(runs, notes):
    covered = Counter(f"noted {kind}" for _, kind, *_ in notes)
    for run in runs:
        covered[f"runs {run.info.status}"] += 1
        covered[f"form {run.hidden.form}"] += 1
        covered["tree caps"] += "tree_cost_units" in run.info.budget
        covered["ticks"] += bool(run.hidden.tick)
        covered["snapshots"] += run.hidden.from_snapshot
        covered["copies"] += run.is_copy
        covered.update(f"attempts {event['outcome']}" for event in run.of("attempt"))
        covered.update(f"steps {run.hidden.kinds[event['step']]}" for event in run.of("step"))
    return covered


def nothing_unexplained_was_reported(notes):
    kinds = {kind for _, kind, *_ in notes}
    for _, kind, *fields in notes:
        require(kind != "warned" or fields[0] in kinds, f"Unexpected warning: {fields[1:]}")


def _ended_cleanly(run, expected_errors):
    require(run.info.ended_at, f"Run {run.id} never ended: {run.info.status}, {run.hidden.kept}")
    require(not run.hidden.kept, f"Run {run.id} kept {run.hidden.kept}")
    for error in filter(None, (event.get("error") for event in run.events)):
        require(error["type"] in expected_errors, f"Run {run.id} met {error}")


def _each_failure_was_logged_once(runs, seen, unheard):
    """A process that dies just after a commit logs nothing of it. Without `unheard`, that may be any commit."""
    logged, failed, heard = Counter(map(tuple, seen["logged failure"])), Counter(), Counter()
    for run in runs.values():
        for event in run.of("ended", status="failed"):
            failed[run.id, event["error"]["type"]] += 1
            heard[run.id, event["error"]["type"]] += unheard is not None and (run.id, event["seq"]) not in unheard
    require(logged <= failed, f"Failures were logged too often: {logged - failed}")
    require(heard <= logged, f"Failures were not logged: {heard - logged}")


def _admitted_cost(event):
    return 0 if event["kind"] == "charge" and event["handler"] in _UNRESERVED else event.get("cost_units", 0)


def _agents(run, ids, runs):
    return sum(run.is_function or runs[child].info.name.startswith("agent") for child in ids)


def _may_be_free(run, attempt):
    """Whether the call cleans up, or came after the run's cancel or deadline."""
    turns = [e["kind"] for e in run.events[: run.events.index(attempt)] if e["kind"] in _TURNS]
    return attempt["handler"] == "tasks.hook" or turns[-1] == "ended"


def _kept_its_limits(run, runs):
    budget = run.info.budget
    # Only the last limits of a run are stored, and a copy need not have begun with those of its definition.
    limits = budget if not run.of("limits") else {} if run.is_copy else run.hidden.declared_limits
    used = Counter({f"max_{name}": run.inherited(name) for name in ("transitions", "cost_units", "started_workflows")})
    free = 0
    for before, event in zip([{}, *run.events], run.events, strict=False):
        if run.is_function and event["kind"] == "step" and _may_be_free(run, before):
            free += 1
            continue
        limits = event["limits"] if event["kind"] == "limits" else limits
        more = Counter(
            max_transitions=event["kind"] == "step",
            max_cost_units=_admitted_cost(event),
            max_started_workflows=_agents(run, event.get("workflow_ids", ()), runs),
        )
        if event.get("role") == "branch" and run.hidden.kinds[event["step"]] == "for_each":
            used["max_for_each_items"], more["max_for_each_items"] = 0, event["branch"] + 1
        for name, amount in (+more).items():
            used[name] += amount
            limit = limits.get(name, used[name])
            require(used[name] <= limit, f"Run {run.id} reached {used[name]} with {name}={limit}")
    expect(budget["transitions"], used["max_transitions"] + free, f"Run {run.id} miscounts its transitions")
    size = len(json.dumps(run.info.state, separators=(",", ":")))
    expect(budget["public_state_bytes"], size, f"Run {run.id} miscounts its bytes")
    require(size <= limits.get("max_state_bytes", size), f"Run {run.id} holds {size} bytes")


def _started_each_child_once(run, runs):
    started = [child for event in run.of("started") for child in event["workflow_ids"]]
    expect(sorted(started), [each.id for each in runs.values() if each.parent == run.id], f"Run {run.id} started")
    wanted = sum(len(event["state"].get("kids", ())) for event in run.steps("start"))
    made = _agents(run, started, runs)
    counted = run.info.budget["started_workflows"] - run.inherited("started_workflows")
    wanted = made if run.is_function else wanted
    require(counted == wanted == made, f"Run {run.id} has {made} children for {wanted} items")


def _no_dispatch_is_lost_or_doubled(runs, seen, purged):
    orders = defaultdict(list)
    for run in runs.values():
        if run.is_function and (run.is_copy or not run.info.state.get("order")):
            continue
        if "order" in run.info.state and (run.parent is None or run.hidden.form == "job"):
            orders[run.info.state["order"]].append(run.id)
    for token, ids in orders.items():
        require(len(ids) == 1, f"One dispatch, {token}, made the runs {ids}")
    owners = defaultdict(set)
    for run_id, token, key, unique in seen["dispatched"]:
        require(run_id in runs, f"The acknowledged run {run_id} is lost")
        require(key or unique or orders[token] == [run_id], f"Run {run_id} is not the one dispatched")
        owners[key].add(run_id)
        # Purging a run frees its key.
        require(not key or len(owners[key] - purged.keys()) <= 1, f"The key {key} gave the ids {owners[key]}")
    for (token,) in seen["refused"]:
        require(not orders[token], f"{token} was refused, yet stored")
    for tokens, acknowledged in seen["grouped"]:
        made = {bool(orders[token]) for token in tokens}
        require(made == {True} or (made == {False} and not acknowledged), f"Only some of the jobs {tokens} exist")
    ticks = [
        (run.info.state["schedule"], run.hidden.tick) for run in runs.values() if run.hidden.tick and not run.is_copy
    ]
    require(len(ticks) == len(set(ticks)), f"A tick fired twice: {ticks}")


def _nothing_else_acknowledged_is_lost(runs, seen, purged):
    signals = Counter(
        (run.id, event["data"]["sent"])
        for run in runs.values()
        for event in (*run.of("signal"), *run.of("event", outcome="accepted"))
        if isinstance(event["data"], dict) and "sent" in event["data"]
    )
    for run_id, token in seen["signalled"]:
        if run_id in purged and runs[run_id].info.status == "failed" and not signals[run_id, token]:
            continue  # A failed run takes signals, and one that shares a commit with its purge is never written.
        require(signals[run_id, token] == 1, f"Run {run_id} has {token} {signals[run_id, token]} times")
    for _, token in signals:
        require([token] not in seen["refused"], f"{token} was refused, yet stored")
    for run_id, cascade in seen["cancelled"]:
        endings = {event["status"] for event in runs[run_id].of("ended")}
        require("cancelled" in endings or (cascade and "completed" in endings), f"Run {run_id} lost its cancel")
    for run_id, state in seen["result"]:
        states = [event["state"] for event in runs[run_id].of("finished", status="completed")]
        results = [digest({"result": each["result"]} if runs[run_id].is_function else each) for each in states]
        require(state in results, f"Run {run_id} gave a result that it never had")


_REFUSED_OUTPUT = ("BudgetExceeded", "InvalidPayload", "InvalidState", "MaxIterationsExceeded", "EventRejected")


def _was_taken(attempt, following):
    """An output that passes a budget or is invalid is refused: it is not paid for, and fails the run at once."""
    error = following["error"] if following["kind"] == "ended" and following["seq"] == attempt["seq"] else None
    refused = error and error["type"] in _REFUSED_OUTPUT and not attempt["cost_units"] and "output" not in attempt
    return attempt["outcome"] == "ok" and not refused


def _no_committed_step_ran_again(runs, seen):
    claims = Counter()
    for run in runs.values():
        committed = set()
        for attempt, following in zip(run.events, [*run.events[1:], run.events[0]], strict=True):
            if attempt["kind"] != "attempt":
                continue
            where = (run.id, attempt["visit"], attempt["role"], attempt["branch"])
            claims[where] += 1
            if attempt["outcome"] != "revoked" and attempt["role"] not in ("hook", "guard", "turn"):
                require(where not in committed, f"{where} was claimed again after it had committed")
                if _was_taken(attempt, following):
                    committed.add(where)
        visits = [event["visit"] for event in run.of("step")]
        require(run.is_function or len(visits) == len(set(visits)), f"Run {run.id} completed a visit twice")
        linear = not ({"parallel", "state"} & {*run.hidden.kinds.values()} or run.of("rewound") or run.is_copy)
        if linear and "tenant" in run.info.state:
            expect(run.hidden.state.get("_steps", 0), len(run.steps("then")), f"The results that run {run.id} took")
    for where, calls in Counter(place(key) for (key,) in seen["began"]).items():
        require(where[0] not in runs or calls <= claims[where], f"{where} ran {calls} times on {claims[where]} claims")


def _no_committed_once_was_paid_again(runs, seen):
    for key, name, version in seen["paid"]:
        run_id, visit, _, branch = place(key)
        committed = runs[run_id].of("once", visit=visit, branch=branch, key=name)
        require(not committed or version <= committed[0]["seq"], f"once({name!r}) of {key} was paid for again")
    values = {}
    for key, name, value in seen["recalled"]:
        require(values.setdefault((key, name), value) == value, f"{name!r} of {key} gave two values")


def _no_wait_repeated_an_effect(runs, seen):
    """A handler emits and charges again after an attempt that was cut short, but not after a wait."""
    for (key,) in seen["recorded"]:
        run_id, visit, _, branch = place(key)
        run, where = runs[run_id], {"visit": visit, "branch": branch}
        starts = 1 + sum(event["outcome"] not in ("ok", "parked") for event in run.of("attempt", **where))
        chunks = sum(event["chunks"].count(key) for event in run.of("chunks", **where))
        require(1 <= chunks <= starts, f"{key} emitted its chunk {chunks} times in {starts} starts")
        charges = len(run.of("charge", handler="faults.recorder", **where))
        require(charges <= starts, f"{key} charged {charges} times in {starts} starts")
    takers = {}
    for key, token in seen["took"]:
        require(takers.setdefault(token, key) == key, f"{token} was consumed twice")


def _compensations_got_their_state(runs, seen):
    for key, state in seen["undid"]:
        run_id, visit, *_ = place(key)
        for event in runs[run_id].of("step", visit=visit) if runs[run_id].hidden.form != "machine" else ():
            require(state == digest(event["state"]), f"{key} did not get the state that its step left")


def _spending_is_accounted_for(runs, seen, lost):
    real = Counter()
    for run_id, units in (*seen["spent"], *seen["charged"]):
        real[run_id] += units
    trees, admitted = Counter(), Counter()
    for run in runs.values():
        booked = sum(event.get("cost_units", 0) for event in run.events)
        expect(run.info.budget["cost_units"] - run.inherited("cost_units"), booked, f"The cost of run {run.id}")
        charged = sum(event["cost_units"] for event in run.of("charge"))
        require(real[run.id] <= charged, f"Run {run.id} really spent {real[run.id]} and was charged {charged}")
        for owner in (run.id, *run.hidden.caps):
            trees[owner] += booked
            admitted[owner] += sum(map(_admitted_cost, run.events))
    for run in runs.values():
        if (spent := run.info.budget.get("tree_cost_units")) is not None:
            booked = trees[run.id] + (run.inherited("tree_cost_units") or run.inherited("cost_units"))
            require(spent == booked or (lost and spent > booked), f"Tree {run.id} shows {spent}, not {booked}")
            cap = run.info.budget.get("max_tree_cost_units", admitted[run.id])
            require(admitted[run.id] <= cap, f"Tree {run.id} spent {admitted[run.id]} under a cap of {cap}")


def _shared_limits_held(notes):
    inside, gone = defaultdict(dict), set()
    for process, kind, *fields in notes:
        if kind == "lost":
            gone.add(process)
        elif kind == "left":
            del inside[fields[0]][fields[1]]
        elif kind == "entered":
            limit, ticket, most = fields
            inside[limit][ticket] = process
            count = sum(holder not in gone for holder in inside[limit].values())
            require(count <= most, f"{count} handlers ran at once under {limit}")


def _the_rate_held(notes, seen):
    """By the clock of the time: a window cannot be measured across a jump, nor closer than the clocks agree."""
    (most, period), stretches = RATE, [[]]
    period -= 2 * max((skew for (skew,) in seen["skewed"]), default=0) + 1e-6
    for _, kind, *fields in notes:
        if kind == "clock set":
            stretches.append([])
        elif kind == "admitted" and fields[0] <= fields[1]:
            stretches[-1].append(fields)
    for admitted in stretches:
        for opens, _ in admitted:
            count = sum(opens <= earliest and latest < opens + period for earliest, latest in admitted)
            require(count <= most, f"{count} handlers started within {period} s")


def _nothing_needed_was_purged(runs, purged, *, on_request):
    def was_live(run, versions):
        turns = [e["kind"] for e in run.events if e["seq"] <= versions.get(run.id, 0) and e["kind"] in _TURNS]
        return turns and turns[-1] != "finished"

    for run_id, versions in purged.items():
        for needy in filter(None, (run_id, not on_request and runs[run_id].parent)):
            require(not was_live(runs[needy], versions), f"Run {run_id} was purged while run {needy} was live")


_TURNS = ("dispatched", "retried", "rewound", "ended", "finished")


def _each_ending_was_announced_once(runs, seen):
    if not seen["subscribed"]:
        return
    deliveries = [run for run in runs.values() if run.info.name == DELIVERY and not run.is_copy]
    deliveries = [run for run in deliveries if run.events[0]["state"]["webhook"] == "endings"]
    announced = Counter(run.events[0]["state"]["message"]["data"]["workflow_id"] for run in deliveries)
    endings = Counter({run.id: len(run.of("finished")) for run in runs.values() if run.info.name != DELIVERY})
    expect(announced, endings, "The webhook messages for each run")
    for run in deliveries:
        received = [run.info.state.get("id")] in seen["received"]
        require(received or run.info.status != "completed", f"Delivery {run.id} completed, and nobody received it")
