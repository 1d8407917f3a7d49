"""Runs the extractors in a process of their own, so that a file that makes one crash, hang or swell costs only itself.

Run as a module, this is that process.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import weakref
from contextlib import suppress

from mixtune.errors import RunError
from mixtune_data.documents.document import Document, Original, refused
from mixtune_data.documents.extractors import extract

MAX_CPU_SECONDS = 120
MAX_MEMORY_BYTES = 4 << 30
GAVE_UP = refused(
    "too_complex",
    f"Reading the file failed, or took over {MAX_CPU_SECONDS} s or {MAX_MEMORY_BYTES >> 30} GiB. "
    "Split it, or save it again.",
)

_idle: list["_Child"] = []
os.register_at_fork(after_in_child=_idle.clear)


def extract_apart(original: Original) -> Document:
    """Any number of threads may call this. Each gets a process, which stays for the next call."""
    try:
        child = _idle.pop()
    except IndexError:
        child = _Child()
    try:
        document = child.ask(original)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        return GAVE_UP
    _idle.append(child)
    if isinstance(document, ImportError):
        raise RunError(f"Documents cannot be read: {document}. Install mixtune again.")
    return document


def release() -> None:
    """Ends the processes that wait."""
    _idle.clear()


class _Child:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RAYON_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _end, self._process, os.getpid())

    def ask(self, original: Original) -> Document | ImportError:
        assert self._process.stdin
        assert self._process.stdout
        pickle.dump(original, self._process.stdin)
        self._process.stdin.flush()
        answer: Document | ImportError = pickle.load(self._process.stdout)
        return answer


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        with suppress(BrokenPipeError), process:
            process.kill()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        original = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # Its signal ends the process, also in native code.
        try:
            pickle.dump(extract(original), answers)
        except ImportError as error:
            pickle.dump(error, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
