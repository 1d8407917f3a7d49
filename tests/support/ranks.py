"""Run a function on several gloo ranks, forked from the test so that nothing is imported twice."""

import gc
import hashlib
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from mixtune.runs.storage import Location
from mixtune_trainers.step import build
from mixtune_trainers.step.check import check_shortcuts

_CHECKED = tempfile.TemporaryDirectory(prefix="checked-")
_WORTH_SHARING = ("deepspeed.", "pyarrow.", "transformers.models.")


@contextmanager
def forked(workers, call):
    """The processes of `workers` ranks that each run `call()`, and the folder where each leaves its result."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [context.Process(target=_rank, args=(rank, workers, folder, call)) for rank in range(workers)]
        for process in ranks:
            process.start()
        try:
            yield ranks, folder
        finally:
            for process in ranks:
                process.kill()
                process.join()
            for list_file in folder.glob("imported"):  # So that the next ranks need not import them again.
                for module in list_file.read_text().split():
                    with suppress(ImportError):
                        importlib.import_module(module)


def on_ranks(workers, function, *args, timeout=120, **kwargs):
    """Return each rank's `function(*args, **kwargs)`. The first exception is raised here; a hang is a TimeoutError."""
    with forked(workers, lambda: function(*args, **kwargs)) as (ranks, folder):
        return _results(ranks, folder, time.monotonic() + timeout)


def _results(ranks, folder, deadline):
    results = {}
    while waiting := {process.sentinel: rank for rank, process in enumerate(ranks) if rank not in results}:
        ended = wait(waiting, deadline - time.monotonic())
        if not ended:
            raise TimeoutError(f"ranks {sorted(waiting.values())} hang")
        for rank in map(waiting.get, ended):
            ranks[rank].join()
            assert ranks[rank].exitcode == 0, f"rank {rank} died with code {ranks[rank].exitcode}"
            results[rank] = pickle.loads((folder / str(rank)).read_bytes())
            if isinstance(results[rank], BaseException):
                raise results[rank]
    return [results[rank] for rank in range(len(ranks))]


def _checked_once(model, device):
    """A model's check takes a third of a tiny run, and tests/trainers/step tests it. So ranks share its result."""
    facts = (model.config.to_json_string(), model.config._attn_implementation, repr(model))
    file = Path(_CHECKED.name, hashlib.sha256(repr(facts).encode()).hexdigest())
    if not file.exists():
        Location(file).write_bytes(pickle.dumps(check_shortcuts(model, device)))
    return pickle.loads(file.read_bytes())


def _rank(rank, workers, folder, call):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), GLOO_SOCKET_IFNAME="lo")
    gc.freeze()  # Or the collector touches, and so copies, every page of the parent.
    if sys.platform == "linux":  # gloo's thread spins for a whole time slice when it preempts the holder of its lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)  # The parent's OpenMP threads do not survive a fork.
    build.check_shortcuts, modules = _checked_once, set(sys.modules)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
        result = call()
        dist.barrier()
    except Exception as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        result = error
    if rank == 0:
        late = [name for name in list(sys.modules) if name not in modules and name.startswith(_WORTH_SHARING)]
        Location(folder / "imported").write_bytes(" ".join(late).encode())
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)  # Skips the parent's exit handlers and gloo's teardown.
