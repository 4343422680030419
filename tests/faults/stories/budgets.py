"""Named budgets, across the ends of periods, changes of the clock and top-ups."""

import asyncio
from collections import Counter

from faults.stories.spending import BUYING, buyer
from faults.stories.telling import children, ending, ends, events, flow, story, until
from faults.verdicts import expect, require

HOUR = 3600


def _orders(random, count):
    return [{"blocks": random.choice(([[4]], [[3], [3]], [[2, 3]], [[5]]))} for _ in range(count)]


def _really_spent(world, ids):
    return sum(note[3] for note in world.notes if note[1] == "spent" and note[2] in ids)


async def _booked(q, ids):
    found = [event for run_id in ids for kind in ("charge", "attempt") for event in await events(q, run_id, kind)]
    return sum(event.details.get("cost_units", 0) for event in found)


async def _adds_up(q, world, name, ids):
    """Returns what the ledger has."""
    await until(lambda: _nothing_reserved(q, name))
    (usage,) = await q.usage(budget=name)
    expect(usage.cost_units, await _booked(q, ids), f"The ledger of {name}, beside its runs' histories")
    require(usage.metered <= _really_spent(world, ids) <= usage.cost_units, f"The ledger of {name} misses the bill")
    return usage.cost_units


async def _nothing_reserved(q, name):
    return not (await q.budgets.get(name)).reserved


@story
async def tenants(q, world):
    """Runs and their descendants never pass any of the budgets that they draw on."""
    random, under = world.random, {"tenant:a": [], "tenant:b": [], "everyone": []}
    await q.budgets.set("tenant:*", 14)
    await q.budgets.set("everyone", random.choice((20, 100)))
    family = flow().start_workflows("kids", flow("agent").then(buyer, cost_units=1, max_attempts=1), "ids")
    for tenant in ("tenant:a", "tenant:b"):
        budgets = random.sample([tenant, "everyone"], 2)
        root = await q.dispatch(family, {"kids": _orders(random, 2)}, budgets=budgets)
        under[tenant] = [root, *await q.dispatch_many(BUYING, _orders(random, 3), budgets=budgets)]
    await asyncio.sleep(random.choice((0, 0.02, 0.1)))
    await q.cancel_workflow(under["tenant:a"][1], cascade=True) if random.random() < 0.3 else None
    for tenant in ("tenant:a", "tenant:b"):
        await ends(q, under[tenant][0], "completed", "A run that only starts others")
        under[tenant] += await children(q, under[tenant][0])
        under["everyone"] += under[tenant]
    for run_id in under["everyone"]:
        require(await ending(q, run_id) in ("completed", "BudgetExceeded", "cancelled"), "A buyer ended oddly")
    for name, ids in under.items():
        spent, budget = await _adds_up(q, world, name, ids), await q.budgets.get(name)
        expect(budget.spent, spent, f"The account of {name}")
        require(spent <= budget.limit, f"{spent} units were spent of a named budget of {budget.limit}")


@story
async def top_ups(q, world):
    """Runs wait for a prepaid budget, and all go on in the end."""
    await q.budgets.set("prepaid", 3, on_empty="wait")
    ids = await q.dispatch_many(
        BUYING, [{"blocks": [[4]]}, {"blocks": [[3], [3]]}, {"blocks": [[5]]}], budgets=["prepaid"]
    )
    ended, added = asyncio.gather(*(ending(q, run_id) for run_id in ids)), 0
    while not ended.done():
        await asyncio.sleep(world.random.choice((0.05, 0.5)))
        added += 1
        for _ in range(2):
            await q.budgets.add("prepaid", 4, idempotency_key=str(added))
        budget = await q.budgets.get("prepaid")
        expect(budget.limit, 3 + 4 * added, "A budget after its top-ups")
        require(budget.spent + budget.reserved <= budget.limit, "More was spent of a named budget than it had")
    expect(ended.result(), ["completed"] * 3, "Runs that waited for a top-up")
    await _adds_up(q, world, "prepaid", ids)


@story
async def crowded_budget(q, world):
    """Calls of all sizes that hold what others wait for all go on, and a huge one that waits holds up none."""
    await q.budgets.set("crowded", 4, on_empty="wait")
    huge = await q.dispatch(BUYING, {"blocks": [[10_000]]}, budgets=["crowded"])
    ids = await q.dispatch_many(flow().then(buyer, cost_units=2), _orders(world.random, 4), budgets=["crowded"])
    ended = asyncio.gather(*(ending(q, run_id) for run_id in ids))
    while not ended.done():
        await asyncio.sleep(world.random.choice((0.05, 0.5)))
        if (budget := await q.budgets.get("crowded")).limit - budget.spent < 7:
            await q.budgets.add("crowded", 5, idempotency_key=str(budget.limit))
        require(budget.spent + budget.reserved <= budget.limit, "More was spent of a named budget than it had")
    expect(ended.result(), ["completed"] * 4, "Runs that crowded a budget")
    await q.cancel_workflow(huge)
    await _adds_up(q, world, "crowded", ids)


@story(alone=True)
async def new_periods(q, world):
    """The clock is put on to just before the end of each hour."""
    random, error = world.random, 0
    await q.budgets.set("hourly", 9, per="hour", on_empty="wait")
    ids = await q.dispatch_many(BUYING, [{"blocks": [[4]], "seconds": 0.3}] * 5, budgets=["hourly"])
    ended = asyncio.gather(*(ending(q, run_id) for run_id in ids))
    while not ended.done():
        await asyncio.sleep(random.choice((0.2, 1, 3)))
        before = await q.budgets.get("hourly")
        error += max(0, before.resets_at.timestamp() - asyncio.get_running_loop().wall_clock() - error - 0.1)
        world.set_clock(error)
    expect(ended.result(), ["completed"] * 5, "Runs that waited for a new period")
    await _adds_up(q, world, "hourly", ids)
    hours = Counter()
    for quarter, units in await world.database.fetch("SELECT quarter, metered + estimated FROM queuety_usage"):
        hours[quarter // 4] += units
    require(max(hours.values()) <= 9, f"{max(hours.values())} units were spent in one hour of a named budget of 9")


@story(alone=True)
async def clock_comes_back(q, world):
    """A clock that runs into the next period for a moment gives nothing back to this one."""
    world.calm()
    await q.budgets.set("daily", 9, per="day")
    await ending(q, await q.dispatch(BUYING, {"blocks": [[4]]}, budgets=["daily"]))
    for error in (48 * HOUR, 0):
        world.set_clock(error)
        await ending(q, await q.dispatch(BUYING, {"blocks": [[1]]}, budgets=["daily"]))
    require((await q.budgets.get("daily")).spent >= 6, "A clock that came back gave a refund")
    await ends(q, await q.dispatch(BUYING, {"blocks": [[4]]}, budgets=["daily"]), "BudgetExceeded", "One call more")
