"""LangGraph's StateGraph with its own checkpointers, saving each step before the next begins."""

import asyncio
import operator
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from . import is_postgres


class Counter(TypedDict):
    n: int
    text: str


class Items(TypedDict):
    items: list[int]
    total: Annotated[int, operator.add]


def add_one(state):
    return {"n": state["n"] + 1}


def add_one_to_item(item):
    return {"total": item + 1}


def wait(state):
    return {"n": interrupt("go")}


def as_coroutine(function):
    async def coroutine(state):
        return function(state)

    return coroutine


class Workflows:
    def __init__(self, saver, *, threads):
        self.threads = threads
        node = (lambda function: function) if threads else as_coroutine

        def sequence(functions):
            nodes = [(f"step_{index}", node(function)) for index, function in enumerate(functions)]
            return StateGraph(Counter).add_sequence(nodes).add_edge(START, "step_0").compile(saver)

        self.chain_of = cache(lambda steps: sequence([add_one] * steps))
        self.gate = sequence([wait, add_one])
        self.fan = (
            StateGraph(Items)
            .add_node("add", node(add_one_to_item))
            .add_conditional_edges(START, node(lambda state: [Send("add", item) for item in state["items"]]))
            .compile(saver)
        )

    async def invoke(self, graph, value, run=None):
        config = {"configurable": {"thread_id": run or uuid.uuid4().hex}}
        if self.threads:
            config["max_concurrency"] = self.threads  # The size of the pool that each run makes for its nodes.
            return await asyncio.to_thread(graph.invoke, value, config, durability="sync")
        return await graph.ainvoke(value, config, durability="sync")

    async def chain(self, steps, text):
        state = await self.invoke(self.chain_of(steps), {"n": 0, "text": text})
        return state["n"], len(state["text"])

    async def fan_out(self, items):
        return (await self.invoke(self.fan, {"items": items}))["total"]

    async def park(self):
        run = uuid.uuid4().hex
        await self.invoke(self.gate, {"n": 0}, run)
        return run

    async def signal(self, run, number):
        return (await self.invoke(self.gate, Command(resume=number), run))["n"]


@asynccontextmanager
async def workflows(database, threads=0, pool=0):
    """`invoke` in a pool of `threads`, or `ainvoke` if that is 0. With no `pool`, runs share one connection."""
    postgres = is_postgres(database)
    if threads:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
        with (PostgresSaver if postgres else SqliteSaver).from_conn_string(database) as saver:
            saver.setup()
            yield Workflows(saver, threads=threads)
        return
    async with AsyncExitStack() as stack:
        if pool:
            options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
            connections = AsyncConnectionPool(database, min_size=pool, kwargs=options, open=False)
            saver = AsyncPostgresSaver(await stack.enter_async_context(connections))
            await connections.wait()
        else:
            kind = AsyncPostgresSaver if postgres else AsyncSqliteSaver
            saver = await stack.enter_async_context(kind.from_conn_string(database))
        await saver.setup()
        yield Workflows(saver, threads=0)
