"""Several real runtimes over generated workflows, with faults at commit boundaries. A seed replays exactly.

From the `tests` folder: `python -m faults.simulation --seeds 10000`, or `--first 17 --seeds 1 --verbose`.
"""

import asyncio
import contextlib
import gc
import logging
import sys
import time
import warnings
from collections import Counter
from unittest import mock

import click

from faults import internals, planted
from faults.audit import nothing_unexplained_was_reported
from faults.logs import Reporter, report_warnings
from faults.stories import STORIES
from faults.virtual import VirtualLoop
from faults.world import World


@contextlib.contextmanager
def _reporting(note):
    """What only a finaliser reports, such as an exception that nobody retrieved, counts too."""
    logger = logging.getLogger("queuety_async")
    with (
        warnings.catch_warnings(),
        mock.patch.multiple(logger, handlers=[Reporter(note)], propagate=False),
        mock.patch.object(sys, "unraisablehook"),
    ):
        level = logger.level
        logger.setLevel(logging.WARNING)
        gc.collect(1)
        gc.freeze()  # So that collecting looks only at what this seed made.
        report_warnings(note)
        try:
            yield
        finally:
            gc.collect()
            gc.unfreeze()
            logger.setLevel(level)


def story_of(seed):
    """Even seeds are random traffic alone. Odd ones take turns at the stories."""
    return [*STORIES][seed // 2 % len(STORIES)] if seed % 2 else None


def simulate(seed, inspect=None, story=None):
    """Raise if the seed breaks a guarantee, else return what it covered. `inspect(world)` sees the end."""
    story = story or story_of(seed)
    world, loop = World(seed, STORIES.get(story)), VirtualLoop()
    loop.set_exception_handler(lambda _, context: world.note("warned", None, repr(context)))
    try:
        with (
            _reporting(world.note),
            internals.determined(loop, world.random, world.squeezes),
            mock.patch("anyio.to_thread.run_sync", loop.run_in_thread),
            mock.patch("httpx.AsyncHTTPTransport.handle_async_request", world.receiver.answer),
            asyncio.Runner(loop_factory=lambda: loop) as runner,
        ):
            try:
                covered = runner.run(world.run())
            finally:
                if inspect:
                    inspect(world)
                runner.run(world.close())
        nothing_unexplained_was_reported(world.notes)
    except Exception as error:
        choice = f" --story {story}" if story else ""
        error.add_note(f"Replay: python -m faults.simulation --first {seed} --seeds 1{choice} --verbose")
        raise
    finally:
        world.database.cursor.connection.close()
    return covered


def _dump(world):
    for sql in ("id, status, head FROM queuety_runs", "* FROM queuety_lanes", "* FROM queuety_journal ORDER BY rowid"):
        for row in world.database.cursor.execute(f"SELECT {sql}"):
            click.echo(row)
    for line in world.notes:
        click.echo(line)


@click.command(help=__doc__)
@click.option("--seeds", default=1000, help="How many seeds to run.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--verbose", is_flag=True, help="Print the rows and what handlers saw.")
@click.option("--story", type=click.Choice(STORIES), help="Tell this story in every seed.")
@planted.option
def main(seeds, first, verbose, story, plant):
    covered, failures, began = Counter(), 0, time.process_time()
    for seed in range(first, first + seeds):
        try:
            with planted.planted(plant):
                covered += simulate(seed, _dump if verbose else None, story)
        except Exception as error:
            if verbose:
                raise
            failures += 1
            click.echo(f"seed {seed} ({story or story_of(seed) or 'traffic'}): {error!r:.400}")
    click.echo(", ".join(f"{name}: {count}" for name, count in sorted(covered.items())))
    click.echo(f"{seeds} seeds, {failures} failed, {(time.process_time() - began) / seeds * 1000:.0f} ms of CPU each")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
