"""Which secrets a team's jobs, inspections and exports get, and how those reach them."""

import json
from collections.abc import Iterable
from typing import get_args

from cryptography.fernet import Fernet

from mixtune.runs.storage import Location
from mixtune.runs.team_secrets import PROVIDER_OF, Provider, TeamAccess
from mixtune_service.store.records import SecretRecord
from mixtune_service.store.store import Store


def shared_with(team: str, own: Iterable[SecretRecord], store: Store) -> tuple[Provider, ...]:
    """Where the team has the operator's credentials. Its own for a provider replace all of the operator's there."""
    replaced = {PROVIDER_OF[secret.name] for secret in own}
    offered, has_keys = store.settings.shared_secrets, store.keys.any_made()
    return tuple(
        provider
        for provider in get_args(Provider)
        if provider not in replaced and (not has_keys or provider in offered or f"{provider}:{team}" in offered)
    )


def grant(team: str, file: Location, store: Store) -> dict[str, str]:
    """Writes the team's secrets to `file`, and returns the variables for the process that may have them.

    The key follows from the file's name, so a submission that is repeated still opens what the first one wrote.
    """
    own = store.secrets.of_team(team)
    if not own and not store.keys.any_made():
        return {}
    shared = shared_with(team, own, store)
    if not own:
        return TeamAccess(team, shared).as_environment()
    values = {secret.name: store.secrets.decrypt(secret) for secret in own}
    key = store.secrets.derived_key(f"file {file}")
    file.write_bytes(Fernet(key).encrypt(json.dumps(values).encode()))
    return TeamAccess(team, shared, str(file), key).as_environment()
