"""A team's Hub token and tracker keys. They can be written, and never read back."""

import logging
import re
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from mixtune.client.objects import Deleted, Page, Secret
from mixtune.errors import UserError
from mixtune.runs.team_secrets import PROVIDER_OF, SecretName
from mixtune_service.api.bodies import Document, documented_body, validated
from mixtune_service.api.context import TheCaller, TheStore
from mixtune_service.store.store import Store
from mixtune_service.team_access import shared_with

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1/secrets", tags=["Secrets"])

Name = Annotated[SecretName, Path(description="The variable under which the team's runs get it.")]


class SecretValue(BaseModel):
    model_config = ConfigDict(extra="forbid")

    value: str = Field(max_length=8192, json_schema_extra={"format": "password"})


@router.get("")
def list_secrets(caller: TheCaller, store: TheStore) -> Page[Secret]:
    """Every secret that a team can have, and whose value your team's jobs get."""
    return Page[Secret](data=list(_shown(caller.team, store).values()))


@router.put("/{name}", openapi_extra=documented_body(SecretValue, {"value": "hf_..."}))
def set_secret(name: Name, body: Document, caller: TheCaller, store: TheStore) -> Secret:
    """Stores or replaces your team's secret. A job has it from its next start."""
    value = validated(SecretValue, body, "is not a field here. Send only value.").value
    if name != "MLFLOW_TRACKING_PASSWORD":
        value = value.strip()
    if not value:
        raise UserError(f"The value is empty. To remove {name}, delete it.", "value")
    # What cannot go into a header would come back in some library's error, and so in a log.
    if not (re.fullmatch(r"[!-~]+", value) if name.endswith(("TOKEN", "KEY")) else value.isprintable()):
        raise UserError(f"The value of {name} holds a line break, a space or an unusual sign. Copy it again.", "value")
    store.secrets.put(name, value, caller)
    log.info("secret=%s action=set team=%s key=%r", name, caller.team, caller.name or "")
    return _shown(caller.team, store)[name]


@router.delete("/{name}")
def delete_secret(name: Name, caller: TheCaller, store: TheStore) -> Deleted:
    """Removes your team's secret. A job that is running keeps it until it stops."""
    store.secrets.remove(caller.team, name)
    log.info("secret=%s action=delete team=%s key=%r", name, caller.team, caller.name or "")
    return Deleted(object="secret", id=name)


def _shown(team: str, store: Store) -> dict[SecretName, Secret]:
    own = store.secrets.of_team(team)
    shared = shared_with(team, own, store)
    shown = {
        name: Secret(name=name, source="operator" if PROVIDER_OF[name] in shared else None) for name in PROVIDER_OF
    }
    for one in own:
        shown[one.name] = Secret(name=one.name, source="team", updated_at=one.updated_at, updated_by=one.updated_by)
    return shown
