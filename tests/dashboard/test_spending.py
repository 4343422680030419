"""Budgets, usage, and what a run's tree has cost."""

import re

import pytest

from dashboard.visiting import form_on, read, send, settled
from queuety_async import Context, Queuety, task, usd


@task(name="spending.ask")
async def ask(units: int, model: str | None = None) -> None:
    await Context.current().charge(units, model=model)


async def test_spend_is_charted_by_day_tenant_and_model_in_the_unit_of_its_budgets(q, web):
    await q.budgets.set("tenant:*", usd(50), per="month")
    for tenant, model, dollars in (("acme", "large", 2.5), ("acme", "small", 0.0312), ("globex", "large", 4)):
        await settled(q, ask, {"units": usd(dollars), "model": model}, budgets=[f"tenant:{tenant}"])
    page = await read(web, "/spending")
    assert "$6.53 spent in 14 days, on 3 model requests" in page
    assert re.search(r"\w{3} \d\d UTC: spent \$\d", page)
    assert "By budget tenant:globex $4.00 tenant:acme $2.53 By model large $6.50 small $0.0312" in page
    assert "tenant:acme $2.53 $0.00 $47.47 $50.00 month" in page
    assert "By model large $2.50 small $0.0312" in await read(web, "/spending?budget=tenant:acme")
    assert "6,531,200 cost units" in await read(web, "/spending?unit=units")
    assert "$6.53 spent" in await read(web, "/metrics")
    assert "tenant:acme $2.53 $0.00" not in await read(web, "/spending?prefix=tenant:g")

    await q.budgets.set("tokens", 1000)
    await settled(q, ask, {"units": 700}, budgets=["tokens"])
    page = await read(web, "/spending")
    assert "Some budgets count dollars" in page and "tenant:acme $2.53 tokens 700" in page
    assert [each.name for each in await q.budgets.list(limit=2)] == ["tenant:*", "tenant:acme"]


@pytest.mark.stores("sqlite")
async def test_a_budget_is_set_and_topped_up_once(q, web):
    terms = {"unit": "usd", "per": "month", "timezone": "Asia/Tokyo", "on_empty": "wait"}
    page = await send(web, "/spending", "set", name="tenant:a", amount="12.50", **terms)
    assert "The budget was set." in page and "00:00:00 JST" in page
    address, form = await form_on(web, "/spending?budget=tenant:a", "add")
    for amount, status in (("0.25", 303), ("0.25", 303), ("-1", 400), ("much", 400), ("1e400", 400), ("", 400)):
        assert (await web.post(address, data=form | {"amount": amount})).status_code == status, amount
    budget = await q.budgets.get("tenant:a")
    assert (budget.limit, budget.in_usd, budget.per, budget.on_empty) == (usd(12.75), True, "month", "wait")
    await send(web, "/spending", "set", name="calls", amount="40", unit="units", per="")
    assert (await q.budgets.get("calls")).model_dump().items() >= {"limit": 40, "in_usd": False, "per": None}.items()


async def test_a_parent_is_listed_with_what_its_tree_cost(q, web):
    middle = Queuety.workflow("middle").then(ask).start_agents("items", Queuety.workflow("leaf").then(ask))
    root = Queuety.workflow("root").start_agents("items", middle.wait_for_agents()).wait_for_agents()
    payload = {"items": [{"units": 100, "items": [{"units": 2000}, {"units": 30_000}]}] * 2}
    plain = await settled(q, root, payload)
    capped = await settled(q, root.max_tree_cost_units(usd(1)), payload)
    page = await read(web, "/")
    assert re.search(rf"#{plain} root Completed 2/2 default 64,200 ", page)
    assert re.search(rf"#{capped} root Completed 2/2 default \$0.0642 / \$1.00 ", page)
    assert page.count("default 32,100 ") == page.count("default $0.0321 ") == 2
    assert "Tree cost 64,200 no limit" in await read(web, f"/runs/{plain}")

    costs = await q.tree_costs([plain, capped, 999], cap=3)
    assert {key: (each.complete, each.cost_units < 64_200) for key, each in costs.items()} == {
        plain: (False, True),
        capped: (True, False),
    }
    assert (await q.tree_costs([plain], cap=6))[plain].complete


@pytest.mark.stores("sqlite")
async def test_a_cap_in_dollars_is_changed_in_dollars(q, web):
    run_id = await settled(q, Queuety.workflow("w").max_cost_units(usd(1)).wait_for_signal("go"))
    page = await send(web, f"/runs/{run_id}", "limits", max_cost_units="2.5", max_transitions="7")
    assert "Cost $0.00 of $2.50 Transitions 0 of 7" in page
