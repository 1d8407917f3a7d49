"""A worker's side of the line to the driver. Whatever goes wrong is told to the driver, which decides what follows."""

import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Protocol, Self

from mixtune.errors import RunError, UserError
from mixtune_data.batch import Counts, Example
from mixtune_trainers.phases import ProgressMeter, RunPhase, stall_seconds
from mixtune_trainers.training.messages import Entered, Failure, Pulse

_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "MemoryError:")
_BROKEN_COLLECTIVE_SIGNS = ("gloo/transport", "ncclRemoteError", "communicator was aborted")


def is_out_of_memory(error: str) -> bool:
    return any(sign in error for sign in _OUT_OF_MEMORY_SIGNS)


class Channel(Protocol):
    def post(self, message: object, *, wait: bool = False) -> None:
        """With `wait`, returns once this and all earlier messages have arrived."""

    def stop_requested(self) -> bool: ...


class Messenger:
    def __init__(self, channel: Channel, rank: int) -> None:
        self.channel = channel
        self.rank = rank
        self.micro_batches: Sequence[Sequence[Example]] = []
        """Of the step that is under way."""
        self._metering = True
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._pulse_on_progress, name="pulse", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._ended.set()
        self.channel.post(self._failure(error) if isinstance(error, Exception) else Pulse(), wait=True)

    def report(self, message: object) -> None:
        """For what all ranks know alike."""
        if self.rank == 0:
            self.channel.post(message)

    def enter(self, phase: RunPhase) -> None:
        """From the first step on, only finished work counts as progress."""
        self._metering = phase is not RunPhase.FIRST_STEP
        self.channel.post(Entered(self.rank, phase))

    @contextmanager
    def metered(self) -> Iterator[None]:
        """For a long wait between steps."""
        before, self._metering = self._metering, True
        try:
            yield
        finally:
            self._metering = before

    def _pulse_on_progress(self) -> None:
        meter = ProgressMeter()
        while not self._ended.wait(min(stall_seconds() / 4, 15)):
            if meter.has_progressed() and self._metering:
                self.channel.post(Pulse())

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, UserError | RunError):
            return Failure("user" if isinstance(error, UserError) else "fatal", str(error))
        details = "".join(traceback.format_exception(error))
        if is_out_of_memory(f"{type(error).__name__}: {error}"):
            shrinkable = (Counts.of(examples).tokens for examples in self.micro_batches if len(examples) > 1)
            tokens = max(shrinkable, default=0) if self.micro_batches else None
            return Failure("memory", f"Worker {self.rank} ran out of memory.", tokens, details)
        if any(sign in str(error) for sign in _BROKEN_COLLECTIVE_SIGNS):
            return Failure("contact", f"Worker {self.rank} lost contact with another worker.", details=details)
        first_line = str(error).strip().partition("\n")[0][:300]
        return Failure("other", f"Worker {self.rank} failed with {type(error).__name__}: {first_line}", details=details)
