"""The part of the engine that handlers and services use. It knows nothing of them."""

from __future__ import annotations

import asyncio
import math
import os
import uuid
from typing import Any

import anyio

from queuety_async.runtime.asking import Askers
from queuety_async.runtime.settings import Settings
from queuety_async.runtime.slots import SlotPool
from queuety_async.store.cache import Cache
from queuety_async.store.interface import Store
from queuety_async.store.queries import Loader
from queuety_async.store.writer import Host, Writer


class Process:
    def __init__(self, settings: Settings, store: Store, owner: Any, host: Host) -> None:
        self.settings = settings
        self.store = store
        self.owner = owner
        """The `Queuety` that started it."""
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.worker = uuid.uuid4().hex[:12]
        self.reader = Loader(store.read, store.keys)
        self.cache = Cache(store, worker=settings.worker)
        self.writer = Writer(store, self.cache, host, settings.identity)
        self.slots = SlotPool(settings.concurrency, self.writer)
        # Our own limiter, because anyio's default one also serves the host's sync endpoints. Slots bound the use.
        self.threads = anyio.CapacityLimiter(math.inf)
        self.askers = Askers()
        self.closed = False
