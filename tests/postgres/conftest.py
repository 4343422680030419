import asyncio
import contextlib
from urllib.parse import urlsplit

import asyncpg
import pytest


class Proxy:
    """A loopback relay to the test server that can break a connection at a chosen message, or go silent."""

    def __init__(self, url):
        self._url = urlsplit(url)
        self._tasks = set()
        self._trap = None
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.sprung = asyncio.Event()
        self.deliver = asyncio.Event()
        self.delivered = asyncio.Event()
        self.sent = []

    async def start(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._url._replace(netloc=f"{self._url.username}@127.0.0.1:{port}").geturl()

    def cut(self, marker, when):
        """Break the client's connection at the next message that holds `marker`.

        The server gets that message "never", "first", or "late": once `deliver` is set.
        """
        self._trap = (marker, when)

    def refuse_new(self):
        self._server.close()

    async def _relay(self, client_in, client_out):
        self._tasks.add(asyncio.current_task())
        with contextlib.closing(client_out), contextlib.suppress(OSError, asyncio.CancelledError):
            server_in, server_out = await asyncio.open_connection(self._url.hostname, self._url.port)
            with contextlib.closing(server_out):
                answers = asyncio.create_task(self._answer(server_in, client_out))
                self._tasks.add(answers)
                while data := await client_in.read(2**20):
                    await self.flowing.wait()
                    self.sent.append(data)
                    if self._trap and self._trap[0] in data:
                        when, self._trap = self._trap[1], None
                        answers.cancel()
                        await asyncio.wait([answers])
                        return await self._spring(when, data, client_out, server_in, server_out)
                    server_out.write(data)

    async def _spring(self, when, data, client_out, server_in, server_out):
        self.sprung.set()
        if when == "late":
            client_out.close()
            await self.deliver.wait()
        if when != "never":
            server_out.write(data)
            await server_in.readuntil(b"Z\0\0\0\5")  # Ready for the next query.
            self.delivered.set()

    async def _answer(self, server_in, client_out):
        with contextlib.suppress(OSError):
            while data := await server_in.read(2**20):
                await self.flowing.wait()
                client_out.write(data)
        client_out.close()

    async def close(self):
        self.refuse_new()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


@pytest.fixture
async def proxy(database):
    proxy = Proxy(database)
    await proxy.start()
    yield proxy
    await proxy.close()


@pytest.fixture
def schema(database):
    return database.partition("schema=")[2]


@pytest.fixture
async def connect(database):
    """Makes connections of the user's own, to the same server or pooler."""
    made = []

    async def connect():
        made.append(await asyncpg.connect(database.partition("?")[0], statement_cache_size=0))
        return made[-1]

    yield connect
    for connection in made:
        connection.terminate()


@pytest.fixture
def until(cluster):
    """Waits for a query to answer true."""

    async def until(query):
        async with asyncio.timeout(30):
            while await asyncio.to_thread(cluster.sql, query) != "t":
                await asyncio.sleep(0.02)

    return until
