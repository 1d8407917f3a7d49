"""Sends teams' webhooks their events, signed as Standard Webhooks."""

import asyncio
import base64
import logging
import re
import time
from datetime import UTC, datetime

import httpx2
import standardwebhooks

from mixtune import __version__
from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune_service.reasons import one_line
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.store import Store
from mixtune_service.store.webhooks import Delivery

log = logging.getLogger(__name__)

RETRY_SECONDS = (5, 30, 300, 1800, *(3600 * hours for hours in (2, 5, 10, 14, 20, 24)))
ANSWER_SECONDS = 10
LEASE_SECONDS = 2 * ANSWER_SECONDS
_AT_ONCE = 50


def require_allowed(url: str, settings: ServiceSettings) -> None:
    if not re.fullmatch(r"https?://[^/?#@\\]+([/?][^#]*)?", url) or not re.fullmatch(r"[!-~]+", url):
        raise UserError("url should be an http:// or https:// URL, without spaces, a password or a #.", "url")
    if not Confinement(settings.allowed_webhooks).permits(url):
        raise UserError(
            "This service may not call that address. Ask the operator to add it to MIXTUNE_ALLOWED_WEBHOOKS.", "url"
        )


def secret_of(webhook_id: str, store: Store) -> str:
    """It follows from the service's key, so the database holds nothing that could sign."""
    return "whsec_" + base64.b64encode(base64.urlsafe_b64decode(store.secrets.derived_key(webhook_id))).decode()


def deliver_due(store: Store, now: float | None = None) -> None:
    now = now or time.time()
    if due := store.webhooks.lease(now, LEASE_SECONDS, _AT_ONCE):
        asyncio.run(_deliver_all(due, store, now))


async def _deliver_all(due: list[Delivery], store: Store, now: float) -> None:
    async with httpx2.AsyncClient(timeout=None, headers={"User-Agent": f"mixtune/{__version__}"}) as client:
        await asyncio.gather(*(_deliver(delivery, client, store, now) for delivery in due))


async def _deliver(delivery: Delivery, client: httpx2.AsyncClient, store: Store, now: float) -> None:
    error, again_at = await _send(delivery, client, store), None
    if error and delivery.tries <= len(RETRY_SECONDS):
        again_at = now + RETRY_SECONDS[delivery.tries - 1]
    elif error:
        error += f" Event {delivery.id} was given up after {delivery.tries} tries."
    store.webhooks.settle(delivery, now, error and one_line(error), again_at)
    log.info("webhook=%s event=%s try=%d %s", delivery.webhook, delivery.id, delivery.tries, error or "delivered")


async def _send(delivery: Delivery, client: httpx2.AsyncClient, store: Store) -> str | None:
    """Why it failed, if it did. The answer's body is never read, and a redirect never followed."""
    try:
        require_allowed(delivery.url, store.settings)  # The operator may have changed the list since.
        sent_at, signer = datetime.now(UTC), standardwebhooks.Webhook(secret_of(delivery.webhook, store))
        headers = {
            "Content-Type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": signer.sign(delivery.id, sent_at, delivery.body),
        }
        request = client.stream("POST", delivery.url, content=delivery.body, headers=headers)
        async with asyncio.timeout(ANSWER_SECONDS), request as answer:
            return None if answer.is_success else f"It answered with status {answer.status_code}."
    except UserError as error:
        return error.message
    except TimeoutError:
        return f"It did not answer within {ANSWER_SECONDS} seconds."
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        # The message of a protocol error repeats what the other side sent.
        return f"It could not be reached ({error if isinstance(error, httpx2.ConnectError) else type(error).__name__})."
