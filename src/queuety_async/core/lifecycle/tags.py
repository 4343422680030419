"""A run's tags: those of its origin, which include its parent's, and those added since."""

from __future__ import annotations

from collections.abc import Mapping

from queuety_async.core.model.errors import Cause
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.definition.tags import too_many


def check_room(run: Run, tags: Mapping[str, str]) -> None:
    if message := too_many({*run.tags, *tags}):
        raise Failure(run, Cause.INVALID_PAYLOAD, message)


def index(tx: Tx, run: Run, tags: Mapping[str, str]) -> None:
    for name, value in tags.items():
        tx.tags[run.id, name] = value


def add(tx: Tx, run: Run, tags: Mapping[str, str]) -> None:
    """Raises `Failure`, having changed nothing, if they do not fit."""
    check_room(run, tags)
    if changed := dict(tags.items() - run.tags.items()):
        run.added_tags = dict(sorted({**(run.added_tags or {}), **changed}.items()))
        index(tx, run, changed)
