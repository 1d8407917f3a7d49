"""One driver to a run folder. Its claim is a file that it keeps renewing, since a bucket offers no lock."""

import itertools
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.written import in_the_way

LEASE_SECONDS = 30.0
_RENEWALS_A_LEASE = 6


class _Claim(BaseModel):
    owner: str
    host: str
    pid: int
    pid_space: str | None
    """Equal for processes that see the same pids."""
    renewals: int = 0


@contextmanager
def claimed(
    folder: RunFolder, on_wait: Callable[[str], None], on_lost: Callable[[], None], lease: float = LEASE_SECONDS
) -> Iterator[None]:
    """Holds the folder. `on_lost` is called on another thread if a second driver took over while we were stalled."""
    if folder.claim_file.name in folder.foreign_files():
        raise in_the_way(folder.location, [folder.claim_file.name])
    _wait_out(folder, on_wait, lease)
    mine = _Claim(owner=uuid.uuid4().hex, host=socket.gethostname(), pid=os.getpid(), pid_space=_pid_space())
    _write(folder, mine)
    # Of two drivers that found the folder free at the same moment, the later write wins.
    time.sleep(0.1 if folder.location.local else 1)
    if (winner := _read(folder)) and winner.owner != mine.owner:
        raise _in_use(folder, winner)
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(folder, mine, released, on_lost, lease), name="claim", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(OSError):
            if (current := _read(folder)) and current.owner == mine.owner:
                folder.claim_file.delete()


def _wait_out(folder: RunFolder, on_wait: Callable[[str], None], lease: float) -> None:
    """Watches for a renewal instead of comparing times, so the machines' clocks need not agree."""
    first = _read(folder)
    if first is None or _is_dead(first):
        return
    on_wait(f"{folder} is claimed by process {first.pid} on {first.host}. Waiting up to {lease:g} s for that to lapse.")
    deadline = time.monotonic() + lease
    while time.monotonic() < deadline:
        time.sleep(lease / 60)
        current = _read(folder)
        if current is None:
            return
        if current != first:
            raise _in_use(folder, current)


def _renew(folder: RunFolder, mine: _Claim, released: threading.Event, lost: Callable[[], None], lease: float) -> None:
    for renewals in itertools.count(1):
        if released.wait(lease / _RENEWALS_A_LEASE):
            return
        # Trouble with the storage is reported by whoever next writes a checkpoint.
        with suppress(OSError):
            if (current := _read(folder)) and current.owner != mine.owner:
                lost()
                return
            _write(folder, mine.model_copy(update={"renewals": renewals}))


def _is_dead(claim: _Claim) -> bool:
    if claim.pid_space is None or claim.pid_space != _pid_space():
        return False
    try:
        return psutil.Process(claim.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _pid_space() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _in_use(folder: RunFolder, claim: _Claim) -> UserError:
    return UserError(
        f"{folder} is in use by a running mixtune (process {claim.pid} on {claim.host}). "
        "Stop that one first, or choose another --output."
    )


def _read(folder: RunFolder) -> _Claim | None:
    try:
        return _Claim.model_validate_json(folder.claim_file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _write(folder: RunFolder, claim: _Claim) -> None:
    folder.claim_file.write_bytes(claim.model_dump_json().encode())
