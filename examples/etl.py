"""An ETL over 50,000 rows, of which 1% are bad. Each row commits on its own, and the good ones all finish."""

import asyncio
import logging
import tempfile
from pathlib import Path

from queuety_async import NonRetryable, Queuety, handler

ROWS = 50_000


@handler
async def extract(state):
    return {"rows": [f"{n},{'n/a' if n % 100 == 99 else n % 7}" for n in range(state["count"])]}


@handler
async def load(state, row, ctx):
    key, amount = row.split(",")
    if not amount.isdigit():
        raise NonRetryable(f"The amount {amount!r} is not a number.")
    ctx.deps[int(key)] = int(amount)  # An upsert, so that a row repeated after a crash does no harm.
    return int(amount)


@handler
async def summarize(state, aggregate):
    # Writing to the fan-out's own key keeps this summary in state instead of 50,000 results.
    return {
        "report": {
            "loaded": aggregate["succeeded"],
            "total": sum(result["output"] for result in aggregate["results"]),
            "rejected": [failure["item"] for failure in aggregate["failures"]],
        }
    }


etl = (
    Queuety.workflow("etl")
    .then(extract)
    .for_each("rows", load, "report", mode="settled", max_failures=ROWS // 50, reducer=summarize)
    .prune_state_after(1)
)


async def main(database: Path) -> None:
    warehouse: dict[int, int] = {}
    async with Queuety(database, deps=warehouse) as q:
        state = await q.result(await etl.dispatch({"count": ROWS}))
    report = state["report"]
    print(
        f"Loaded {report['loaded']:,} rows and rejected {len(report['rejected'])}, such as {report['rejected'][0]!r}."
    )
    assert report["loaded"] == len(warehouse) == 49_500
    assert report["rejected"] == [f"{n},n/a" for n in range(99, ROWS, 100)]
    assert report["total"] == sum(warehouse.values())
    assert "rows" not in state


if __name__ == "__main__":
    logging.getLogger("queuety_async").setLevel(logging.ERROR)  # Each failed attempt is a warning.
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory) / "etl.db"))
