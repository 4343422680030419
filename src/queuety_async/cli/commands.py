"""What every command shares: `--db` and `--json`, a started client, and errors turned into exit codes."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Final, TypeVar

import click

from queuety_async.cli.output import JSON_WANTED, done, note, printable
from queuety_async.cli.parameters import Keyed

if TYPE_CHECKING:
    from queuety_async import Queuety

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_DATABASE: Final = "queuety.db"
_DATABASE = "queuety.database"


class Exit(IntEnum):
    REFUSED = 1
    USAGE = 2
    NOT_FOUND = 3
    DATABASE = 4
    TIMEOUT = 5
    INTERRUPTED = 130


class Problem(click.ClickException):
    """Ends the command with one line on standard error."""

    def __init__(self, message: str, code: int = Exit.REFUSED) -> None:
        super().__init__(printable(message))
        self.exit_code = int(code)  # type: ignore[misc]


def _remember(key: str) -> Callable[[click.Context, click.Parameter, Any], None]:
    # `meta` is shared by the nested contexts, so an option counts wherever it stands.
    def callback(context: click.Context, _: click.Parameter, value: Any) -> None:
        if value not in (None, False):
            context.meta[key] = value

    return callback


database_option = click.option(
    "--db",
    metavar="PATH|URL",
    expose_value=False,
    callback=_remember(_DATABASE),
    help=f"The database. Default: $QUEUETY_DATABASE, else {DEFAULT_DATABASE}.",
)
_json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_remember(JSON_WANTED), help="Print data as JSON."
)


def shared_options(function: F) -> F:
    return database_option(_json_option(function))


def chosen_database() -> str | None:
    chosen: str | None = click.get_current_context().meta.get(_DATABASE, os.environ.get("QUEUETY_DATABASE") or None)
    return chosen


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turn what a user can cause into a `Problem`. Anything else is a bug, and keeps its traceback."""
    from queuety_async import (
        DamagedData,
        IncompatibleDatabase,
        InvalidPayload,
        QueuetyError,
        ScheduleNotFound,
        StoreUnavailable,
        UnknownBudget,
        WorkflowNotFound,
    )

    codes: dict[type[Exception], Exit] = {
        WorkflowNotFound: Exit.NOT_FOUND,
        ScheduleNotFound: Exit.NOT_FOUND,
        UnknownBudget: Exit.NOT_FOUND,
        IncompatibleDatabase: Exit.DATABASE,
        DamagedData: Exit.DATABASE,
        StoreUnavailable: Exit.DATABASE,
        TimeoutError: Exit.TIMEOUT,
        InvalidPayload: Exit.USAGE,
        QueuetyError: Exit.REFUSED,
        ValueError: Exit.USAGE,
        TypeError: Exit.USAGE,
        OSError: Exit.REFUSED,
    }
    try:
        yield
    except BrokenPipeError:
        raise  # As in `queuety ... | head`, which click ends quietly.
    except KeyboardInterrupt:
        raise click.exceptions.Exit(Exit.INTERRUPTED) from None
    except tuple(codes) as error:
        raise Problem(str(error), next(code for kind, code in codes.items() if isinstance(error, kind))) from None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def _showing_migration() -> Iterator[None]:
    """Opening a database of an earlier format can take minutes."""
    log, notes = logging.getLogger("queuety_async.migration"), _Notes()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        yield
    finally:
        log.removeHandler(notes)
        log.setLevel(level)


async def _looked_up(q: Queuety, value: Any) -> Any:
    if not isinstance(value, Keyed):
        return value
    if (run := await q.find(value.key)) is None:
        raise Problem(f"No run has the key {value.key!r}.", Exit.NOT_FOUND)
    return run.id


def command(name: str, *, create: bool = False) -> Callable[[Callable[..., Awaitable[None]]], click.Command]:
    """Make a command of `async def function(q, **parameters)`, where `q` is a started client."""

    def decorate(function: Callable[..., Awaitable[None]]) -> click.Command:
        async def connected(parameters: dict[str, Any]) -> None:
            from queuety_async import Queuety

            chosen = chosen_database()
            async with Queuety(DEFAULT_DATABASE if chosen is None else chosen, worker=False, create=create) as q:
                await function(q, **{name: await _looked_up(q, value) for name, value in parameters.items()})

        @functools.wraps(function)
        def callback(**parameters: Any) -> None:
            import asyncio

            with reporting(), _showing_migration():
                asyncio.run(connected(parameters))

        return shared_options(click.command(name)(callback))

    return decorate


def group(name: str, help: str, *commands: click.Command) -> click.Group:
    return shared_options(click.Group(name, commands, help=help))


def report_removal(kind: str, name: str, existed: bool) -> None:
    if not existed:
        raise Problem(f"There is no {kind} {name!r}.", Exit.NOT_FOUND)
    done(f"Removed {kind} {name!r}.", name=name)
