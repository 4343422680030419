"""Django in workers: its settings and apps, and database connections that are looked after as a request's are."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import django
from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django import db
from django.apps import apps
from django.utils.module_loading import autodiscover_modules


class DjangoMiddleware:
    """For `Queuety(middleware=[...])`. Making one sets Django up, and imports each installed app's `tasks` module.

    `settings` is the default for `DJANGO_SETTINGS_MODULE`, and `modules` are the names to look for in the apps.
    """

    def __init__(self, settings: str | None = None, *, modules: Sequence[str] = ("tasks",)) -> None:
        if isinstance(modules, str):
            raise TypeError(f"modules is a list of names, as in modules=[{modules!r}].")
        if settings:
            os.environ.setdefault("DJANGO_SETTINGS_MODULE", settings)
        if not apps.loading:  # It stays true once Django is set up.
            django.setup()
        if apps.ready:
            autodiscover_modules(*modules)

    async def __call__(self, ctx: object, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """As for an ASGI request, the async ORM gets a thread and so a connection for this attempt alone."""
        scope: Any = ThreadSensitiveContext
        async with scope() as attempt:
            try:
                return await call_next()
            finally:
                # Taken from the block, which would wait for a query that a timeout has given up on.
                if thread := SyncToAsync.context_to_thread_executor.pop(attempt, None):
                    thread.submit(db.connections.close_all)
                    thread.shutdown(wait=False)

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """A thread or a child process keeps its connections for `CONN_MAX_AGE`, if they still work."""
        if not apps.loading:
            django.setup()
        db.reset_queries()
        for connection in db.connections.all(initialized_only=True):
            if connection.connection is not None and not connection.is_usable():
                connection.close()
        db.close_old_connections()
        try:
            yield
        finally:
            db.close_old_connections()
