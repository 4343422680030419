"""The audit's rules for workflow functions."""

from collections import Counter

from faults.history import place
from faults.verdicts import digest, expect, require


def audit_functions(whole, runs, seen):
    functions = {run.id: run for run in whole.values() if run.info.name.startswith("functions.")}
    labels = {place(key): label for key, label in seen["called"]}
    answers = {answer: (place(key), label) for key, label, answer in seen["answered"]}
    for run in functions.values():
        require(not run.of("stalled"), f"Run {run.id} stalled under unchanged code: {run.of('stalled')[:1]}")
        if not _may_repeat(run, runs, seen):
            _did_nothing_twice(run, runs, labels)
        if run.info.status == "completed" and run.hidden.replayed is not None:
            expect(run.info.state["result"], run.hidden.replayed, f"Run {run.id} has another result than its replay")
            if not run.is_copy:
                _saw_what_happened(run, runs, answers)


def _may_repeat(run, runs, seen):
    """A rewind comes to a line again, and so may a retry after cleanup, which takes up children too."""
    return [run.id] in seen["going back"] or bool(run.parent and _may_repeat(runs[run.parent], runs, seen))


def _did_nothing_twice(run, runs, labels):
    """A label stands for one line of the program in one lap."""
    places = [(run.id, each["visit"], "call", each["branch"]) for each in run.of("attempt", role="call", outcome="ok")]
    done = Counter(("call", labels[each]) for each in places if each in labels)
    done.update(("run", each.events[0]["state"]["label"]) for each in runs.values() if each.parent == run.id)
    for what, count in done.items():
        require(count == 1, f"Run {run.id} finished {what} {count} times")


def _saw_what_happened(run, runs, answers):
    trace = run.info.state["result"]
    signals = Counter(event["data"]["sent"] for event in run.of("signal") if event["data"])
    chunks = [chunk for event in run.of("chunks") for chunk in event["chunks"]]
    started = {each.events[0]["state"]["label"]: each for each in runs.values() if each.parent == run.id}
    for kind, label, value in trace:
        what = f"Run {run.id} saw {value} at the {kind} {label}"
        if kind == "call":
            require(value in answers, f"{what}, which no handler returned")
            (run_id, visit, _, branch), asked = answers[value]
            taken = run.of("attempt", visit=visit, branch=branch, outcome="ok")
            require((run_id, asked) == (run.id, label) and taken, f"{what}, which is not that call's result")
        elif kind == "receive":
            signals[value] -= 1
            require(signals[value] >= 0, f"{what}, more often than it was sent")
        elif kind == "sleep":
            require(value >= 0, f"{what}, so it woke early")
        elif kind == "announce":
            require(label in chunks and "latest" in run.info.state, f"{what}, which nobody else saw")
        elif kind == "child":
            results = [digest({"result": each["state"].get("result")}) for each in started[label].of("finished")]
            require(value in results, f"{what}, which its child never returned")
        elif kind == "signal run":
            sent = runs[value[0]].of("signal", data={"sent": value[1]})
            require(len(sent) == 1 or run.of("retried"), f"{what}, which arrived {len(sent)} times")
