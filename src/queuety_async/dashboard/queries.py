"""The parameters that pages take in their addresses."""

from __future__ import annotations

from typing import Annotated, Final, Literal, Self

from pydantic import BaseModel, Field
from starlette.requests import Request

from queuety_async import WorkflowStatus

WINDOWS: Final = {"5m": 300, "1h": 3600, "24h": 86400, "7d": 7 * 86400}
DEEPEST_GATE: Final = 1000


class Query(BaseModel):
    @classmethod
    def of(cls, request: Request) -> Self:
        """A field left empty in a form counts as not given."""
        return cls.model_validate({name: value for name, value in request.query_params.items() if value})


class RunsQuery(Query):
    status: WorkflowStatus | None = None
    name: str | None = None
    before: int | None = None


class FindQuery(Query):
    id: Annotated[str, Field(pattern=r"^\s*#?[0-9]{1,19}\s*$")]


class InboxQuery(Query):
    skip: Annotated[int, Field(ge=0, le=DEEPEST_GATE)] = 0


class MetricsQuery(Query):
    window: Literal["5m", "1h", "24h", "7d"] = "1h"
    handler: str | None = None


class RunQuery(Query):
    before: str | None = None
    after: int | None = None
    key: str | None = None
    skip: Annotated[int, Field(ge=0)] = 0
