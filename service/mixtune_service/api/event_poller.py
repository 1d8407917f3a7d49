"""Feeds all open event streams from one poll of the database, so that any replica can stream any job."""

import asyncio
import logging
import threading
from collections.abc import Collection
from dataclasses import dataclass

from anyio import to_thread
from sqlalchemy.exc import SQLAlchemyError

from mixtune.client.objects import AT_REST
from mixtune_service.store.events import StoredEvent
from mixtune_service.store.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_PAGE = 500

StreamPosition = tuple[int, int]  # a job's number, and the last event that a stream has sent


@dataclass(frozen=True)
class EventBatch:
    events: list[StoredEvent]
    has_more: bool = False
    is_last: bool = False


class EventPoller:
    def __init__(self, store: Store, stopping: threading.Event) -> None:
        self._store = store
        self._stopping = stopping
        self._waiting: dict[asyncio.Future[EventBatch], StreamPosition] = {}
        self.open_streams = 0

    async def now(self, position: StreamPosition) -> EventBatch:
        return (await to_thread.run_sync(self._read, [position])).get(position, EventBatch([]))

    async def next(self, position: StreamPosition, timeout: float) -> EventBatch:
        """Waits for events, or for the job to come to rest; without either, returns no events after `timeout`."""
        arrival: asyncio.Future[EventBatch] = asyncio.get_running_loop().create_future()
        self._waiting[arrival] = position
        try:
            return await asyncio.wait_for(arrival, timeout)
        except TimeoutError:
            return EventBatch([])
        finally:
            del self._waiting[arrival]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not (waiting := dict(self._waiting)):
                continue
            try:
                batch = await to_thread.run_sync(self._read, set(waiting.values()))
            except SQLAlchemyError as error:
                log.warning("Event streams are waiting for the database: %s", getattr(error, "orig", error))
                await asyncio.sleep(2)
                continue
            for arrival, position in waiting.items():
                if position in batch and not arrival.done():
                    arrival.set_result(batch[position])

    def _read(self, positions: Collection[StreamPosition]) -> dict[StreamPosition, EventBatch]:
        if self._stopping.is_set():
            return dict.fromkeys(positions, EventBatch([], is_last=True))
        # A job comes to rest only after its last event is stored, so reading its status first misses none.
        marks = self._store.jobs.marks({number for number, _ in positions})
        batch = {}
        for number, after in positions:
            last_seq, status = marks.get(number, (0, "cancelled"))
            if last_seq > after:
                page = self._store.events.after(number, after, _PAGE)
                batch[number, after] = EventBatch(page.items, page.has_more, status in AT_REST and not page.has_more)
            elif status in AT_REST:
                batch[number, after] = EventBatch([], is_last=True)
        return batch
