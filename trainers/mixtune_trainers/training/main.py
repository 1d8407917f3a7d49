"""A worker from its start to its end. Whatever goes wrong is told to the driver, which decides what follows."""

import os
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import ray
import ray.train
from ray._private.utils import get_num_cpus
from ray.exceptions import RayActorError

from mixtune.errors import RunError, UserError
from mixtune.runs.checkpoints import read_manifest
from mixtune.runs.events import NoticeEvent
from mixtune.runs.folder import RunFolder
from mixtune_trainers.imports import heavy_imports
from mixtune_trainers.link import Link
from mixtune_trainers.training.messages import SHARED_FOLDER_ADVICE, Assignment, Failure, Joined, Loaded

if TYPE_CHECKING:
    from mixtune_data.feeder import Feeder
    from mixtune_trainers.training.trainer import Trainer

_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
_BROKEN_COLLECTIVE_SIGNS = ("gloo/transport", "ncclRemoteError", "communicator was aborted")


def work(assignment: Assignment, feeder: "Feeder", link: Link) -> None:
    link.enlist()
    rank = ray.train.get_context().get_world_rank()
    link.post(Joined(rank, ray.get_runtime_context().get_node_id(), os.getpid()))
    loop = None
    try:
        _require_storage(assignment.folder)
        loop = _load(assignment, link)
        loop.run(feeder.batches(loop.engine.data_rank, changes=loop.weight_changes))
        link.flush()
    except Exception as error:
        link.post(_failure(error, rank, loop.shrinkable_tokens() if loop else None), wait=True)
        raise


def _load(assignment: Assignment, link: Link) -> "Trainer":
    # Imported here, so that Ray Train's controller can unpickle `work` without torch.
    with heavy_imports():
        from mixtune_trainers.engine.engine import Engine
        from mixtune_trainers.step.process import tune_process
        from mixtune_trainers.training.group import join
        from mixtune_trainers.training.trainer import Trainer

    _install(assignment.code)
    group = join(link, assignment.layout.device)
    neighbours = ray.train.get_context().get_local_world_size()
    tune_process(int(os.environ.get("MIXTUNE_THREADS") or max(1, _cores() // neighbours)))
    engine = Engine(assignment.spec, assignment.layout)
    if assignment.state.step:
        checkpoint = assignment.folder.checkpoint(assignment.state.step)
        manifest = read_manifest(checkpoint)
        assert manifest, "the driver has checked this checkpoint"
        engine.restore(checkpoint, manifest)
    loop = Trainer(assignment, engine, group, link)
    group.gather(None)
    if group.rank == 0:
        for message in engine.notices:
            link.post(NoticeEvent(level="info", message=message))
        link.post(Loaded())
    return loop


def _cores() -> int:
    """Within the container's quota and the process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, int(get_num_cpus()))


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


def _install(code: dict[str, bytes]) -> None:
    if code:
        root = Path(tempfile.mkdtemp(prefix="mixtune-code-"))
        for name, source in code.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        sys.path.insert(0, str(root))


def _failure(error: Exception, rank: int, shrinkable_tokens: int | None) -> Failure:
    if isinstance(error, UserError | RunError):
        return Failure("user" if isinstance(error, UserError) else "fatal", str(error))
    details = "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
        return Failure("memory", f"Worker {rank} ran out of memory.", shrinkable_tokens, details)
    if isinstance(error, RayActorError):
        return Failure("other", "The feeder, which makes the batches, was lost.", details=details)
    if any(sign in str(error) for sign in _BROKEN_COLLECTIVE_SIGNS):
        return Failure("contact", f"Worker {rank} lost contact with another worker.", details=details)
    first_line = str(error).strip().partition("\n")[0][:300]
    return Failure("other", f"Worker {rank} failed with {type(error).__name__}: {first_line}", details=details)
