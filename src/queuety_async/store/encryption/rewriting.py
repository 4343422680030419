"""Rewriting stored rows with the writing key, a page to a transaction.

A row means the same afterwards, so its version stays and no process has to load it again. Each value is replaced only
if it still begins as it did. Whatever wrote it in between used a new nonce, and has left nothing to rewrite.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import accumulate, count
from typing import Any, Final

from queuety_async.core.model import hidden
from queuety_async.store import schema
from queuety_async.store.encryption import rows
from queuety_async.store.encryption.rows import Table
from queuety_async.store.interface import Row, Store
from queuety_async.values.keyring import LABEL, Keyring, is_encrypted

log = logging.getLogger("queuety_async")

_PAGE = 200
_PAGE_BYTES = 1_000_000
"""A page ends with the row that takes it past this."""
_BEGINNING = LABEL + 16
_PARAMETER: Final[dict[type, str]] = {int: "CAST(${} AS BIGINT)", str: "CAST(${} AS TEXT)", bytes: "BYTES(${})"}
_UNDER_THIS_FORMAT = f"NOT EXISTS ({schema.OUTDATED})"

_EXTENT: Final = "SELECT count(*), coalesce(max(id), 0) FROM queuety_runs"
_IDS: Final = f"SELECT id FROM queuety_runs WHERE id > $1 AND id <= $2 ORDER BY id LIMIT {_PAGE}"
_NAMES: Final = f"SELECT name FROM queuety_records WHERE name > $1 AND name < $2 ORDER BY name LIMIT {_PAGE}"
_PLAIN_DEFINITIONS: Final = f"""
    SELECT hash, body FROM queuety_definitions WHERE hash IN (
        SELECT definition FROM queuety_runs WHERE id >= $1 AND id <= $2 AND definition < '{hidden.MARK}')"""
_COPY_DEFINITIONS: Final = f"""
    INSERT INTO queuety_definitions SELECT column1, CAST($1 AS DOUBLE PRECISION), column2 FROM ({{rows}}) v
    WHERE {_UNDER_THIS_FORMAT} ON CONFLICT (hash) DO UPDATE SET used_at = excluded.used_at"""
_RENAME_DEFINITIONS: Final = f"""
    UPDATE queuety_runs SET definition = v.column2 FROM ({{rows}}) v
    WHERE id >= $1 AND id <= $2 AND definition = v.column1 AND {_UNDER_THIS_FORMAT}"""
_DROP_PLAIN_DEFINITIONS: Final = f"""
    DELETE FROM queuety_definitions WHERE {_UNDER_THIS_FORMAT}
    AND hash IN (SELECT hash FROM queuety_definitions WHERE hash < '{hidden.MARK}' LIMIT {_PAGE}) RETURNING 1"""


async def extent(store: Store) -> Row:
    """How many runs there are, and the highest id."""
    return (await store.read(_EXTENT))[0]


async def run_ids(store: Store, after: int, last: int) -> list[int]:
    return [row[0] for row in await store.read(_IDS, after, last)]


async def record_names(store: Store, after: str, before: str) -> list[str]:
    return [row[0] for row in await store.read(_NAMES, after, before)]


def _values(page: Sequence[Row], first: int = 1) -> tuple[str, list[Any]]:
    """A table of these rows, and its parameters."""
    number = count(first)
    lines = [", ".join(_PARAMETER[type(value)].format(next(number)) for value in row) for row in page]
    return f"VALUES ({'), ('.join(lines)})", [value for row in page for value in row]


def _again(keys: Keyring, encrypt: Callable[[str, str], str], table: Table, row: Row) -> Row | None:
    """The row's key, how its texts begin, and its new values. What is damaged stays damaged, under the new key."""
    key, stored = row[: len(table.key)], row[len(table.key) :]
    if [*map(type, row)] != [*table.key.values(), *[str] * len(table.texts), *[bytes] * bool(table.blob)]:
        log.warning("The row %r of %s is damaged, and was not encrypted.", key, table.name)
        return None
    places = [table.place(column, key) for column in table.texts]
    new: list[Any] = [encrypt(keys.decrypt(text, at), at) for text, at in zip(stored, places, strict=False)]
    if table.blob:
        at = table.place(table.blob, key)
        plain = keys.decrypt_bytes(stored[0][:LABEL], stored[-1], at) if is_encrypted(stored[0]) else stored[-1]
        new.append(stored[-1] if plain is None else keys.encrypt_bytes(plain, at))
    return *key, *(text[:_BEGINNING] for text in stored[: len(table.texts)]), *new


async def _replace(store: Store, table: Table, page: Sequence[Row]) -> None:
    given = (f"v.column{number}" for number in count(1))
    same = " AND ".join(f"{column} = {next(given)}" for column in table.key)
    unchanged = {text: f"substr({text}, 1, {_BEGINNING}) = {next(given)}" for text in table.texts}
    # Column by column, or a run that steps faster than this would never have its origin rewritten.
    changes = ", ".join(
        f"{column} = CASE WHEN {unchanged.get(column, unchanged[table.texts[0]])} THEN {next(given)} ELSE {column} END"
        for column in table.columns
    )
    values, parameters = _values(page)
    await store.execute(
        f"UPDATE {table.name} SET {changes} FROM ({values}) v WHERE {same} AND {_UNDER_THIS_FORMAT}", *parameters
    )


async def rewrite(store: Store, table: Table, after: Row, last: int | str) -> AsyncIterator[list[Any]]:
    """Rewrite the rows after a key, up to a value of the first column. Yields that column of each page."""
    keys, key = store.keys, ", ".join(table.key)
    bound = ", ".join(f"${number}" for number, _ in enumerate(table.key, 4))
    chosen = f"({key}) > ({bound}) AND {next(iter(table.key))} <= $3 AND {table.condition}"
    stale = " OR ".join(f"substr({text}, 1, {LABEL}) <> $1" for text in table.texts)
    rest = f"FROM {table.name} WHERE {chosen} AND ({stale}) ORDER BY {key} LIMIT $2"
    size = " + ".join(f"length({column})" for column in table.columns)
    most = _PAGE
    while sizes := await store.read(f"SELECT {size} {rest}", keys.label, most, last, *after):
        fitting = sum(before < _PAGE_BYTES for before in accumulate((row[0] for row in sizes[:-1]), initial=0))
        most = min(2 * fitting, _PAGE)  # Among large rows, this keeps from measuring many more than fit.
        found = await store.read(f"SELECT {key}, {', '.join(table.columns)} {rest}", keys.label, fitting, last, *after)
        encrypt = keys.encrypter()
        if page := [new for row in found if (new := _again(keys, encrypt, table, tuple(row)))]:
            await _replace(store, table, page)
        if found:
            after = tuple(found[-1])[: len(table.key)]
        yield [row[0] for row in page]


async def hide_definitions(store: Store, secret: str, first: int, last: int) -> None:
    """Give the runs with these ids encrypted copies of their definitions from before encryption."""
    encrypt = store.keys.encrypter()
    found = [row for row in await store.read(_PLAIN_DEFINITIONS, first, last) if isinstance(row[1], str)]
    if not found:
        return
    names = [(plain, hidden.digest(secret, plain)) for plain, _ in found]
    copies = [
        (name, encrypt(body, rows.DEFINITIONS.place("body", [name])))
        for (_, name), (_, body) in zip(names, found, strict=True)
    ]
    values, parameters = _values(copies, 2)
    await store.execute(_COPY_DEFINITIONS.format(rows=values), store.now(), *parameters)
    values, parameters = _values(names, 3)
    await store.execute(_RENAME_DEFINITIONS.format(rows=values), first, last, *parameters)


async def drop_plain_definitions(store: Store) -> bool:
    """One page of them, once no run has one. Returns whether there were any."""
    return bool(await store.execute(_DROP_PLAIN_DEFINITIONS))
