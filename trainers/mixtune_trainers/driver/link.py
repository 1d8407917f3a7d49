"""The line between the driver and its workers on Ray.

`ray.train.report` is a barrier that costs up to 2 s a call, so steps are reported through this actor instead. Messages
and workers' handles travel as bytes, which spares the actor's process from importing what they are made of.
"""

import asyncio
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_POSTING = threading.Lock()  # Not a link's own, which could then not be sent to workers.


class _Mailbox:
    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._arrived = asyncio.Event()
        self._values: dict[str, asyncio.Future[Any]] = {}
        self._workers: list[bytes] = []

    async def post(self, message: bytes) -> None:
        self._messages.append(message)
        self._arrived.set()

    async def take(self) -> list[bytes]:
        await self._arrived.wait()
        self._arrived.clear()
        messages, self._messages = self._messages, []
        return messages

    async def publish(self, key: str, value: Any) -> None:
        future = self._values.setdefault(key, asyncio.Future())
        if not future.done():
            future.set_result(value)

    async def lookup(self, key: str) -> Any:
        return await self._values.setdefault(key, asyncio.Future())

    async def enlist(self, worker: bytes) -> None:
        self._workers.append(worker)

    async def workers(self) -> list[bytes]:
        return self._workers


Key = Literal["rendezvous", "stop", "ended"]


class Link:
    """A handle that can be sent to workers. The actor lives on the driver's node, and dies with the driver."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        self._stop: Future[Any] | None = None
        self._posted: ray.ObjectRef[None] | None = None

    def post(self, message: object, *, wait: bool = False) -> None:
        """Ray keeps no order among an async actor's calls, so a message is sent once the one before has arrived."""
        with _POSTING:
            if self._posted is not None:
                ray.get(self._posted)
            self._posted = posted = self._actor.post.remote(pickle.dumps(message))
        if wait:
            ray.get(posted)

    def stop_requested(self) -> bool:
        self._stop = self._stop or self.lookup("stop").future()
        return self._stop.done()

    def next_messages(self) -> "Future[list[bytes]]":
        taken: Future[list[bytes]] = self._actor.take.remote().future()
        return taken

    def publish(self, key: Key, value: object) -> None:
        self._actor.publish.remote(key, value)

    def lookup(self, key: Key) -> "ray.ObjectRef[Any]":
        """Resolves once the value has been published."""
        reference: ray.ObjectRef[Any] = self._actor.lookup.remote(key)
        return reference

    @contextmanager
    def enlisted(self) -> Iterator[None]:
        """Lets the driver end the calling worker, even while it hangs, and free its placement group."""
        worker = ray.get_runtime_context().current_actor, ray.util.get_current_placement_group()
        self._actor.enlist.remote(pickle.dumps(worker))
        try:
            yield
        finally:
            self.publish("ended", True)

    def close(self) -> None:
        """Ends the workers too. If Ray Train's controller was lost, nothing else would free their resources."""
        enlisted = [pickle.loads(worker) for worker in ray.get(self._actor.workers.remote())]
        for actor, _ in enlisted:
            ray.kill(actor)
        if enlisted:
            ray.util.remove_placement_group(enlisted[0][1])
        ray.kill(self._actor)


class Inbox:
    """The driver's end. One call stays open until a message comes, so that a silence costs the actor nothing."""

    def __init__(self, link: Link) -> None:
        self.finished: Future[None] = Future()
        """To be set once the workers have ended."""
        self._link = link
        self._next = link.next_messages()

    def take(self, seconds: float) -> list[Any]:
        """The messages that came since the last call, waiting up to `seconds` for the first. When finished, all."""
        if not self.finished.done():
            events: list[Future[Any]] = [self._next, self.finished]
            wait(events, seconds, FIRST_COMPLETED)
            return self._received() if self._next.done() else []
        self._link.post(None)  # It arrives behind whatever the actor has.
        messages = self._received()
        while all(message is not None for message in messages):
            messages += self._received()
        return [message for message in messages if message is not None]

    def _received(self) -> list[Any]:
        messages, self._next = self._next.result(), self._link.next_messages()
        return [pickle.loads(message) for message in messages]
