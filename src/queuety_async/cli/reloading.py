"""Noticing changed source files, for `queuety work --reload`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from queuety_async.cli.commands import Exit, Problem


@contextlib.contextmanager
def watching(directory: Path, changed: threading.Event) -> Iterator[None]:
    """Set the event whenever a Python file under the directory changes."""
    try:
        import watchfiles
    except ModuleNotFoundError:
        from queuety_async import MissingExtra

        raise Problem(str(MissingExtra("reload")), Exit.USAGE) from None
    stop = threading.Event()

    def watch() -> None:
        for _ in watchfiles.watch(
            directory, watch_filter=watchfiles.PythonFilter(), stop_event=stop, ignore_permission_denied=True
        ):
            changed.set()

    thread = threading.Thread(target=watch, name="queuety-reload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
