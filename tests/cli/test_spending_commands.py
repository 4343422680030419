"""`queuety budget` and `queuety usage`."""

import csv

from queuety_async import Context, task


@task(name="=cmd|'/c calc'!A1")
async def spend() -> None:
    await Context.current().charge(1500, model="@SUM(A1)", input_tokens=7)


async def test_budgets_are_set_topped_up_and_removed(q, queuety):
    assert "$2.5" in (await queuety("budget", "set", "tenant:*", "2.50usd", "--per", "month")).stdout
    for _ in range(2):
        added = await queuety.json("budget", "add", "tenant:acme", "1usd", "--key", "invoice-1")
    assert (added["limit"], added["in_usd"]) == (3_500_000, True)
    assert [each["name"] for each in await queuety.json("budget", "list")] == ["tenant:*", "tenant:acme"]
    await queuety("budget", "set", "x", "2.50", code=2)
    await queuety("budget", "remove", "tenant:*")
    for verb in (["get"], ["remove"], ["add", "5"]):
        await queuety("budget", verb[0], "tenant:acme", *verb[1:], code=3)


async def test_names_in_a_csv_stay_text(q, queuety):
    await q.budgets.set("-2+3", 2000)
    await (await spend.options(budgets=["-2+3"]).dispatch()).result()
    by = ("--by", "budget", "--by", "model", "--by", "workflow")
    (row,) = csv.DictReader((await queuety("usage", *by, "--since", "2020-01-01", "--csv")).stdout.splitlines())
    assert (row["budget"], row["model"], row["workflow"][:3]) == ("'-2+3", "'@SUM(A1)", "'=c")
    assert (row["cost_units"], row["input_tokens"], row["requests"]) == ("1500", "7", "1")
    assert (await queuety.json("usage", "--until", "2020-01-01T00:00Z"))[0]["cost_units"] == 0
    assert "1500" in (await queuety("usage", "--by", "day")).stdout
