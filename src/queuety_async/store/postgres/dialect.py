"""Shared SQL as PostgreSQL takes it.

Every `queuety_*` name is given its schema, because a pooler keeps no `search_path`. Lists of numbers travel as
array literals: they encode faster than the driver's arrays, which also cost each connection a catalogue query.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final

from pydantic_core import to_json

TYPES: Final = {"text": 'text COLLATE "C"', "int": "int8", "float": "float8", "bytes": "bytea", "index_only": ""}
TYPES.update(find="strpos", char="chr")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def numbers(values: Iterable[float | None]) -> str:
    return f"{{{to_json(values).decode()[1:-1]}}}"


def _pairs(pairs: Mapping[int, int]) -> list[str]:
    return [numbers([*pairs]), numbers([*pairs.values()])]


# The subqueries hide a list's length from the planner, which for a long one would rather read the whole table.
_MACROS: Final[dict[str, tuple[str, Callable[[Any], Any]]]] = {
    "IN_INTS": ("= ANY((SELECT {0}::text::int8[])::int8[])", numbers),
    "IN_TEXTS": ("= ANY((SELECT {0}::text[])::text[])", list),
    "BYTES": ("{0}::bytea", bytes),
    "PAIRS": (
        "(SELECT * FROM unnest((SELECT ({0}::text[])[1]::int8[]), (SELECT ({0}::text[])[2]::int8[])) pairs(id, n)"
        " LIMIT (SELECT NULL::int8))",
        _pairs,
    ),
}
_MACRO = re.compile(rf"\b({'|'.join(_MACROS)})\(\$(\d+)\)")


@functools.lru_cache(maxsize=512)
def _translate(sql: str, schema: str) -> tuple[str, dict[int, Callable[[Any], Any]]]:
    def qualify(name: re.Match[str]) -> str:
        qualified = f"{identifier(schema)}.{name[2]}"
        return literal(qualified) if name[1] else qualified

    encoders = {int(number) - 1: _MACROS[macro][1] for macro, number in _MACRO.findall(sql)}
    sql = _MACRO.sub(lambda macro: _MACROS[macro[1]][0].format(f"${macro[2]}"), sql)
    return re.sub(r"('?)\b(queuety_\w+)\1", qualify, sql), encoders


def translate(sql: str, schema: str, parameters: Sequence[Any] = ()) -> tuple[str, Sequence[Any]]:
    """The statement for this schema, and its parameters as the driver takes them."""
    text, encoders = _translate(sql, schema)
    if encoders and parameters:
        parameters = [encoders[n](value) if n in encoders else value for n, value in enumerate(parameters)]
    return text, parameters
