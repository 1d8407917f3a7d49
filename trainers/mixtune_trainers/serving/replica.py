"""A replica's life: it gets a device, loads its model, passes tasks on, and leaves when it is idle or in the way."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from typing import Literal, Protocol

from mixtune.errors import RunError
from mixtune.runs.chat import ChatTask, Failure, NotReady, Reply, Weights, is_last

MOST_OPEN = 128
_WATCH_SECONDS = 1.0
_GRACE_SECONDS = 20
_TELLING_SECONDS = 5
_PAUSE_SECONDS = 3

Rival = Literal["job", "other"]


class Worker(Protocol):
    """The process on a device. Its methods raise `RunError` once it is lost."""

    async def place(self, on_wait: Callable[[str | None], None]) -> None:
        """Returns with a device. `on_wait` hears why none is to be had, or None while the process starts."""

    async def load(self, weights: Weights) -> Failure | None: ...

    async def advance(self, added: Mapping[int, ChatTask], cancelled: Collection[int]) -> list[tuple[int, Reply]]:
        """As `Engine.advance`."""

    async def rival(self) -> Rival | None:
        """Who waits for the device."""

    def close(self) -> None: ...


class Replica:
    def __init__(self, worker: Worker, weights: Weights, idle_seconds: float) -> None:
        self._worker, self._weights, self._idle_seconds = worker, weights, idle_seconds
        self._refusal: NotReady | Failure | None = _loading("Starting its process on the cluster.")
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Queue[Reply]] = {}
        self._added: dict[int, ChatTask] = {}
        self._cancelled: set[int] = set()
        self._has_news = asyncio.Event()
        self._asked_at = time.monotonic()
        self._ends_at: float | None = None

    async def run(self) -> None:
        tasks = [asyncio.create_task(work) for work in (self._work(), self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            self._leave("Its replica has ended, and another starts.")
            self._worker.close()
            for replies in self._open.values():
                replies.put_nowait(Failure(cause="lost", message="The model's replica ended during the answer."))

    async def answer(self, task: ChatTask) -> AsyncGenerator[Reply, None]:
        """Closing this stops the answer."""
        self._asked_at = time.monotonic()
        if self._refusal or len(self._open) >= MOST_OPEN:
            yield self._refusal or Failure(cause="busy", message=f"The model has {MOST_OPEN} requests open already.")
            return
        number, has_ended = next(self._numbers), False
        self._open[number], self._added[number] = asyncio.Queue(), task
        self._has_news.set()
        try:
            while not has_ended:
                reply = await self._open[number].get()
                has_ended = is_last(reply)
                yield reply
        finally:
            del self._open[number]
            if not has_ended and not self._added.pop(number, None):
                self._cancelled.add(number)
                self._has_news.set()
            self._asked_at = time.monotonic()

    def leave_if_idle(self) -> bool:
        if self._idle_for() >= _PAUSE_SECONDS:
            self._leave("It is making way for another model.")
        return self._ends_at is not None

    async def _work(self) -> None:
        await self._worker.place(self._say_why)
        self._say(_loading("Reading its weights."))
        if failure := await self._worker.load(self._weights):
            self._worker.close()
            self._say(failure)
            await asyncio.sleep(_TELLING_SECONDS)  # Whoever waits asks again within this time.
            return
        self._say(None)
        self._asked_at = time.monotonic()
        running: set[int] = set()
        while True:
            if not running:
                await self._has_news.wait()
            self._has_news.clear()
            added, cancelled, self._added, self._cancelled = self._added, self._cancelled, {}, set()
            running = (running | added.keys()) - cancelled
            try:
                replies = await self._worker.advance(added, cancelled)
            except RunError as error:
                print(error, flush=True)
                return
            for number, reply in replies:
                if is_last(reply):
                    running.discard(number)
                if number in self._open:
                    self._open[number].put_nowait(reply)

    async def _watch(self) -> None:
        while self._ends_at is None or (self._open and time.monotonic() < self._ends_at):
            await asyncio.sleep(_WATCH_SECONDS)
            rival = await self._worker.rival()
            is_loading = isinstance(self._refusal, NotReady) and self._refusal.state == "loading"
            if rival == "job":
                self._leave("It is giving its device to a job.")
            elif rival and not is_loading:
                self.leave_if_idle()
            if self._idle_for() >= self._idle_seconds and not is_loading:
                self._leave("It was idle, and is loaded again.")

    def _idle_for(self) -> float:
        return 0 if self._open else time.monotonic() - self._asked_at

    def _leave(self, why: str) -> None:
        self._say(_loading(why))
        self._ends_at = self._ends_at or time.monotonic() + _GRACE_SECONDS

    def _say_why(self, why: str | None) -> None:
        self._say(NotReady(state="waiting", message=why) if why else _loading("Starting its process on the cluster."))

    def _say(self, refusal: NotReady | Failure | None) -> None:
        if self._ends_at is None and refusal != self._refusal:
            self._refusal = refusal
            print(refusal.message if refusal else "Ready.", flush=True)


def _loading(message: str) -> NotReady:
    return NotReady(state="loading", message=message)
