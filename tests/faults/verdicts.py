"""How a check says that a guarantee did not hold."""

import json
import zlib


class Broken(AssertionError):
    """A guarantee did not hold."""


def require(holds, message):
    if not holds:
        raise Broken(message)


def expect(found, wanted, what):
    require(found == wanted, f"{what}: {found!r} instead of {wanted!r}")


async def refused(error, call, what):
    try:
        await call
    except error:
        return
    raise Broken(f"{what} was not refused with {error.__name__}")


def digest(state):
    return zlib.crc32(json.dumps({key: state[key] for key in state if key[:1] != "_"}, sort_keys=True).encode())
