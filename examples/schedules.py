"""A weekday report at 06:30 in Berlin, through a clock change and three days of downtime.

A service uses `Queuety`; `MemoryQueuety` is the same engine with a clock that this program can move.
Run it with `python examples/schedules.py`.
"""

import asyncio
import tempfile
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from queuety_async import Context, handler
from queuety_async.testing import MemoryQueuety

BERLIN = ZoneInfo("Europe/Berlin")
reports: list[str] = []


@handler
async def report(ctx: Context) -> None:
    assert ctx.scheduled_at
    reports.append(f"{ctx.scheduled_at.astimezone(BERLIN):%Y-%m-%d %H:%M %Z}")


async def serve(database: Path, since: datetime, days: int) -> None:
    async with MemoryQueuety(database, now=since) as q:
        # Safe at every start: a schedule whose timing is unchanged keeps its place.
        await q.schedules.add("report", report, cron="30 6 * * MON-FRI", timezone=BERLIN, overlap="skip")
        await q.advance(days=days)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder) / "schedules.db"
        await serve(database, datetime(2030, 3, 29, tzinfo=BERLIN), days=4)
        await serve(database, datetime(2030, 4, 4, 12, tzinfo=BERLIN), days=1)
    print(*reports, sep="\n")
    assert reports == [
        "2030-03-29 06:30 CET",
        "2030-04-01 06:30 CEST",
        "2030-04-04 06:30 CEST",  # Of the three that were missed, only the latest.
        "2030-04-05 06:30 CEST",
    ]


if __name__ == "__main__":
    asyncio.run(main())
