"""The speeds that jobs reached. They are shared by all teams, and outlive their jobs."""

import time

from sqlalchemy import delete, insert, select

from mixtune.runs.estimate import Speed
from mixtune_service.store.database import Database
from mixtune_service.store.tables import speeds

_NEWEST = 500


class Speeds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, job_id: str, hardware: str, speed: Speed) -> None:
        row = {
            "job_id": job_id,
            "hardware": hardware,
            "speed": speed.model_dump(mode="json"),
            "created_at": time.time(),
        }
        with self._database.write() as connection:
            connection.execute(delete(speeds).filter_by(job_id=job_id))
            connection.execute(insert(speeds), row)

    def on(self, hardware: str) -> list[Speed]:
        """Newest first."""
        query = select(speeds.c.speed).filter_by(hardware=hardware).order_by(speeds.c.created_at.desc()).limit(_NEWEST)
        with self._database.read() as connection:
            return list(map(Speed.model_validate, connection.scalars(query)))
