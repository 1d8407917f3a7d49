"""Workers on Ray Train. An attempt is one fixed-size `fit()`, off the main thread and with Ray's own retries off."""

import functools
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import ray
import ray.train
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from mixtune.cluster.embedded import CPU_MEMORY_ENV
from mixtune.cluster.state import draining_nodes, usable_cores
from mixtune.errors import UserError
from mixtune.imports import heavy_imports
from mixtune.runs.folder import RunFolder
from mixtune.spec import ComputeSpec
from mixtune_data.feeder import Feeder
from mixtune_data.plan import DataPlan
from mixtune_data.streams import Stream
from mixtune_trainers.driver.code import install_sources
from mixtune_trainers.driver.controller import TRAIN_ENV, LeanTrainer
from mixtune_trainers.driver.link import Inbox, Link
from mixtune_trainers.driver.other_nodes import SHARED_FOLDER_ADVICE, require_shared, stopping_with_node
from mixtune_trainers.driver.placement import Placement
from mixtune_trainers.driver.worker_process import prepare_process
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.training.messages import Assignment, Joined
from mixtune_trainers.training.messenger import Messenger

_END_SECONDS = 60


def work(assignment: Assignment, feeder: Feeder, link: Link) -> None:
    """A worker from its start to its end."""
    context = ray.train.get_context()
    with link.enlisted(), Messenger(link, context.get_world_rank()) as messenger:
        link.post(Joined(ray.get_runtime_context().get_node_id()))
        _require_storage(assignment.folder)
        prepare_process(assignment.layout.device)
        # Imported here, so that Ray Train's controller can unpickle `work` without torch.
        with heavy_imports():
            from mixtune_trainers.driver.rendezvous import join_group
            from mixtune_trainers.step.process import tune_process
            from mixtune_trainers.training.trainer import Trainer
        install_sources(assignment.code)
        messenger.enter(RunPhase.JOINING)
        join_group(link, assignment.layout.device)
        tune_process(int(os.environ.get("MIXTUNE_THREADS") or max(1, usable_cores() // context.get_local_world_size())))
        Trainer(assignment, messenger).run(feeder.batches)


def _require_storage(folder: RunFolder) -> None:
    try:
        if folder.holds_run():
            return
        cause = ""
    except OSError as error:
        cause = f" ({error})"
    raise UserError(
        f"The worker on {socket.gethostname()} cannot see the run folder {folder}{cause}. {SHARED_FOLDER_ADVICE}"
    )


class RayLauncher(Placement):
    stream: Stream | None = None

    def __init__(self, compute: ComputeSpec) -> None:
        super().__init__(compute)
        self._last: RayWorkers | None = None
        for key, value in TRAIN_ENV.items():
            os.environ.setdefault(key, value)

    @contextmanager
    def serving(self, folder: RunFolder, warn: Callable[[str], None]) -> Iterator[None]:
        require_shared(folder)
        with stopping_with_node(warn):
            yield

    def launch(self, assignment: Assignment, plan: DataPlan) -> "RayWorkers":
        self._last = RayWorkers(assignment, plan, self)
        return self._last

    def wait(self, on_wait: Callable[[str], None]) -> int:
        if self._last:
            self._last.thread.join(_END_SECONDS)  # Until then Ray Train holds their resources.
            self.await_verdict_on_nodes()
        return super().wait(on_wait)


class RayWorkers:
    def __init__(self, assignment: Assignment, plan: DataPlan, placement: Placement) -> None:
        self._assignment = assignment
        self._placement = placement
        self._error: str | None = None
        self._link = Link()
        self._inbox = Inbox(self._link)
        state, layout = assignment.state, assignment.layout
        self._feeder = Feeder.start(
            plan, assignment.folder, state.position, layout.data_ranks, layout.micro_batch_tokens, state.weight_changes
        )
        self.thread = threading.Thread(target=self._run, name="fit", daemon=True)
        self.thread.start()

    def receive(self, seconds: float) -> list[object]:
        return self._inbox.take(seconds)

    def is_alive(self) -> bool:
        return not self._inbox.finished.done()

    def error(self) -> str | None:
        return self._error

    def reason_to_move(self, nodes: Collection[str], seconds_to_save: float, *, may_grow: bool) -> str | None:
        deadlines = [deadline for node, deadline in draining_nodes().items() if node in nodes]
        if deadlines and all(deadline is None or time.time() + seconds_to_save < deadline for deadline in deadlines):
            return "A node is being drained."
        if may_grow and self._placement.can_grow(self._assignment.layout.workers):
            return "There is room for more workers."
        return None

    def request_stop(self) -> None:
        self._link.publish("stop", True)

    def close(self) -> None:
        self._placement.release()
        self._link.close()
        self._feeder.stop()

    def _run(self) -> None:
        try:
            self._fit()
        except Exception as error:
            self._error = str(error)
        finally:
            self._inbox.finished.set_result(None)

    def _fit(self) -> None:
        need = self._placement.need
        function = functools.partial(work, self._assignment, self._feeder, self._link)
        scaling = ScalingConfig(
            num_workers=self._assignment.layout.workers,
            use_gpu=need.kind == "gpu",
            resources_per_worker={need.kind.upper(): 1},
            accelerator_type=need.accelerator,
        )
        never_retry = FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)
        # Ray Train stores nothing of ours, but insists on a folder.
        with tempfile.TemporaryDirectory(prefix="mixtune-train-", ignore_cleanup_errors=True) as scratch:
            run: Any = RunConfig(
                name="mixtune",
                storage_path=scratch,
                failure_config=never_retry,
                worker_runtime_env={"env_vars": CPU_MEMORY_ENV if need.kind == "cpu" else {}},
            )
            LeanTrainer(self._link, lambda: function(), scaling_config=scaling, run_config=run).fit()
