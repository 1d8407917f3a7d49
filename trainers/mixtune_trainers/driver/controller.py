"""Ray Train, without the parts whose work mixtune does itself.

Each of Ray's actors is a process that wakes a hundred times a second, and every time it stalls a CPU worker.
"""

from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy, NoopDecision
from ray.train.v2._internal.execution.worker_group import WorkerGroupState
from ray.train.v2.api.callback import RayTrainCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from mixtune_trainers.driver.link import Link

TRAIN_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # Once a worker has ended. Until then `_Policy` waits longer.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The driver watches for draining nodes itself.
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_POLL_SECONDS = 2


class LeanTrainer(DataParallelTrainer):
    def __init__(self, link: Link, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, backend_config=_SharedGpusConfig(), **options)
        self._link = link

    def _create_default_callbacks(self) -> list[RayTrainCallback]:
        """Without two whose work `Feeder` and `Link.close` do."""
        unused = DatasetsCallback | PlacementGroupCleanerCallback
        return [one for one in super()._create_default_callbacks() if not isinstance(one, unused)]

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        policy = _Policy(self._link, self.scaling_config)
        return super()._initialize_and_run_controller(**options | {"scaling_policy": policy})


class _Policy(FixedScalingPolicy):
    """It runs in Ray Train's controller, after each poll of the workers."""

    def __init__(self, link: Link, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._link = link
        self._ended: Future[Any] | None = None

    def make_decision_for_running_worker_group(self, worker_group_state: WorkerGroupState, *_: Any, **__: Any) -> Any:
        if self._ended is None:
            ray.kill(worker_group_state.sync_actor)  # It serves `ray.train.report`, which no worker calls.
            self._ended = self._link.lookup("ended").future()
        wait([self._ended], _POLL_SECONDS)
        return NoopDecision()

    def after_controller_start(self, *_: Any, **__: Any) -> None:
        """Starts no coordinator. The autoscaler sees the placement groups: the driver's, and then the workers'."""

    def _maybe_send_resource_request(self) -> None:
        pass


class _SharedGpus(Backend):
    """Workers form their own process group. NCCL needs each to see its neighbours' GPUs."""

    share_cuda_visible_devices = True


class _SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus
