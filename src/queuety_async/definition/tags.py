"""What users label runs with, and look them up by: tags and keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Final, TypeAlias
from uuid import UUID

from queuety_async.definition.arguments import NAME, TEXT, check

Key: TypeAlias = str | int | UUID
"""An idempotency key. It is stored as text, so `42` and `"42"` are one key."""

MOST_TAGS: Final = 20
_LONGEST_NAME = 128
"""With the longest value, it fits an index entry of PostgreSQL in any script."""


def as_text(key: object) -> object:
    if isinstance(key, int) and not isinstance(key, bool):
        return str(int(key))
    return str(key) if isinstance(key, UUID) else key


def key_text(key: object, label: str = "idempotency key") -> str:
    return check(TEXT, key.strip() if isinstance(key, str) else as_text(key), label)


def too_many(names: Collection[str]) -> str | None:
    if len(names) <= MOST_TAGS:
        return None
    return f"A run has at most {MOST_TAGS} tags, counting those it inherits, and this would make {len(names)}."


def checked_tags(tags: Mapping[str, Key] | None) -> dict[str, str]:
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise TypeError("tags is a mapping, as in tags={'tenant': 'acme'}.")
    if message := too_many(tags):
        raise ValueError(message)
    checked = {
        check(NAME, name, "tag name"): check(NAME, as_text(value), f"tag {name!r}") for name, value in tags.items()
    }
    for name in checked:
        if len(name) > _LONGEST_NAME or "=" in name:
            raise ValueError(f"Invalid tag name {name!r:.40}: it has at most {_LONGEST_NAME} characters, and no `=`.")
    return checked


def merged(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Options replace one another, but tags add up, so that a tenant's is not lost by giving an order's."""
    both = {**options, **overrides}
    if options.get("tags") and "tags" in overrides:
        both["tags"] = checked_tags(options["tags"]) | checked_tags(overrides["tags"])
    return both
