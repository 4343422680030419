"""A fake model in a process of its own. It speaks lines over TCP, so that no SDK's cost hides the runtime's."""

import asyncio
import time
from collections import defaultdict

LATENCY = 1.0
TOKENS = 20
TENANTS = 50
_PAUSE = 0.05
_AT_A_TIME = 4


async def _answer(reader, writer):
    await reader.readline()
    await asyncio.sleep(LATENCY)
    for _ in range(TOKENS // _AT_A_TIME):
        writer.write(b"word\n" * _AT_A_TIME)
        await asyncio.sleep(_PAUSE)
    writer.close()


async def serve(ports):
    server = await asyncio.start_server(_answer, "127.0.0.1", 0, backlog=4096)
    ports.put(server.sockets[0].getsockname()[1])
    await server.serve_forever()


class Witness:
    """What the agents' steps use to reach the model, and to tell the benchmark how far they are."""

    def __init__(self, port):
        self._port = port
        self.first_token = {}
        self.wants_approval = defaultdict(asyncio.Event)

    async def stream(self, agent):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(b"prompt\n")
            async for token in reader:
                self.first_token.setdefault(agent, time.perf_counter())
                yield token.decode()
        finally:
            writer.close()
