"""API keys. Only their hashes are stored."""

import re
import secrets
import time
from dataclasses import asdict

from sqlalchemy import bindparam, func, insert, select, update

from mixtune.errors import UserError
from mixtune_service.store.database import Database
from mixtune_service.store.records import Caller, KeyRecord, hash_secret, new_id
from mixtune_service.store.tables import keys

DEFAULT_TEAM = "default"
KEY_PREFIX = "mixtune-key-"
TEAM_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_VALID_KEY = select(keys.c.team, keys.c.name, keys.c.admin).where(
    keys.c.secret_hash == bindparam("hash"), keys.c.revoked_at.is_(None)
)


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, team: str, name: str | None = None, *, admin: bool = False) -> tuple[KeyRecord, str]:
        """Returns the secret too, for the only time."""
        if not TEAM_NAME.fullmatch(team):
            raise UserError(f"The team name {team!r} must be 1 to 63 lower-case letters, digits, '-' or '_'.")
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        key = KeyRecord(new_id("key"), hash_secret(secret), name or team, team, admin)
        with self._database.write() as connection:
            connection.execute(insert(keys).values(asdict(key)))
        return key, secret

    def adopt_admin_key(self, secret: str) -> None:
        """Make `secret` the operator's key, in place of the one that was set before. A revoked one stays revoked."""
        key = KeyRecord("key-operator", hash_secret(secret), "operator", DEFAULT_TEAM, admin=True)
        with self._database.exclusive() as connection:
            if connection.scalar(select(keys.c.id).where(keys.c.secret_hash == key.secret_hash)) is None:
                connection.execute(keys.delete().where(keys.c.id == key.id))
                connection.execute(insert(keys).values(asdict(key)))

    def all(self) -> list[KeyRecord]:
        with self._database.read() as connection:
            return [KeyRecord(**row._asdict()) for row in connection.execute(select(keys).order_by(keys.c.created_at))]

    def revoke(self, key_id: str) -> None:
        revoked_at = func.coalesce(keys.c.revoked_at, time.time())
        with self._database.write() as connection:
            if not connection.execute(update(keys).where(keys.c.id == key_id).values(revoked_at=revoked_at)).rowcount:
                raise UserError(f"There is no key {key_id!r}. `mixtune keys list` shows their ids.")

    def caller(self, secret: str) -> Caller | None:
        with self._database.read() as connection:
            row = connection.execute(_VALID_KEY, {"hash": hash_secret(secret)}).first()
        return None if row is None else Caller(row.team, row.name, row.admin)

    def any_made(self) -> bool:
        """Revoked keys count: revoking the last key must not open the service to everyone."""
        with self._database.read() as connection:
            return connection.scalar(select(keys.c.id).limit(1)) is not None
