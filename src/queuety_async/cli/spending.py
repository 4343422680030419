"""`queuety budget` and `queuety usage`."""

from __future__ import annotations

import csv
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import output, parameters
from queuety_async.cli.commands import Exit, Problem, command, group, report_removal

if TYPE_CHECKING:
    from queuety_async import BudgetInfo, Queuety

_FIGURES = ("cost_units", "metered", "estimated", "declared", "input_tokens", "output_tokens", "requests")

_name = click.argument("name")


def _amount(text: str) -> int:
    from queuety_async import usd

    if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?usd", text, re.IGNORECASE):
        return usd(found[1])
    if not re.fullmatch("[0-9]+", text):
        raise click.BadParameter(f"{text!r} is not an amount. Give cost units, as in 500, or dollars, as in 2.50usd.")
    return int(text)


def _print_budgets(budgets: Sequence[BudgetInfo]) -> None:
    def figures(each: BudgetInfo) -> list[Any]:
        units = (each.limit, each.spent, each.reserved, each.remaining)
        return [f"${Decimal(amount) / 10**6:,f}" if each.in_usd else amount for amount in units]

    headings = ("name", "limit", "spent", "reserved", "remaining", "per", "resets at", "on empty")
    rows = ([each.name, *figures(each), each.per, each.resets_at, each.on_empty] for each in budgets)
    output.table(headings, rows, "No budgets.")


async def _show(q: Queuety, name: str) -> None:
    if (budget := await q.budgets.get(name)) is None:
        raise Problem(f"There is no budget {name!r}.", Exit.NOT_FOUND)
    output.show(budget, lambda found: _print_budgets([found]))


@command("list")
@click.argument("prefix", default="")
async def budget_list(q: Queuety, prefix: str) -> None:
    """List the budgets and patterns."""
    output.show(await q.budgets.list(prefix=prefix), _print_budgets)


@command("get")
@_name
async def budget_get(q: Queuety, name: str) -> None:
    """Show what a budget has left."""
    await _show(q, name)


@command("set")
@_name
@click.argument("amount", type=_amount)
@click.option("--per", type=click.Choice(["hour", "day", "week", "month"]), help="Default: a prepaid balance.")
@click.option("--timezone", default="UTC", show_default=True)
@click.option("--on-empty", type=click.Choice(["fail", "wait"]), default="fail", show_default=True)
async def budget_set(q: Queuety, name: str, amount: int, **options: Any) -> None:
    """Create or replace a budget, or a pattern such as 'tenant:*'.

    AMOUNT is cost units, as in 500, or dollars, as in 2.50usd.
    """
    await q.budgets.set(name, amount, **options)
    await _show(q, name)


@command("add")
@_name
@click.argument("amount", type=_amount)
@click.option("--key", help="An idempotency key: repeating it adds nothing.")
async def budget_add(q: Queuety, name: str, amount: int, key: str | None) -> None:
    """Top up a budget."""
    await q.budgets.add(name, amount, idempotency_key=key)
    await _show(q, name)


@command("remove")
@_name
async def budget_remove(q: Queuety, name: str) -> None:
    """Remove a budget or a pattern. Its usage stays."""
    report_removal("budget", name, await q.budgets.remove(name))


def _inert(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * bool(re.match(r"\s*[-=+@]", value)) + output.printable(value)


@command("usage")
@click.option("--budget", metavar="NAME", help="Only what was drawn on this budget.")
@click.option("--since", type=parameters.moment, metavar="DATE")
@click.option("--until", type=parameters.moment, metavar="DATE", help="Up to, but not including.")
@click.option("--by", multiple=True, type=click.Choice(["day", "budget", "model", "workflow"]), help="Repeatable.")
@click.option("--timezone", default="UTC", show_default=True, help="That of the dates and days.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
async def usage(q: Queuety, as_csv: bool, **options: Any) -> None:
    """Show what has been spent."""
    rows, fields = await q.usage(**options), [*dict.fromkeys(options["by"]), *_FIGURES]
    if as_csv:
        cells = ([_inert(getattr(row, field)) for field in fields] for row in rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([fields, *cells])
    else:
        output.show(rows, lambda found: output.listing(found, fields, "Nothing has been spent."))


budget = group(
    "budget", "Set and top up named budgets.", budget_list, budget_get, budget_set, budget_add, budget_remove
)
