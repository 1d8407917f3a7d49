"""One fixed-size Ray Train `fit()`, off the main thread and with Ray's own retries off: the driver decides those."""

import functools
import tempfile
import threading
from typing import TYPE_CHECKING, Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2.api.callback import RayTrainCallback
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from mixtune.cluster.capacity import Need
from mixtune_trainers.driver.head_start import worker_env
from mixtune_trainers.link import Link
from mixtune_trainers.training.main import work
from mixtune_trainers.training.messages import Assignment

if TYPE_CHECKING:
    from mixtune_data.feeder import Feeder


class _SharedGpus(Backend):
    """Workers form their own process group. NCCL needs each to see its neighbours' GPUs."""

    share_cuda_visible_devices = True


class _SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[RayTrainCallback]:
        """Without the one that starts an actor to split datasets, which costs seconds: the feeder deals the data."""
        return [one for one in super()._create_default_callbacks() if not isinstance(one, DatasetsCallback)]


class Fit(threading.Thread):
    def __init__(self, assignment: Assignment, need: Need, feeder: "Feeder", link: Link) -> None:
        super().__init__(name="fit", daemon=True)
        self.error: Exception | None = None
        self._work = functools.partial(work, assignment, feeder, link)
        self._worker_env = worker_env(need)
        self._scaling = ScalingConfig(
            num_workers=assignment.layout.workers,
            use_gpu=need.kind == "gpu",
            resources_per_worker={need.kind.upper(): 1},
            accelerator_type=need.accelerator,
        )

    def run(self) -> None:
        never_retry = FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)
        function = self._work
        # Ray Train stores nothing of ours, but insists on a folder.
        with tempfile.TemporaryDirectory(prefix="mixtune-train-", ignore_cleanup_errors=True) as scratch:
            run: Any = RunConfig(
                name="mixtune",
                storage_path=scratch,
                failure_config=never_retry,
                worker_runtime_env={"env_vars": self._worker_env},
            )
            try:
                backend = _SharedGpusConfig()
                _Trainer(lambda: function(), backend_config=backend, scaling_config=self._scaling, run_config=run).fit()
            except Exception as error:
                self.error = error
