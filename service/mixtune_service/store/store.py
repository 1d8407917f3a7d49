"""The database and the storage, opened together."""

from dataclasses import dataclass

from mixtune.errors import UserError
from mixtune_service.places import Places
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.database import Database
from mixtune_service.store.events import Events
from mixtune_service.store.files import Files
from mixtune_service.store.jobs import Jobs
from mixtune_service.store.keys import Keys
from mixtune_service.store.secrets import Secrets
from mixtune_service.store.speeds import Speeds
from mixtune_service.store.tasks import Tasks
from mixtune_service.store.usage import Usage
from mixtune_service.store.webhooks import Webhooks


@dataclass(frozen=True)
class Store:
    settings: ServiceSettings
    database: Database
    places: Places
    keys: Keys
    files: Files
    jobs: Jobs
    events: Events
    tasks: Tasks
    usage: Usage
    speeds: Speeds
    webhooks: Webhooks
    secrets: Secrets


def open_store(settings: ServiceSettings) -> Store:
    """Creates the database, or brings its schema up to date."""
    if settings.database_url is None:
        try:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use {settings.home}: {error.strerror}. Name another folder with --home.") from None
    database = Database(settings.database)
    database.migrate()
    tables = Keys(database), Files(database), Jobs(database), Events(database), Tasks(database)
    of_teams = Usage(database), Speeds(database), Webhooks(database), Secrets(database, settings.secrets_key)
    return Store(settings, database, Places(settings.storage_location), *tables, *of_teams)
