"""The line between the driver and its workers: reports go up, orders come down.

`ray.train.report` is a barrier that costs up to 2 s a call, so steps are reported through this actor instead. Reports
and workers' handles travel as bytes, which spares the actor's process from importing what they are made of.
"""

import asyncio
import pickle
from contextlib import suppress
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class _Mailbox:
    def __init__(self) -> None:
        self._reports: list[bytes] = []
        self._arrived = asyncio.Event()
        self._values: dict[str, asyncio.Future[Any]] = {}
        self._workers: list[bytes] = []

    async def post(self, report: bytes) -> None:
        self._reports.append(report)
        self._arrived.set()

    async def echo(self) -> None:
        """Calls from one process are served in order."""

    async def take(self, seconds: float) -> list[bytes]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), seconds)
        self._arrived.clear()
        reports, self._reports = self._reports, []
        return reports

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


Key = Literal["rendezvous", "stop"]


class Link:
    """A handle that can be sent to workers. The actor lives on the driver's node, and dies with the driver."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()

    def post(self, report: object, *, wait: bool = False) -> None:
        posted = self._actor.post.remote(pickle.dumps(report))
        if wait:
            ray.get(posted)

    def flush(self) -> None:
        """Returns once all that this process has posted has arrived."""
        ray.get(self._actor.echo.remote())

    def take(self, seconds: float) -> list[Any]:
        """The reports that came since the last call, waiting up to `seconds` for the first."""
        return [pickle.loads(report) for report in ray.get(self._actor.take.remote(seconds))]

    def publish(self, key: Key, value: object) -> None:
        self._actor.publish.remote(key, value)

    def lookup(self, key: Key) -> "ray.ObjectRef[Any]":
        """Resolves once the value has been published."""
        reference: ray.ObjectRef[Any] = self._actor.lookup.remote(key)
        return reference

    def enlist(self) -> None:
        """Lets the driver end the calling worker, even while it hangs."""
        self._actor.enlist.remote(pickle.dumps(ray.get_runtime_context().current_actor))

    def kill_workers(self) -> None:
        for worker in ray.get(self._actor.workers.remote()):
            ray.kill(pickle.loads(worker))

    def close(self) -> None:
        ray.kill(self._actor)
