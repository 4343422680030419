"""The built-in handler that signs and posts a webhook, as Standard Webhooks specifies."""

from __future__ import annotations

import asyncio
import base64
import email.utils
import functools
import hmac
import importlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from typing import TYPE_CHECKING, Any, Final

from pydantic_core import to_json

from queuety_async.core.commands import webhooks
from queuety_async.core.spending.limits import WEBHOOK_HANDLER
from queuety_async.definition.registering import handler
from queuety_async.errors import MissingExtra, NonRetryable, QueuetyError, RetryAfter
from queuety_async.runtime.handlers.attempt import CURRENT

if TYPE_CHECKING:
    import httpx

SECRET_PREFIX: Final = "whsec_"

log = logging.getLogger("queuety_async")

_GONE = 410
_LONGEST_DELAY = 7 * 86400.0


class WebhookRefused(QueuetyError):
    """The subscriber answered with a status other than 2xx. Seen only in a delivery's timeline and error."""


class WebhookDeferred(RetryAfter):
    """The same, with a `Retry-After` header."""

    def __init__(self, refusal: str, seconds: float) -> None:
        super().__init__(seconds)
        self._refusal = refusal

    def __str__(self) -> str:
        return f"{self._refusal} It asked for {self.seconds:.0f} s of rest."


def load_httpx() -> Any:
    try:
        return importlib.import_module("httpx")
    except ModuleNotFoundError as error:
        raise MissingExtra("webhooks") from error


@functools.cache
def _client_maker() -> Callable[[], httpx.AsyncClient]:
    """Slow the first time, so it is called in a thread. The attempt's own timeout bounds each request."""
    library = load_httpx()
    make = functools.partial(
        library.AsyncClient, verify=library.create_ssl_context(), follow_redirects=False, timeout=None
    )
    make()  # The first client imports the transport.
    return make


def signing_key(secret: str) -> bytes:
    return base64.b64decode(secret.removeprefix(SECRET_PREFIX), validate=True)


def _headers(secrets: Sequence[str], message_id: str, body: bytes) -> dict[str, str]:
    # Receivers compare this with their own real clock.
    timestamp = str(int(time.time()))
    signed = f"{message_id}.{timestamp}.".encode() + body
    signatures = (hmac.digest(signing_key(secret), signed, "sha256") for secret in secrets)
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join("v1," + base64.b64encode(signature).decode() for signature in signatures),
    }


def _asked_delay(header: str) -> float:
    """The seconds in a `Retry-After` header, which is a number or a date; 0 if it is neither."""
    try:
        if header.isdigit():
            return min(float(header), _LONGEST_DELAY)
        date = email.utils.parsedate_to_datetime(header)
        return min(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), _LONGEST_DELAY)
    except (ValueError, OverflowError):
        return 0


def _planned_delay(backoff: object, attempt: int) -> float:
    if isinstance(backoff, tuple):
        backoff = backoff[min(attempt, len(backoff)) - 1]
    return backoff if isinstance(backoff, int | float) else 0


@handler(name=WEBHOOK_HANDLER)
async def deliver(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each attempt uses the subscription as it is now, so a corrected URL or secret applies to the retries."""
    attempt = CURRENT.get()
    assert attempt
    process, name = attempt.process, state["webhook"]
    subscription = (await process.reader.policy()).webhooks.get(name)
    if subscription is None:
        return {"delivered": False}
    how_to_resume = f"Run `queuety webhook enable {name}`, then retry this delivery."
    if subscription.disabled_at:
        raise NonRetryable(f"Webhook {name!r} is disabled, so this message was not sent. {how_to_resume}")
    make_client = await asyncio.to_thread(_client_maker)
    body = to_json(state["message"])
    headers = _headers([subscription.secret, *subscription.still_signing(process.settings.clock())], state["id"], body)
    # A slow subscriber must not keep workflows from their slots. Its answer's body is never read.
    async with (
        attempt.slot_lent(),
        make_client() as client,
        client.stream("POST", subscription.url, content=body, headers=headers) as response,
    ):
        status = response.status_code
    if status == _GONE and await process.writer.call_with_retry(None, webhooks.disable, name, subscription.url):
        log.error("Webhook %r answered 410 Gone and is disabled until it is enabled or given another URL.", name)
        raise NonRetryable(f"Webhook {name!r} answered 410 Gone and is now disabled. {how_to_resume}")
    if not response.is_success:
        hint = " Redirects are not followed; subscribe the final URL." if response.is_redirect else ""
        refusal = f"Webhook {name!r} answered with status {status}.{hint}"
        # Never sooner than planned, or a short delay would use up days' worth of attempts in seconds.
        delay = _asked_delay(response.headers.get("retry-after", ""))
        if delay > _planned_delay(attempt.call.backoff, attempt.task.attempt):
            raise WebhookDeferred(refusal, delay)
        raise WebhookRefused(refusal)
    return {"delivered": True, "status_code": status}
