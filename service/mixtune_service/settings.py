"""The operator's settings. Each is the environment variable `MIXTUNE_` plus its name in capitals."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune.runs.estimate import parse_prices
from mixtune.runs.storage import Location
from mixtune.runs.team_secrets import Provider
from mixtune_service.store.keys import KEY_PREFIX, TEAM_NAME

_SECRET_VARIABLES = re.compile(r"MIXTUNE_(DATABASE_URL|API_KEY|ADMIN_KEY|SECRETS_KEY)|PG[A-Z]+", re.IGNORECASE)


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MIXTUNE_", env_ignore_empty=True, frozen=True)

    home: Path = Field(Path("~/.mixtune"), validate_default=True)
    database_url: SecretStr | None = None
    storage: str | None = None
    ray_url: str | None = None
    internal_url: str | None = None
    python: str = sys.executable
    embedded_cpus: int | None = Field(None, ge=1)
    embedded_warm: bool = True
    admin_key: SecretStr | None = Field(None, min_length=32)
    secrets_key: SecretStr | None = Field(None, min_length=32)
    shared_secrets: Annotated[tuple[str, ...], NoDecode] = ()
    allowed_paths: Annotated[tuple[str, ...], NoDecode] = ()
    allowed_judges: Annotated[tuple[str, ...], NoDecode] = ()
    allowed_webhooks: Annotated[tuple[str, ...], NoDecode] = ()
    prices: Annotated[dict[str, float], NoDecode] = Field(default_factory=dict)
    currency: str = Field("USD", max_length=20)
    allow_code: bool = False
    default_replay: str | None = None
    max_upload_size: ByteSize = ByteSize(50 * 10**9)
    max_queued_jobs: int = Field(100, ge=1)
    max_chat_models: int = Field(2, ge=0)
    chat_idle_seconds: int = Field(300, ge=1)
    stop_seconds: int = Field(600, ge=1)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("ray_url", "internal_url")
    @classmethod
    def _http_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://\S+", url):
            raise ValueError("should be an http:// or https:// URL")
        return url and url.rstrip("/")

    @field_validator("allowed_paths", mode="before")
    @classmethod
    def _prefixes(cls, value: Any) -> tuple[str, ...]:
        prefixes = tuple(map(os.path.expanduser, _listed(value)))
        for prefix in prefixes:
            if not Confinement((prefix,)).permits(prefix):
                raise ValueError(f"should be absolute paths or URLs with commas between them, which {prefix!r} is not")
        return prefixes

    @field_validator("prices", mode="before")
    @classmethod
    def _prices(cls, value: Any) -> Any:
        return parse_prices(value) if isinstance(value, str) else value

    @field_validator("allowed_judges", "allowed_webhooks", mode="before")
    @classmethod
    def _urls(cls, value: Any) -> tuple[str, ...]:
        if not all(re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url) for url in _listed(value)):
            raise ValueError("should be http:// or https:// URLs with commas between them")
        return _listed(value)

    @field_validator("shared_secrets", mode="before")
    @classmethod
    def _providers(cls, value: Any) -> tuple[str, ...]:
        pattern = f"({'|'.join(get_args(Provider))})(:{TEAM_NAME.pattern})?"
        if not all(re.fullmatch(pattern, entry) for entry in _listed(value)):
            raise ValueError("should list hub, wandb or mlflow, each for all teams or for one: hub,wandb:research")
        return _listed(value)

    @property
    def database(self) -> str:
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.home / 'mixtune.db'}"

    @property
    def storage_location(self) -> Location:
        return Location(self.storage or self.home / "storage")


def _listed(value: Any) -> tuple[str, ...]:
    entries = value.split(",") if isinstance(value, str) else value
    return tuple(filter(None, (str(entry).strip() for entry in entries)))


def read_settings(home: Path | None = None) -> ServiceSettings:
    try:
        return ServiceSettings() if home is None else ServiceSettings(home=home)
    except ValidationError as error:
        finding = error.errors()[0]
        complaint = finding["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("Value ")
        raise UserError(f"MIXTUNE_{str(finding['loc'][0]).upper()}: {complaint}.") from None


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """What a process that reads callers' specs may inherit: not the database, and no key under any name."""
    return {
        name: value
        for name, value in environment.items()
        if not _SECRET_VARIABLES.fullmatch(name) and KEY_PREFIX not in value
    }
