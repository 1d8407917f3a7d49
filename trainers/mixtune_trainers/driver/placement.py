"""Finding workers: waiting for them, asking the autoscaler for them, and noticing when more could join."""

import functools
import math
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixtune.cluster import state
from mixtune.cluster.capacity import need_of, never_fits
from mixtune.cluster.gpus import unused_gpu
from mixtune.errors import UserError
from mixtune.spec import ComputeSpec
from mixtune_trainers.sizing.devices import local_devices
from mixtune_trainers.sizing.layout import DeviceKind, Devices

_POLL_SECONDS = 0.2
# Ray's count of free resources lags behind a release by a moment.
_SETTLE_SECONDS = 2.0
_NODE_ANSWER_SECONDS = 60


def _devices_here(kind: DeviceKind, *, chosen: bool) -> Devices:
    if kind == "cpu" and not chosen and (gpu := unused_gpu()):
        raise UserError(
            f"{platform.node()} has {gpu}. To train on its CPU instead, set compute.device: cpu.", "compute.device"
        )
    return local_devices(kind)


class Placement:
    def __init__(self, compute: ComputeSpec) -> None:
        """Refuses a job that the cluster can never hold."""
        nodes, groups = list(state.total_resources().values()), state.node_groups()
        if reason := never_fits(compute, nodes, groups):
            raise UserError(reason, "compute.workers")
        self.need = need_of(compute, nodes, groups)
        self._compute = compute
        self._demands: list[PlacementGroup] = []

    def wait(self, on_wait: Callable[[str], None]) -> int:
        """Returns how many workers to start, once the minimum is free."""
        least = self._compute.min_workers
        while (free := self._settled_free()) < least:
            on_wait(f"Waiting for {least} x {self.need}; the cluster has {free} free.")
            try:
                self._demand(least)
                while not self._is_met():
                    time.sleep(_POLL_SECONDS)
            finally:
                self.release()
        return free

    def can_grow(self, workers: int) -> bool:
        """Asks for what is missing to the maximum: for the least that helps, and apart from that for the rest."""
        unit, missing = self._compute.sequence_parallel, self._compute.max_workers - workers
        for count in () if self._demands else (unit, missing - unit):
            if 0 < count <= missing:
                self._demand(count)
        return self._is_met()

    def release(self) -> None:
        while self._demands:
            remove_placement_group(self._demands.pop())

    def devices(self, workers: int) -> Devices:
        """What the workers will run on."""
        # CPU devices are nodes, and Ray packs workers onto as few of them as it can.
        fullest = max(1, *map(self.need.fits, state.total_resources().values()))
        return replace(self._one_device, count=workers if self.need.kind == "gpu" else math.ceil(workers / fullest))

    @functools.cached_property
    def _one_device(self) -> Devices:
        """The driver's own node may have no GPU, so a free one is asked."""
        found = functools.partial(_devices_here, self.need.kind, chosen=self._compute.device != "auto")
        if len(state.total_resources()) == 1 and self.need.kind == "cpu":
            return found()
        bundle = self.need.bundle
        options: dict[str, Any] = {"num_cpus": bundle.pop("CPU", 0), "num_gpus": bundle.pop("GPU", 0)}
        probe = ray.remote(max_calls=1)(lambda: found()).options(resources=bundle, **options)
        try:
            devices: Devices = ray.get(probe.remote())
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None  # Without the traceback that Ray adds to its message.
            raise
        return devices

    def await_verdict_on_nodes(self) -> None:
        """Waits for each node to answer or be declared dead. Until then Ray would place workers on a lost one."""
        ping = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
        answers = [
            ping.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
            for node, resources in state.total_resources().items()
            if self.need.fits(resources)
        ]
        for answer in answers:
            with suppress(RayError):
                ray.get(answer, timeout=_NODE_ANSWER_SECONDS)

    def _settled_free(self) -> int:
        unit, deadline = self._compute.sequence_parallel, time.monotonic() + _SETTLE_SECONDS
        while True:
            most = min(self._compute.max_workers, self.need.count(state.total_resources().values()))
            free = min(most, self.need.count(state.free_resources()))
            if free == most or time.monotonic() > deadline:
                return free - free % unit
            time.sleep(_POLL_SECONDS)

    def _demand(self, workers: int) -> None:
        """A pending placement group is what makes the autoscaler start nodes."""
        self._demands.append(placement_group([self.need.bundle] * workers))

    def _is_met(self) -> bool:
        return bool(self._demands) and placement_group_table(self._demands[0])["state"] == "CREATED"
