"""The parameters that pages take in their addresses."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, Field
from starlette.requests import Request

from queuety_async import RunFilter, WorkflowStatus

Unit: TypeAlias = Literal["usd", "units"]

WINDOWS: Final = {"5m": 300, "1h": 3600, "24h": 86400, "7d": 7 * 86400}
DEEPEST_GATE: Final = 1000


class Query(BaseModel):
    @classmethod
    def of(cls, request: Request) -> Self:
        """A field left empty in a form counts as not given."""
        given = request.query_params
        fields: dict[str, Any] = {name: value for name, value in given.items() if value}
        return cls.model_validate(fields | {"tag": [*filter(None, given.getlist("tag"))]})


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("that time is out of range") from None


def _pairs(tags: list[str]) -> list[str]:
    if not all("=" in tag for tag in tags):
        raise ValueError("write a tag as name=value, as in tenant=acme")
    if len({tag.partition("=")[0] for tag in tags}) < len({*tags}):
        raise ValueError("a run has one value for each tag, so give each name once")
    return [*dict.fromkeys(tags)]


class Search(Query):
    """A `RunFilter`. Times without a zone are UTC."""

    status: WorkflowStatus | None = None
    name: str | None = None
    queue: str | None = None
    tag: Annotated[list[str], AfterValidator(_pairs)] = []
    key_prefix: str | None = None
    parent: int | None = None
    error_type: str | None = None
    since: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    until: Annotated[datetime, AfterValidator(_in_utc)] | None = None

    def filters(self) -> RunFilter:
        given: Any = self.model_dump(include={*Search.model_fields} - {"tag"}, exclude_none=True)
        if self.tag:
            given["tags"] = dict(tag.split("=", 1) for tag in self.tag)
        return given  # type: ignore[no-any-return]

    def params(self, **changes: object) -> dict[str, Any]:
        """The same search, for an address."""
        return self.model_dump(mode="json", include={*Search.model_fields}, exclude_defaults=True) | changes


class RunsQuery(Search):
    before: int | None = None


class FindQuery(Query):
    id: str


class DoneQuery(Query):
    """What an action has just done. It is a word of ours and a number, so that a link cannot put text on a page."""

    did: Literal["consumed", "kept", "event", "retry", "cancel", "delete", "set", "add"] | None = None
    n: int = 0


class SpendingQuery(Query):
    days: Annotated[int, Field(ge=1, le=366)] = 14
    budget: str | None = None
    prefix: str = ""
    unit: Unit | None = None


class InboxQuery(Query):
    skip: Annotated[int, Field(ge=0, le=DEEPEST_GATE)] = 0


class MetricsQuery(Query):
    window: Literal["5m", "1h", "24h", "7d"] = "1h"
    handler: str | None = None
    unit: Unit | None = None


class RunQuery(Query):
    before: str | None = None
    after: int | None = None
    key: str | None = None
    skip: Annotated[int, Field(ge=0)] = 0


class CallsQuery(Query):
    before: int | None = None


class OutputQuery(Query):
    after: str | None = None
