"""Connections, transactions, locks and migrations: all that differs between SQLite and PostgreSQL."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import tenacity
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, OperationalError

from mixtune.errors import UserError

_SQLITE_WAIT_SECONDS = 30
# A server that vanishes without a word would otherwise hold a query for hours.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "tcp_user_timeout": 60_000,
}


class _Lock(IntEnum):
    """PostgreSQL advisory lock numbers, in a range that other users of the database are unlikely to pick."""

    EXCLUSIVE = 0x6D69_7801
    RECONCILER = 0x6D69_7802
    SERVING = 0x6D69_7803


class Database:
    def __init__(self, url: str) -> None:
        self._url = _parse_url(url)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        self._sqlite_writer = threading.Lock()
        self._sqlite_reconciler = threading.Lock()
        if self.is_sqlite:
            self.engine = create_engine(
                self._url, pool_size=8, max_overflow=-1, connect_args={"timeout": _SQLITE_WAIT_SECONDS}
            )
            event.listen(self.engine, "connect", _configure_sqlite)
            return
        try:
            self.engine = create_engine(
                self._url, pool_size=8, max_overflow=16, pool_pre_ping=True, connect_args=_POSTGRES_TIMEOUTS
            )
        except ImportError:
            raise UserError("PostgreSQL needs its driver: pip install 'mixtune[postgres]'") from None

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        try:
            with self.exclusive() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except OperationalError as error:
            cause = str(error.orig).splitlines()[0]
            raise UserError(f"Cannot open the database {self._url}: {cause}. Check MIXTUNE_DATABASE_URL.") from None
        except CommandError as error:
            raise UserError(
                f"A newer mixtune has written the database {self._url} ({error}). Upgrade mixtune, or restore a backup."
            ) from None

    def read(self) -> Connection:
        return self.engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction in which a row read `FOR UPDATE` stays as it was read."""
        if not self.is_sqlite:
            with self.engine.begin() as connection:
                connection.exec_driver_sql("SET LOCAL lock_timeout = '60s'")
                yield connection
            return
        # SQLite's own wait for the write lock polls, so this process's threads queue on a real lock first.
        with self._sqlite_writer, self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def exclusive(self) -> Iterator[Connection]:
        """A transaction that runs beside no other of its kind, for rules that span rows (limits, dependencies)."""
        with self.write() as connection:
            if not self.is_sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(int(_Lock.EXCLUSIVE))))
            yield connection

    @contextmanager
    def reconciler_turn(self) -> Iterator[bool]:
        """True for one replica at a time. The turn of a replica that dies ends with its connection."""
        if self.is_sqlite:
            with self._sqlite_reconciler:
                yield True
            return
        with self.engine.begin() as connection:
            # Without this, a replica whose machine vanishes would keep the turn until TCP gives up, hours later.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5min'")
            yield bool(connection.scalar(select(func.pg_try_advisory_xact_lock(int(_Lock.RECONCILER)))))

    @contextmanager
    def serving(self, *, own_ray: bool) -> Iterator[None]:
        """Refuses a second service unless both use an outside Ray: each would take the other's jobs for lost."""
        refusal = UserError(
            f"Another mixtune serve is using the database {self._url}. Stop it, or give this one its own. "
            "Replicas need PostgreSQL, and the same MIXTUNE_RAY_URL and MIXTUNE_STORAGE."
        )
        if self.is_sqlite:
            with open(f"{self._url.database}.lock", "a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise refusal from None
                yield
            return
        try_lock = func.pg_try_advisory_lock if own_ray else func.pg_try_advisory_lock_shared
        connection = self.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            if not connection.scalar(select(try_lock(int(_Lock.SERVING)))):
                raise refusal
            yield
        finally:
            with suppress(OperationalError), connection:  # a server that has restarted holds no lock
                connection.execute(select(func.pg_advisory_unlock_all()))

    def ping(self) -> None:
        with self.read() as connection:
            connection.execute(select(1))

    def close(self) -> None:
        self.engine.dispose()


def _parse_url(text: str) -> URL:
    advice = "MIXTUNE_DATABASE_URL must look like postgresql://user:password@host/name or sqlite:////path/to/file.db"
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise UserError(advice) from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or not url.database:
        raise UserError(advice)
    return url


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname.startswith("SQLITE_BUSY")


# The change of a new file to WAL turns a read lock into a write lock, and for that SQLite does not wait.
@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_busy),
    wait=tenacity.wait_random(0, 0.05),
    stop=tenacity.stop_after_delay(_SQLITE_WAIT_SECONDS),
    reraise=True,
)
def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # `write` begins transactions itself
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
