"""The records of uploads. Their bytes are in storage."""

import time
from dataclasses import asdict

from sqlalchemy import delete, insert, select, update

from mixtune_service.refusals import NotFound, TooSlow
from mixtune_service.store.database import Database
from mixtune_service.store.jobs import require_unneeded
from mixtune_service.store.records import Caller, RecordPage, UploadRecord
from mixtune_service.store.tables import files
from mixtune_service.store.usage import require_disk


class Files:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, file: UploadRecord) -> None:
        with self._database.write() as connection:
            require_disk(connection, file.team)
            connection.execute(insert(files).values(_values(file)))

    def update_upload(self, file: UploadRecord) -> None:
        """Record an upload's progress or its end, unless it has been given up for dead or its team's disk is full."""
        uploading = update(files).where(files.c.id == file.id, files.c.state == "uploading")
        with self._database.exclusive() as connection:
            connection.execute(uploading.values(size=0))
            require_disk(connection, file.team, file.size)
            if not connection.execute(uploading.values(_values(file) | {"touched_at": time.time()})).rowcount:
                raise TooSlow("The upload stalled for too long and was discarded. Send it again.")

    def find(self, file_id: str) -> UploadRecord | None:
        with self._database.read() as connection:
            row = connection.execute(select(files).where(files.c.id == file_id, files.c.state == "ready")).first()
        return None if row is None else UploadRecord(**row._asdict())

    def get(self, file_id: str, caller: Caller, param: str | None = None) -> UploadRecord:
        file = self.find(file_id)
        if file is None or not caller.sees(file.team):
            raise NotFound(f"There is no file {file_id!r}. Upload it with POST /v1/files, and use its id.", param=param)
        return file

    def page(
        self,
        caller: Caller,
        *,
        limit: int,
        after: str | None = None,
        purpose: str | None = None,
        oldest_first: bool = False,
    ) -> RecordPage[UploadRecord]:
        query = select(files).where(files.c.state == "ready")
        if not caller.admin:
            query = query.where(files.c.team == caller.team)
        if purpose is not None:
            query = query.where(files.c.purpose == purpose)
        if after is not None:
            number = self.get(after, caller, "after").number
            query = query.where(files.c.number > number if oldest_first else files.c.number < number)
        query = query.order_by(files.c.number if oldest_first else files.c.number.desc()).limit(limit + 1)
        with self._database.read() as connection:
            return RecordPage.of([UploadRecord(**row._asdict()) for row in connection.execute(query)], limit)

    def mark_deleted(self, file_id: str) -> None:
        with self._database.exclusive() as connection:
            require_unneeded(connection, file_id)
            connection.execute(update(files).where(files.c.id == file_id).values(state="deleted"))

    def abandoned(self, silent_since: float) -> list[UploadRecord]:
        """What a service that died left half uploaded or half deleted."""
        stalled = update(files).where(files.c.state == "uploading", files.c.touched_at < silent_since)
        with self._database.write() as connection:
            connection.execute(stalled.values(state="deleted"))
            rows = connection.execute(select(files).where(files.c.state == "deleted"))
            return [UploadRecord(**row._asdict()) for row in rows]

    def remove(self, file: UploadRecord) -> None:
        with self._database.write() as connection:
            connection.execute(delete(files).where(files.c.id == file.id))


def _values(file: UploadRecord) -> dict[str, object]:
    return {name: value for name, value in asdict(file).items() if name != "number"}
