"""Imports what jobs need once, and starts each driver and worker of an embedded Ray as a copy of itself. Linux only.

    python -m mixtune.cluster.fork_server LISTENING_SOCKET MODULE

It runs no job itself, so a copy holds nothing of another's. A library reads its settings as it is imported, so a
command with other settings than the server's is refused, and starts as a new process.
"""

import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from unittest import mock

from mixtune.cluster.forked import STREAMS, signal_group
from mixtune.imports import heavy_imports

# What Ray and mixtune set for a job, and no compiled library reads as it is loaded.
_OF_A_JOB = re.compile(
    r"MIXTUNE_\w+|RAY_(JOB|TRAIN|EXPERIMENTAL_NOSET)_\w+|HF_(TOKEN|OIDC_RESOURCE)|HUGGING_FACE_HUB_TOKEN|SPT_NOENV"
    r"|RAY_(ADDRESS|RAYLET_PID|NODE_ID|LD_PRELOAD_ON_WORKERS|WARN_BLOCKING_GET_INSIDE_ASYNC)|PYTHON(UNBUFFERED|BREAKPOINT)"
)
_OF_A_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")
_REQUEST_BYTES = 2**20


class Preloaded(Protocol):
    """The module that the server is given."""

    READ_AGAIN: Collection[str]
    """The variables that `after_fork` applies."""

    def preload(self) -> None: ...

    def after_fork(self) -> None: ...


@dataclass(frozen=True)
class Settings:
    """The environment in which the imports were made."""

    before: Mapping[str, str]
    after: Mapping[str, str]
    read: Collection[str]
    free: Collection[str]
    """A command may have any value for these."""

    def conflicts(self, env: Mapping[str, str]) -> list[str]:
        """The variables with which the imports might have come out otherwise."""
        return sorted(
            name
            for name in env.keys() | self.before.keys()
            if env.get(name) not in (self.before.get(name), self.after.get(name))
            and name not in self.free
            and (name in self.read or not _OF_A_JOB.fullmatch(name))
            and not (name == "GLIBC_TUNABLES" and name not in env)  # Huge pages are good for any process.
        )

    def as_if_loaded(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**env, **{name: value for name, value in self.after.items() if self.before.get(name) != value}}


def load(name: str) -> tuple[Preloaded, Settings]:
    before, read, kind = dict(os.environ), set[str](), type(os.environ)
    lookup = kind.__getitem__

    def noted(environment: Any, variable: Any) -> Any:
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # These go through all variables.
            read.add(os.fsdecode(variable))
        return lookup(environment, variable)

    with heavy_imports(), mock.patch.object(kind, "__getitem__", noted):
        module: Any = importlib.import_module(name)
        module.preload()
    return module, Settings(before, dict(os.environ), read, (*module.READ_AGAIN, *_OF_A_SHELL))


@dataclass(frozen=True)
class Command:
    python: str
    arguments: list[str]
    env: dict[str, str]
    folder: str

    def run(self) -> None:
        """As `python -P` would."""
        if self.arguments[0] == "-m":
            sys.argv = self.arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = self.arguments
            runpy.run_path(sys.argv[0], run_name="__main__")


class Server:
    def __init__(self, listener: socket.socket, settings: Settings) -> None:
        self._listener, self._settings = listener, settings
        self._stand_ins: dict[int, socket.socket] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)

    def serve(self) -> Command:
        """Returns only in a copy, which then has the command's streams, environment and folder."""
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno())
        while True:
            ready = select.select([self._listener, self._woken, *self._stand_ins.values()], [], [])[0]
            for child in [child for child, stand_in in self._stand_ins.items() if stand_in in ready]:
                signal_group(child, signal.SIGKILL)  # A stand-in says nothing more, so it has died.
                self._stand_ins.pop(child).close()
            if self._woken in ready:
                self._woken.recv(4096)
                self._report_ends()
            if self._listener in ready and (command := self._accept()):
                return command

    def _report_ends(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if stand_in := self._stand_ins.pop(ended[0], None):
                    with stand_in, suppress(OSError):
                        stand_in.send(str(os.waitstatus_to_exitcode(ended[1])).encode())

    def _accept(self) -> Command | None:
        stand_in, streams = self._listener.accept()[0], list[int]()
        try:
            stand_in.send(b"ready")
            request, streams, _, _ = socket.recv_fds(stand_in, _REQUEST_BYTES, len(STREAMS))
            command = self._checked(Command(**json.loads(request)))
            child = os.fork()
        except (OSError, ValueError) as error:
            print(f"A command starts as a new process: {error}", file=sys.stderr)
            stand_in.close()
        else:
            if not child:
                self._become(command, stand_in, streams)
                return command
            self._stand_ins[child] = stand_in
        finally:
            for stream in streams:
                os.close(stream)
        return None

    def _checked(self, command: Command) -> Command:
        if command.python != sys.executable:
            raise ValueError(f"it asks for {command.python}")
        if conflicts := self._settings.conflicts(command.env):
            raise ValueError(f"it has its own {', '.join(conflicts)}")
        return command

    def _become(self, command: Command, stand_in: socket.socket, streams: list[int]) -> None:
        os.setsid()
        stand_in.send(str(os.getpid()).encode())
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in (stand_in, self._listener, self._woken, self._waker, *self._stand_ins.values()):
            own.close()
        for stream, number in zip(streams, STREAMS, strict=True):
            os.dup2(stream, number)
        os.chdir(command.folder)
        os.environ.clear()
        os.environ.update(self._settings.as_if_loaded(command.env))


def main(listener: str, name: str) -> None:
    module, settings = load(name)
    command = Server(socket.socket(fileno=int(listener)), settings).serve()
    module.after_fork()
    command.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
