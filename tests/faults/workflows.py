"""Random workflows over every kind of step and every option. The same `Random` gives the same workflows."""

from faults import handlers
from queuety_async import END, Queuety

LIMITS = {
    "max_transitions": (1, 8),
    "max_cost_units": (2, 25),
    "max_tree_cost_units": (4, 40),
    "max_for_each_items": (2, 4),
    "max_started_workflows": (1, 4),
    "max_state_bytes": (200, 900),
}
SIGNALS = ("go", "also")


def favour(random, choices):
    """The choices, with a few made far more likely: features that seldom meet by chance meet in some seeds."""
    return [*choices, *random.sample(choices, 2) * random.choice((0, 3, 20))]


class Generator:
    def __init__(self, random):
        self.random = random
        self.workers = favour(random, handlers.WORKERS)
        plain = [self._then] * 3 + [self._for_each] * 3 + [self._parallel, self._delay, self._signals, self._gate]
        self._leaves = favour(random, [*plain, self._peers])
        self._parents = [self._nested, self._children, self._children] * random.choice((1, 1, 8))
        self._limit_odds = {name: random.choice((0, 0.1, 0.8 if "cost" in name else 0.2)) for name in LIMITS}
        self._bounds = LIMITS
        self._option_odds = random.choice((0.05, 0.15, 0.5))

    def insist_on(self, limit):
        """From now on every workflow has this limit, at its tightest, and no other. Many have children."""
        self._bounds, self._parents = {limit: (LIMITS[limit][0],) * 2}, self._parents[:3] * 4
        self._limit_odds = {limit: 1}

    def payload(self):
        random = self.random
        kids = [{"kids": [{"kids": []}] * random.randint(0, 2)} for _ in range(random.randint(0, 3))]
        return {"items": [*range(random.randint(0, 5))], "kids": kids, "tenant": random.choice("aab"), "peers": []}

    def worker(self):
        return self.random.choice(self.workers)

    def workflow(self, depth=0, name="generated"):
        random, builder = self.random, Queuety.workflow(name)
        count = random.randint(1, (4, 2, 1)[depth])
        may_loop = not depth
        for index in range(count):
            later = random.choice([*(f"s{n}" for n in range(index + 1, count)), END])
            add = random.choice(self._leaves + self._parents * (depth < 2))
            builder = add(builder, f"s{index}", later, depth)
            if random.random() < 1.5 * self._option_odds:
                builder = builder.compensate_with(handlers.undo, if_started=random.random() < 0.5)
            if may_loop and random.random() < 0.15:
                builder, may_loop = self._repeat(builder, f"s{random.randint(0, index)}", later), False
        return self._options(builder)

    def machine(self):
        """From every state, `finish` leads to the end."""
        builder = Queuety.machine("machine")
        for name, other in (("idle", "busy"), ("busy", "idle")):
            builder = builder.state(name)
            builder = builder.action(self.worker()) if self.random.random() < 0.6 else builder
            builder = builder.on("flip", other, self.random.choice((handlers.coin, None))).on("finish", "done")
        return self._options(builder.state("done", self.random.choice(("completed", "cancelled"))))

    def _options(self, builder):
        random = self.random
        for name, (low, high) in self._bounds.items():
            if random.random() < self._limit_odds[name]:
                builder = getattr(builder, name)(random.randint(low, high))
        choices = (
            lambda: builder.prune_state_after(random.randint(1, 2)),
            lambda: builder.must_complete_within(random.uniform(0.05, 2)).on_deadline(handlers.hook),
            lambda: builder.with_priority(random.choice(("low", "high"))),
            lambda: builder.on_queue("other"),
            lambda: builder.on_cancel(handlers.hook),
            lambda: builder.on_failure(handlers.hook),
            lambda: builder.compensate_on_failure(),
        )
        for choice in choices:
            if random.random() < self._option_odds:
                builder = choice()
        return builder

    def _timeout(self, later):
        if self.random.random() < 0.6:
            return {}
        return {"timeout": self.random.uniform(0.01, 1), "on_timeout": self.random.choice((later, later, None))}

    def _mode(self, *modes):
        mode = self.random.choice(("all", "all", "quorum", "settled", *modes))
        return {"mode": mode, "quorum": self.random.randint(1, 2) if mode == "quorum" else None}

    def _then(self, builder, name, later, depth):
        return builder.then(handlers.jumper if self.random.random() < 0.1 else self.worker(), name)

    def _parallel(self, builder, name, later, depth):
        return builder.parallel([self.worker(), self.worker()], name)

    def _for_each(self, builder, name, later, depth):
        mode, choose = self._mode("first_success"), self.random.choice
        return builder.for_each(
            "items",
            self.worker(),
            reducer=choose((None, handlers.reducer)),
            concurrency=choose((None, None, 1, 2)),
            max_failures=choose((None, 1)) if mode["mode"] == "settled" else None,
            name=name,
            **mode,
        )

    def _repeat(self, builder, target, later):
        test = self.random.choice(({"condition": handlers.coin}, {"state_key": "never"}))
        exhausted = self.random.choice((later, later, None))
        return builder.repeat_until(target, max_iterations=2, on_exhausted=exhausted, **test)

    def _delay(self, builder, name, later, depth):
        return builder.delay(self.random.uniform(0, 0.5), name=name)

    def _signals(self, builder, name, later, depth):
        if self.random.random() < 0.5:
            return builder.wait_for_signal("go", "signal", name=name, **self._timeout(later))
        return builder.wait_for_signals(SIGNALS, self.random.choice(("all", "any")), name=name, **self._timeout(later))

    def _gate(self, builder, name, later, depth):
        gate = self.random.choice((builder.wait_for_approval, builder.wait_for_decision, builder.wait_for_input))
        return gate(name=name, **self._timeout(later))

    def _run_wait(self, name, later):
        cancel = self.random.random() < 0.3
        return {"name": name, "cancel_remaining": cancel, **self._mode("any"), **self._timeout(later)}

    def _peers(self, builder, name, later, depth):
        return builder.wait_for_workflows("peers", result_key="peer_results", **self._run_wait(name, later))

    def _nested(self, builder, name, later, depth):
        return builder.run_workflow(self.workflow(depth + 1), "nested", name=name, **self._timeout(later))

    def _children(self, builder, name, later, depth):
        agent = self.workflow(depth + 1, "agent")
        builder = builder.start_agents("kids", agent, inherit_state=["items", "tenant", "peers"], name=name)
        if self.random.random() < 0.2:
            return builder
        return builder.wait_for_agent_group(**self._run_wait(f"{name}_wait", later))
