"""Addresses that are told when a team's job ends, fails or pauses."""

import time
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from mixtune.client.objects import Deleted, Page
from mixtune.client.team_objects import Webhook
from mixtune_service.api.bodies import Document, documented_body, validated
from mixtune_service.api.context import TheCaller, TheStore
from mixtune_service.store.records import new_id
from mixtune_service.webhooks import require_allowed, secret_of

router = APIRouter(prefix="/v1/webhooks", tags=["Webhooks"])


class WebhookRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    url: str = Field(max_length=2000, description="It must lie under one of the operator's `MIXTUNE_ALLOWED_WEBHOOKS`.")


@router.post("", status_code=201, openapi_extra=documented_body(WebhookRequest, {"url": "https://hooks.example/ml"}))
def add_webhook(body: Document, caller: TheCaller, store: TheStore) -> Webhook:
    """From now on, the address gets a signed POST when one of your team's jobs ends, fails or pauses.

    Only this answer has the `secret` that verifies them.
    """
    url = validated(WebhookRequest, body, "is not a field here. Send only url.").url
    require_allowed(url, store.settings)
    webhook = Webhook(id=new_id("webhook"), url=url, team=caller.team, created_at=time.time(), created_by=caller.name)
    secret = secret_of(webhook.id, store)
    store.webhooks.add(webhook)
    return webhook.model_copy(update={"secret": secret})


@router.get("")
def list_webhooks(caller: TheCaller, store: TheStore) -> Page[Webhook]:
    """Your team's webhooks, and how their deliveries fare."""
    return Page[Webhook](data=store.webhooks.seen_by(caller))


@router.delete("/{webhook_id}")
def delete_webhook(
    webhook_id: Annotated[str, Path(description="The webhook's id.")], caller: TheCaller, store: TheStore
) -> Deleted:
    """Also drops the events that it has yet to get."""
    store.webhooks.remove(webhook_id, caller)
    return Deleted(object="webhook", id=webhook_id)
