"""What runs is the very callable that was given, with all its decorators, or the definition is refused."""

import asyncio
import functools
from decimal import Decimal
from unittest.mock import AsyncMock, Mock, create_autospec

import pytest
from pydantic import BaseModel

from contract.parts import flow, run
from queuety_async import HandlerConflict, handler


class Order(BaseModel):
    n: int


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


async def test_decorator_that_lacks_wraps_cannot_put_two_functions_under_one_name(q):
    def logged(function):
        async def wrapper(state):
            return {**await function(state), "logged": True}

        return wrapper

    async def charge(state):
        return {"ran": "charge"}

    async def refund(state):
        return {"ran": "refund"}

    first = handler(logged(passing(charge)))
    with pytest.raises(HandlerConflict, match=r"charge.*refund.*functools\.wraps"):
        handler(logged(passing(refund)))
    second = handler(name="callables.refund")(logged(refund))
    assert await run(q, first) == await run(q, first.__qualname__) == {"ran": "charge", "logged": True}
    assert await run(q, second) == {"ran": "refund", "logged": True}


def test_decorator_that_registers_its_own_wrapper_cannot_either():
    def job(function):
        @handler
        def wrapper(state):
            return function(state)

        return wrapper

    @job
    def charge(state): ...

    with pytest.raises(HandlerConflict, match=r"functools\.wraps"):

        @job
        def refund(state): ...


async def test_one_function_under_two_decorators_needs_two_names(q):
    def doubling(function):
        @functools.wraps(function)
        def wrapper(state):
            return {"n": function(state)["n"] * 2}

        return wrapper

    def one(state):
        return {"n": 1}

    doubled = handler(doubling(one))
    with pytest.raises(HandlerConflict, match="its own name"):
        handler(passing(one))
    assert await run(q, doubled) == {"n": 2}


async def test_any_callable_with_a_name_is_a_handler(q, subtests):
    @passing
    async def add(amount, order: Order, ctx, *, factor):
        return {"n": (order.n + amount) * factor * ctx.attempt}

    class Adder:
        async def __call__(self, order: Order):
            return {"n": order.n + 1}

        @classmethod
        @passing
        def of_class(cls, order: Order):
            return {"n": order.n + 1}

        @handler
        @staticmethod
        def static(order: Order):
            return {"n": order.n + 1}

    class Decorator:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        async def __call__(self, *args):
            return self.__wrapped__(*args)

    def plain(order: Order):
        return {"n": order.n + 1}

    callables = {
        "partial": functools.partial(add, 1, factor=1),
        "object": Adder(),
        "classmethod": Adder.of_class,
        "decorator object": Decorator(plain),
        "cached": functools.cache(lambda: {"n": 2}),
        "mock": Mock(return_value={"n": 2}),
        "async mock": AsyncMock(return_value={"n": 2}),
        "autospec": create_autospec(plain, return_value={"n": 2}),
    }
    for label, function in callables.items():
        with subtests.test(label):
            assert await run(q, handler(name=f"callables.{label}")(function), {"n": 1}) == {"n": 2}
    assert await run(q, Adder.static, {"n": 1}) == {"n": 2}


async def test_replaced_partial_refuses_to_dispatch(q):
    def greet(who, state): ...

    first, _ = [handler(name="callables.greet")(functools.partial(greet, who)) for who in "ab"]
    with pytest.raises(TypeError, match="not a handler"):
        flow("w").then(functools.partial(greet, "a"))
    with pytest.raises(HandlerConflict, match="its own name"):
        await q.dispatch(first)


async def test_wrapper_is_called_by_its_own_signature(q):
    def unpacking(function):
        @functools.wraps(function)
        async def wrapper(state, ctx):
            return function(state["n"], attempt=ctx.attempt)

        return wrapper

    def injecting(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return asyncio.run(function(*args, **kwargs, db="db"))

        return wrapper

    def renaming(function):
        @functools.wraps(function)
        async def wrapper(state, *args, **kwargs):
            return [chunk async for chunk in function(state, *args, **kwargs)]

        return wrapper

    @handler
    @unpacking
    def unpacked(n: int, *, attempt):
        return {"n": n + attempt}

    @handler
    @injecting
    async def injected(order: Order, ctx, db):
        return {db: order.n + ctx.attempt}

    @handler
    @renaming
    async def collected(order: Order, item: Decimal):
        yield item * order.n

    builder = flow("w").then(unpacked).then(injected).for_each("items", collected, "out")
    state = await run(q, builder, {"n": 1, "items": ["1.5"]})
    assert (state["n"], state["db"], state["out"]["winner"]["output"]) == (2, 3, ["3.0"])


def test_refusal_gives_the_real_cause():
    def generator(state):
        yield

    with pytest.raises(TypeError, match="Nothing fills the method's parameter 'self'"):

        class Service:
            @handler
            def send(self, state): ...

    for function, cause in [
        (classmethod(lambda cls: None), "no class yet"),
        (generator, "none of its body"),
        (functools.partial(generator), "none of its body"),
        (functools.cache(lambda state: None), "A cache cannot"),
    ]:
        with pytest.raises(TypeError, match=cause):
            handler(name="callables.refused")(function)
    with pytest.raises(ValueError, match="partial object has no name"):
        handler(functools.partial(generator))


def test_proxy_above_the_handler_is_not_skipped():
    class Proxy:
        __hash__ = None

        def __init__(self, function):
            self.__wrapped__ = function

        def __eq__(self, other):
            return self.__wrapped__ == other

        def __call__(self, *args):
            raise PermissionError

    @Proxy
    @handler
    def guarded(state): ...

    with pytest.raises(TypeError, match="would run without it"):
        flow("w").then(guarded)
