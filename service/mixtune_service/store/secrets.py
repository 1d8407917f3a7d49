"""Teams' secrets. The database holds them encrypted, under a key that is kept elsewhere."""

import base64
import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import SecretStr
from sqlalchemy import delete, insert, select

from mixtune.errors import UserError
from mixtune.runs.team_secrets import SecretName
from mixtune_service.refusals import Conflict, NotFound
from mixtune_service.store.database import Database
from mixtune_service.store.records import Caller, SecretRecord
from mixtune_service.store.tables import team_secrets


class Secrets:
    def __init__(self, database: Database, configured_key: SecretStr | None) -> None:
        self._database = database
        self._configured_key = configured_key

    def put(self, name: SecretName, value: str, caller: Caller) -> None:
        encrypted = self._cipher(caller.team, name).encrypt(value.encode()).decode()
        row = SecretRecord(caller.team, name, encrypted, time.time(), caller.name)
        with self._database.exclusive() as connection:
            connection.execute(delete(team_secrets).filter_by(team=caller.team, name=name))
            connection.execute(insert(team_secrets).values(vars(row)))

    def remove(self, team: str, name: SecretName) -> None:
        with self._database.write() as connection:
            if not connection.execute(delete(team_secrets).filter_by(team=team, name=name)).rowcount:
                raise NotFound(f"Team {team} has no {name} of its own. `mixtune secrets list` shows what it has.")

    def of_team(self, team: str) -> list[SecretRecord]:
        with self._database.read() as connection:
            rows = connection.execute(select(team_secrets).filter_by(team=team))
            return [SecretRecord(**row._asdict()) for row in rows]

    def decrypt(self, secret: SecretRecord) -> str:
        try:
            return self._cipher(secret.team, secret.name).decrypt(secret.encrypted).decode()
        except InvalidToken:
            raise UserError(
                f"Team {secret.team}'s {secret.name} was stored under another key than the service has now. Run "
                f"`mixtune secrets set {secret.name}` again, or ask the operator to put the old key back."
            ) from None

    def derived_key(self, purpose: str) -> str:
        """A Fernet key that tells nothing about the service's own, nor about that of another purpose."""
        return base64.urlsafe_b64encode(HKDF(SHA256(), 32, None, purpose.encode()).derive(self._root_key())).decode()

    def _cipher(self, team: str, name: str) -> Fernet:
        return Fernet(self.derived_key(f"stored {team} {name}"))

    def _root_key(self) -> bytes:
        if self._configured_key:
            return self._configured_key.get_secret_value().strip().encode()
        if not self._database.is_sqlite:  # A key file would be another on each replica, and be lost with its pod.
            raise Conflict("This service cannot keep secrets until its operator sets MIXTUNE_SECRETS_KEY.")
        file = Path(f"{self._database.engine.url.database}.key")
        if not file.exists():
            _make_key_file(file)
        return file.read_bytes().strip()


def _make_key_file(file: Path) -> None:
    """It appears whole, for its owner only, and never replaces one that another thread has just made."""
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as new, suppress(FileExistsError):
        new.write(secrets.token_hex(32).encode() + b"\n")
        os.fsync(new.fileno())
        os.link(new.name, file)
