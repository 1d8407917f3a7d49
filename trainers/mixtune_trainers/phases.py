"""The phases of a run that can stall, and how a process tells that one is getting on."""

import os
import resource
import threading
import time
from contextlib import suppress
from enum import Enum

import psutil

_STORAGE = "The run folder's storage may have stopped answering"
_BYTES, _SHARE_OF_A_CORE = 1 << 20, 0.02
_MOST_COMPUTING = 12  # A loop without an end computes too, and so does a wait for a GPU.


def stall_seconds() -> float:
    return float(os.environ.get("MIXTUNE_STALL_SECONDS", 600))


class RunPhase(Enum):
    """What goes on, the likely cause of a stall, and how many times `stall_seconds` it may go without progress."""

    FINDING = "finding the model", "The Hub, or the storage that holds the model or the run, may not be answering", 2
    CONNECTING = "joining Ray", "Ray's head may be down, or the machine out of memory", 6
    CHECKING = "checking the model", "The model's own code may hang, or the Hub may not be answering", 1
    READING = "reading the data", "A source's server may not be answering, or Ray may have no room for tasks", 3
    AWAITING_ROWS = "waiting for rows", "Whatever writes the file for wait_for_rows may have stopped", 144
    SYNTHESIZING = "writing rows", "The writer's server may not be answering, or other jobs may hold every device", 18
    VERIFYING = "checking the last checkpoint", _STORAGE, 1
    QUEUEING = "waiting for workers", "Other jobs may hold the cluster, or it may be unable to start nodes", 144
    SIZING = "measuring the devices", "A node's GPU driver may hang, or another job may have taken the GPU", 6
    # The workers' phases, in their order.
    LAUNCHING = "starting the workers", "A node may be unable to start a process, or to install its environment", 6
    JOINING = "connecting the workers", "A firewall or a wrong network interface may keep them apart", 1
    LOADING = "loading the model", "Its download or disk may have stopped, or its own code may hang", 1
    RESTORING = "restoring the checkpoint", _STORAGE, 1
    SCORING = "scoring the reference", "A GPU or the network between the workers may have failed", 6
    WRITING = "writing the model's own answers", "A GPU or the network between the workers may have failed", 6
    FIRST_STEP = "evaluating, or taking the first step", "The data may not be arriving, or a worker be cut off", 6
    TRAINING = "training", "A GPU, the network between the workers or the storage may have failed", 1
    EXPORTING = "exporting the model and its report", _STORAGE, 3

    def __init__(self, doing: str, cause: str, patience: int) -> None:
        self.doing, self.cause, self.patience = doing, cause, patience

    @property
    def limit(self) -> float:
        return self.patience * stall_seconds()

    def stalled(self, seconds: float) -> str:
        return (
            f"The run hung while {self.doing}: nothing happened for {seconds:.0f} s. {self.cause}. "
            "MIXTUNE_STALL_SECONDS sets the limit."
        )


class ProgressMeter:
    """Whether this process gets on with something that does not report by itself, such as a download or an import."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._bytes, self._seconds = self._moved(), self._computed()
        self._asked = self._last_moved = time.monotonic()

    def has_progressed(self) -> bool:
        """Since the last call. The thresholds lie above what the threads of an idle process do."""
        now, moved, computed = time.monotonic(), self._moved(), self._computed()
        if moved - self._bytes >= _BYTES:
            self._last_moved = now
        busy = computed - self._seconds >= max(0.05, _SHARE_OF_A_CORE * (now - self._asked))
        self._bytes, self._seconds, self._asked = moved, computed, now
        return self._last_moved == now or (busy and now - self._last_moved < _MOST_COMPUTING * stall_seconds())

    def _moved(self) -> int:
        """Bytes of files that were read or written, and of memory that was first touched."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        moved = (usage.ru_minflt + usage.ru_majflt) * resource.getpagesize()
        with suppress(AttributeError, psutil.Error):  # Linux alone counts these.
            counters = self._process.io_counters()
            moved += counters.read_chars + counters.write_chars
        return moved

    def _computed(self) -> float:
        """By Python's other threads. Ray's own are never idle."""
        ours = {thread.native_id for thread in threading.enumerate() if thread is not threading.current_thread()}
        return sum(one.user_time + one.system_time for one in self._process.threads() if one.id in ours)
