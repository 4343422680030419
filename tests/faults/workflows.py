"""Random workflows over every kind of step and every option. The same `Random` gives the same workflow."""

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


def payload(random):
    kids = [{"kids": [{"kids": []}] * random.randint(0, 2)} for _ in range(random.randint(0, 3))]
    return {"items": [*range(random.randint(0, 5))], "kids": kids, "tenant": random.choice("aab"), "peers": []}


def workflow(random, depth=0, name="generated"):
    builder = Queuety.workflow(name)
    count = random.randint(1, (5, 2, 1)[depth])
    kinds = [_then] * 4 + [_for_each] * 3 + [_parallel, _delay, _signals, _gate, _peers]
    kinds += [_nested, _children, _children] * (depth < 2)
    looped = False
    for index in range(count):
        later = random.choice([*(f"s{n}" for n in range(index + 1, count)), END])
        builder = random.choice(kinds)(random, builder, f"s{index}", later, depth)
        if random.random() < 0.25:
            builder = builder.compensate_with(handlers.undo, if_started=random.random() < 0.5)
        if not (looped or depth) and random.random() < 0.15:
            builder, looped = _repeat(random, builder, f"s{random.randint(0, index)}", later), True
    return _options(random, builder)


def _options(random, builder):
    for name, (low, high) in LIMITS.items():
        if random.random() < (0.3 if "cost" in name else 0.1):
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
        if random.random() < 0.15:
            builder = choice()
    return builder


def _timeout(random, later):
    if random.random() < 0.6:
        return {}
    return {"timeout": random.uniform(0.01, 1), "on_timeout": random.choice((later, later, None))}


def _mode(random, modes):
    mode = random.choice(modes)
    return {"mode": mode, "quorum": random.randint(1, 2) if mode == "quorum" else None}


def _then(random, builder, name, later, depth):
    return builder.then(random.choice((*handlers.WORKERS, handlers.jumper)), name)


def _parallel(random, builder, name, later, depth):
    return builder.parallel(random.choices(handlers.WORKERS, k=2), name)


def _for_each(random, builder, name, later, depth):
    mode = _mode(random, ("all", "all", "first_success", "quorum", "settled"))
    return builder.for_each(
        "items",
        random.choice(handlers.WORKERS),
        reducer=random.choice((None, handlers.reducer)),
        concurrency=random.choice((None, 1, 2)),
        max_failures=random.choice((None, 1)) if mode["mode"] == "settled" else None,
        name=name,
        **mode,
    )


def _repeat(random, builder, target, later):
    test = {"condition": handlers.coin} if random.random() < 0.5 else {"state_key": "never"}
    return builder.repeat_until(target, max_iterations=2, on_exhausted=random.choice((later, later, None)), **test)


def _delay(random, builder, name, later, depth):
    return builder.delay(random.uniform(0, 0.5), name=name)


def _signals(random, builder, name, later, depth):
    if random.random() < 0.5:
        return builder.wait_for_signal("go", "signal", name=name, **_timeout(random, later))
    return builder.wait_for_signals(SIGNALS, random.choice(("all", "any")), name=name, **_timeout(random, later))


def _gate(random, builder, name, later, depth):
    gate = random.choice((builder.wait_for_approval, builder.wait_for_decision, builder.wait_for_input))
    return gate(name=name, **_timeout(random, later))


def _run_wait(random, name, later):
    mode = _mode(random, ("all", "all", "any", "quorum", "settled"))
    return {"name": name, "cancel_remaining": random.random() < 0.3, **mode, **_timeout(random, later)}


def _peers(random, builder, name, later, depth):
    return builder.wait_for_workflows("peers", result_key="peer_results", **_run_wait(random, name, later))


def _nested(random, builder, name, later, depth):
    return builder.run_workflow(workflow(random, depth + 1), "nested", name=name, **_timeout(random, later))


def _children(random, builder, name, later, depth):
    shared = ["items", "tenant", "peers"]
    builder = builder.start_agents("kids", workflow(random, depth + 1, "agent"), inherit_state=shared, name=name)
    return (
        builder.wait_for_agent_group(**_run_wait(random, f"{name}_wait", later)) if random.random() < 0.8 else builder
    )
