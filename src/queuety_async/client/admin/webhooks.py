"""`q.webhooks`: subscriptions to run events."""

from __future__ import annotations

import base64
import builtins
import secrets
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Final, Literal, TypeAlias, get_args

from pydantic import AfterValidator, AnyHttpUrl, Field

from queuety_async.client.binding import Area, in_any_handler
from queuety_async.client.model import Model
from queuety_async.core.commands import webhooks
from queuety_async.core.model.records import Subscription
from queuety_async.definition.arguments import (
    NAME,
    SECONDS,
    Backoff,
    Count,
    Delays,
    Duration,
    Name,
    Period,
    build,
    check,
)
from queuety_async.runtime.services import delivery

WebhookEvent: TypeAlias = Literal["completed", "failed", "cancelled", "gate_opened", "budget_low", "budget_empty"]

_BACKOFF: Final = (5, 300, 1800, 7200, 18000, 36000, 50400, 72000, 86400)
"""The schedule that Standard Webhooks suggests: ten attempts over three days."""
_SHORTEST_KEY = 24


def _http_url(text: str) -> str:
    url = AnyHttpUrl(text)
    if url.username or url.password:
        raise ValueError("leave out the user name and password; the signature authenticates each message")
    return str(url)


class WebhookInfo(Model):
    """A subscription, without its secret."""

    name: Name
    url: Annotated[str, AfterValidator(_http_url)]
    events: list[WebhookEvent] = Field(min_length=1)
    workflows: Annotated[list[Name], Field(min_length=1)] | None
    """The names of the workflows it hears of; `None` is all."""
    queue: Name | None
    """Where its deliveries run; `None` is a queue of the run they are about."""
    max_attempts: Count
    backoff: Delays
    timeout: Period
    disabled_at: datetime | None = None
    """When its URL answered `410 Gone`. From then on it gets no messages, until `enable` or another URL."""


def _checked_secret(secret: str | None) -> str:
    if secret is None:
        return delivery.SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    try:
        if len(delivery.signing_key(secret)) >= _SHORTEST_KEY:
            return secret
    except (ValueError, TypeError, AttributeError):
        pass
    raise ValueError(
        f"A webhook secret is {delivery.SECRET_PREFIX!r} and at least {_SHORTEST_KEY} bytes in base64. "
        "Leave it out to have one made."
    )


class Webhooks(Area):
    """Subscriptions are stored in the database, and apply to the runs of every process."""

    @in_any_handler
    async def add(
        self,
        name: str,
        url: str,
        *,
        secret: str | None = None,
        events: Iterable[WebhookEvent] = get_args(WebhookEvent),
        workflows: Iterable[str] | None = None,
        queue: str | None = None,
        max_attempts: int = len(_BACKOFF) + 1,
        backoff: Backoff = _BACKOFF,
        timeout: Duration = 15,
    ) -> str:
        """Add or replace a subscription and return its signing secret. It is on disk on return.

        Without `secret`, a new name gets a random one and a known name keeps its own. Each message commits
        with its event and is posted at least once, with the same `webhook-id` every time.
        """
        delivery.load_httpx()
        info = build(
            WebhookInfo,
            "webhook",
            name=name,
            url=url,
            events=events,
            workflows=workflows,
            queue=queue,
            max_attempts=max_attempts,
            backoff=backoff,
            timeout=timeout,
        )
        subscription = Subscription(**dict(info), secret=_checked_secret(secret))
        return await self._engine.writer.call(None, webhooks.subscribe, subscription, secret is None)

    @in_any_handler
    async def rotate_secret(self, name: str, *, secret: str | None = None, overlap: Duration = 86400) -> str:
        """Sign with a new secret, and return it. It is on disk on return.

        For `overlap`, messages carry the old secret's signature too, so the receiver can change over at any time.
        """
        new, seconds = _checked_secret(secret), check(SECONDS, overlap, "overlap")
        if not await self._engine.writer.call(None, webhooks.rotate, check(NAME, name, "name"), new, seconds):
            raise LookupError(f"There is no webhook {name!r}. Add it first.")
        return new

    @in_any_handler
    async def enable(self, name: str) -> bool:
        """Send messages again to a subscription that `410 Gone` disabled, and return whether it exists."""
        return await self._engine.writer.call(None, webhooks.enable, check(NAME, name, "name"))

    @in_any_handler
    async def remove(self, name: str) -> bool:
        """Remove a subscription, and return whether it existed. Its undelivered messages are not sent."""
        return await self._engine.writer.call(None, webhooks.unsubscribe, check(NAME, name, "name"))

    @in_any_handler
    async def list(self) -> builtins.list[WebhookInfo]:
        """The subscriptions by name."""
        stored = (await self._engine.reader.policy()).webhooks
        return [WebhookInfo.model_validate(stored[name], from_attributes=True) for name in sorted(stored)]
