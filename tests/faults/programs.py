"""Random programs for the workflow functions in `bodies`. A program is a list: its kind, and then its parts."""

from faults import workflows
from faults.bodies import FUNCTIONS, TASKS

_LEAVES = (*["call"] * 6, "sleep", "receive", "receive", "decision", "input", "announce", "draw", "peer", "raise")
_GROUPS = ("each", "each", "gather", "settle", "group", "race", "as_completed")
_WRAPPERS = ("timeout", "timeout", "catch", "catch", "finally", "finally")
_RUNS = ("child", "child", "await run", "signal run", "cancel run", "leave run")


class Programs:
    def __init__(self, random):
        self.random = random
        self._tasks = workflows.favour(random, [*TASKS])
        self._leaves = workflows.favour(random, _LEAVES)
        self._branches = workflows.favour(random, [*_GROUPS * 2, *_WRAPPERS, *_RUNS])

    def function(self):
        return self.random.choice([*FUNCTIONS][:1] * 3 + [*FUNCTIONS])

    def arguments(self):
        choose = self.random.choice
        return {"program": ["each", self.program(2), self.program(1)], "laps": choose((0, 0, 0, 1, 2))}

    def program(self, depth):
        random = self.random
        kind = random.choice(self._branches if depth and random.random() < 0.85 else self._leaves)
        if kind in _GROUPS:
            return [kind, *(self.program(depth - 1) for _ in range(random.randint(2, 3)))]
        if kind in _RUNS:
            return [kind, self.function(), self.program(depth - 1)]
        if kind in _WRAPPERS:
            return [kind, random.choice((0.01, 0.1, 0.5)), self.program(depth - (random.random() < 0.5))]
        if kind == "call":
            return [kind, random.choice(self._tasks)]
        return [kind, random.choice(workflows.SIGNALS) if kind == "receive" else random.choice((0, 0.02, 0.4))]
