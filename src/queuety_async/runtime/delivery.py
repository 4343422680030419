"""The built-in handler that signs and posts a webhook, as Standard Webhooks specifies."""

from __future__ import annotations

import asyncio
import base64
import functools
import hmac
import importlib
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Final

from pydantic_core import to_json

from queuety_async.core import webhooks
from queuety_async.definition.handlers import handler
from queuety_async.errors import MissingExtra, NonRetryable, QueuetyError
from queuety_async.runtime.attempt import CURRENT
from queuety_async.runtime.engine import Engine

if TYPE_CHECKING:
    import httpx

SECRET_PREFIX: Final = "whsec_"

_GONE = 410


class WebhookRefused(QueuetyError):
    """The subscriber answered with a status other than 2xx. Seen only in a delivery's timeline and error."""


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


def _headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    # Receivers compare this with their own real clock.
    timestamp = str(int(time.time()))
    signature = hmac.digest(signing_key(secret), f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }


async def subscriptions(engine: Engine) -> dict[str, dict[str, Any]]:
    return dict((await engine.reader.policy()).get(webhooks.SECTION, {}))


@handler(name=webhooks.HANDLER)
async def deliver(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each attempt uses the subscription as it is now, so a corrected URL or secret applies to the retries."""
    attempt = CURRENT.get()
    assert attempt
    subscription = (await subscriptions(attempt.engine)).get(state["webhook"])
    if subscription is None:
        return {"delivered": False}
    make_client = await asyncio.to_thread(_client_maker)
    body = to_json(state["message"])
    headers = _headers(subscription["secret"], state["id"], body)
    # A slow subscriber must not keep workflows from their slots. Its answer's body is never read.
    async with (
        attempt.engine.executor.slot_lent(),
        make_client() as client,
        client.stream("POST", subscription["url"], content=body, headers=headers) as response,
    ):
        status = response.status_code
    if status == _GONE:
        raise NonRetryable(f"Webhook {state['webhook']!r} answered 410 Gone, so this message is not sent again.")
    if not response.is_success:
        hint = " Redirects are not followed; subscribe the final URL." if response.is_redirect else ""
        raise WebhookRefused(f"Webhook {state['webhook']!r} answered with status {status}.{hint}")
    return {"delivered": True, "status_code": status}
