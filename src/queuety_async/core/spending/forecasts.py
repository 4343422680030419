"""What running calls are expected to charge to a period budget, so that no more of them start than it can pay for.

A call holds, in the budget's forecast, what its handler's recent calls charged outside reservations. Until one of them
has shown its cost, the handler is on trial: its calls start one by one, at shorter and shorter intervals.
"""

from __future__ import annotations

from queuety_async.core.model.accounts import NEVER, Trial
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits, periods
from queuety_async.core.spending.periods import PeriodBudget
from queuety_async.definition.steps import Call

_FIRST_INTERVAL = 1.0


def over(tx: Tx, run: Run, call: Call) -> list[PeriodBudget]:
    return [] if run.outcome or call.handler == limits.WEBHOOK_HANDLER else periods.over(tx, run, call)


def _closed_until(tx: Tx, budget: PeriodBudget, call: Call) -> float | None:
    forecast = limits.view(budget.forecast)
    trial = forecast.trials.get(call.handler)
    if trial and tx.now < trial.next_at <= tx.now + _FIRST_INTERVAL:  # Any later was set by a clock that ran fast.
        return trial.next_at
    usual = forecast.usual.get(call.handler, 0)
    expected = forecast.held - sum(forecast.waiting.values())  # A holder that waits may be waiting for this call.
    short = expected + usual + call.cost_units > budget.account.room(tx.now)
    return NEVER if usual and expected and short else None  # The end of any holder opens it again.


def allow(tx: Tx, task: Task, call: Call, budgets: list[PeriodBudget]) -> bool:
    """Whether the call may start beside those that are running. If not, it is moved to the forecast's lane."""
    return not any(limits.turns_away(tx, task, each.forecast, _closed_until(tx, each, call)) for each in budgets)


def hold(tx: Tx, run: Run, task: Task, call: Call, budgets: list[PeriodBudget]) -> None:
    task.unreserved = 0
    for each in budgets:
        forecast = limits.view(each.forecast)
        trial, usual = forecast.trials.get(call.handler), forecast.usual.get(call.handler)
        if trial or usual is None:
            running = trial.running + 1 if trial else 1
            limits.opened(each.forecast).trials[call.handler] = Trial(tx.now + _FIRST_INTERVAL / running, running)
        if trial or usual != 0:
            limits.hold(tx, run, task, each.forecast, usual or 1)
            each.forecast.closed_until = None


def note_charge(task: Task, handler: str, budgets: list[PeriodBudget], unreserved: int) -> None:
    for each in budgets if unreserved > 0 else ():
        usual = limits.opened(each.forecast).usual
        usual[handler] = max(usual.get(handler, 0), task.unreserved + unreserved)
    task.unreserved += max(0, unreserved) if budgets else 0


def note_reservation(tx: Tx, handler: str, budgets: list[PeriodBudget]) -> None:
    """A handler that reserves says what it costs, which ends its trial."""
    for each in budgets:
        if (forecast := limits.view(each.forecast)).trials.pop(handler, None):
            forecast.usual.setdefault(handler, 0)
            limits.reopen(tx, each.forecast)


def note_end(tx: Tx, run: Run, task: Task, *, finished: bool) -> None:
    """An attempt that stopped early having charged nothing says nothing about what calls cost."""
    for record in filter(limits.is_forecast, limits.held_by(tx, task)):
        forecast, handler = limits.view(record), call_of(run, task).handler
        trial = forecast.trials.pop(handler, None)
        if (finished or task.unreserved) and (trial or handler in forecast.usual):
            forecast.usual[handler] = max(task.unreserved, forecast.usual.get(handler, 0) * 9 // 10)
        elif trial and trial.running > 1:
            forecast.trials[handler] = Trial(trial.next_at, trial.running - 1)
