"""Carrying an exchange, which runs on the runtime's loop, to a caller in any task or thread.

A stream is read to its end whether or not the caller keeps up, so one that is dropped holds up no park or retry.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, cast

import anyio
import anyio.to_thread
import httpx2

from queuety_async.integrations.llm.exchange import Exchange, Head

Item = Head | bytes | BaseException | None
"""`None` is the end."""


def _hang_up(response: httpx2.Response) -> None:
    """Closing a socket does not end it while another thread is reading. HTTP/2 shares it, so waits for a chunk."""
    if not response.is_closed and response.http_version == "HTTP/1.1":
        with contextlib.suppress(KeyError, OSError, TypeError):
            socket.socket.shutdown(response.extensions["network_stream"].get_extra_info("socket"), socket.SHUT_RDWR)


class _Relay:
    def __init__(self, exchange: Exchange, loop: asyncio.AbstractEventLoop, put: Callable[[Item], None]) -> None:
        self._exchange, self._loop, self._put = exchange, loop, put
        self._task: asyncio.Task[tuple[Head, bytes]] | None = None
        self._ended = False
        exchange.relay = put

    def _start(self, fetch: Callable[[httpx2.Request], Awaitable[None]]) -> None:
        self._task = self._loop.create_task(self._run(fetch))
        self._task.add_done_callback(self._deliver)

    async def _run(self, fetch: Callable[[httpx2.Request], Awaitable[None]]) -> tuple[Head, bytes]:
        return await self._exchange.run(fetch)

    def _deliver(self, task: asyncio.Task[tuple[Head, bytes]]) -> None:
        try:
            head, rest = task.result()
        except BaseException as error:
            self._put(error)
            return
        for item in (rest, None) if self._exchange.reading.streamed else (head, rest, None):
            self._put(item)

    def _stop(self) -> None:
        """A response that has all but ended is paid for, so it goes on to its commit."""
        if self._task and not self._exchange.reading.ending:
            self._task.cancel()

    def _is_last(self, item: Item) -> bool:
        self._ended = item is None or isinstance(item, BaseException)
        return self._ended

    def _opened(self, item: Item) -> Any:
        if self._is_last(item) and isinstance(item, BaseException):
            raise item
        return item


class SyncRelay(_Relay, httpx2.SyncByteStream):
    def __init__(self, exchange: Exchange, loop: asyncio.AbstractEventLoop) -> None:
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        super().__init__(exchange, loop, self._items.put)

    async def _run(self, fetch: Callable[[httpx2.Request], Awaitable[None]]) -> tuple[Head, bytes]:
        with self._exchange.ctx.parkable():  # The caller's thread waits for nothing else.
            return await self._exchange.run(fetch)

    def open(self, send: Callable[..., httpx2.Response]) -> Head:
        exchange = self._exchange
        opened: list[httpx2.Response] = []

        def read(request: httpx2.Request) -> None:
            with contextlib.closing(send(request, stream=True)) as response:
                opened.append(response)
                exchange.begin(response)
                for chunk in response.iter_bytes():
                    if exchange.abandoned:
                        return
                    exchange.feed(chunk)

        async def fetch(request: httpx2.Request) -> None:
            try:
                # A limiter of its own, since the caller's thread already counts against one.
                await anyio.to_thread.run_sync(read, request, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
            finally:
                for response in opened:
                    _hang_up(response)

        self._loop.call_soon_threadsafe(self._start, fetch)
        head: Head = self._opened(self._items.get())
        return head

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := self._opened(self._items.get())) is not None:
            yield chunk

    def close(self) -> None:
        if self._ended or self._loop.is_closed():
            return
        self._loop.call_soon_threadsafe(self._stop)
        # The garbage collector may close a dropped stream on the loop's own thread, which must not wait.
        while not asyncio._get_running_loop() and self._loop.is_running() and not self._is_last(self._items.get()):
            pass


class AsyncRelay(_Relay, httpx2.AsyncByteStream):
    def __init__(self, exchange: Exchange, loop: asyncio.AbstractEventLoop) -> None:
        self._items: asyncio.Queue[Item] = asyncio.Queue()
        self._here = asyncio.get_running_loop()
        super().__init__(exchange, loop, functools.partial(self._on, self._here, self._items.put_nowait))

    @staticmethod
    def _on(loop: asyncio.AbstractEventLoop, call: Callable[..., None], *args: Any) -> None:
        if asyncio._get_running_loop() is loop:
            call(*args)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(call, *args)

    async def open(self, send: Callable[..., Awaitable[httpx2.Response]]) -> Head:
        exchange = self._exchange

        async def read(request: httpx2.Request) -> None:
            async with contextlib.aclosing(await send(request, stream=True)) as response:
                exchange.begin(response)
                async for chunk in response.aiter_bytes():
                    exchange.feed(chunk)

        async def read_here(request: httpx2.Request) -> None:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(read(request), self._here))

        if self._here is self._loop and not exchange.is_stream:
            head, body = await exchange.run(read)
            self._put(body)
            self._put(None)
            return head
        self._on(self._loop, self._start, read if self._here is self._loop else read_here)
        # The exchange may wait for a budget, and nothing else fills this queue.
        with exchange.ctx.parkable() if self._here is self._loop else contextlib.nullcontext():
            return cast(Head, await self._next())

    async def _next(self) -> Any:
        try:
            item = await self._items.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        return self._opened(item)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._next()) is not None:
            yield chunk

    async def aclose(self) -> None:
        if not self._ended:
            self._ended = True
            self._on(self._loop, self._stop)
            while not self._is_last(await self._items.get()):
                pass
