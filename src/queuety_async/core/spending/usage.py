"""The ledger of what has been spent. It commits with each charge and outlives the runs.

It has a row for each budget, quarter hour, workflow and model. A run with several budgets adds to a row for each, so
only the first of those counts in totals.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx

QUARTER_HOUR: Final = 900
"""Every time zone's days begin on one."""
FIGURES: Final = ("metered", "estimated", "declared", "input_tokens", "output_tokens", "requests")
METERED, ESTIMATED, DECLARED = range(3)

_NO_BUDGET = ("",)


class Details(NamedTuple):
    part: int = METERED
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0


FORFEIT: Final = Details(ESTIMATED)
OF_A_CALL: Final = Details(DECLARED)


def row(tx: Tx, budget: str, at: float, run: Run, model: str, counted: int) -> list[int]:
    """The figures that this transaction adds to a row."""
    key = (budget, int(at // QUARTER_HOUR), run.definition.name, model, int(counted))
    return tx.usage.get(key) or tx.usage.setdefault(key, [0] * len(FIGURES))


def note(tx: Tx, run: Run, at: float, units: int, details: Details, *, with_request: bool = True) -> None:
    part, model, input_tokens, output_tokens = details
    counted = 1
    for budget in run.origin.budgets or _NO_BUDGET:
        figures = row(tx, budget, at, run, model, counted)
        figures[part] += units
        if with_request and (model or input_tokens or output_tokens):
            figures[3:] = figures[3] + input_tokens, figures[4] + output_tokens, figures[5] + bool(model)
        counted = 0
