"""Stands in for a Python command that the fork server runs, and is that command itself if the server will not.

    python -m mixtune.cluster.forked -m MODULE [ARGUMENT ...]

It passes signals on, and ends as the command does. It must start quickly, so it imports only the standard library.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

SOCKET_VARIABLE = "MIXTUNE_FORK_SERVER"
STREAMS = (0, 1, 2)
_WAIT_SECONDS = 40  # For a server that is still importing. Ray gives a worker 60 to start.
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_forked(arguments: Sequence[str], env: Mapping[str, str]) -> None:
    """Returns only if nothing was run."""
    if SOCKET_VARIABLE not in env:
        return
    request = {"python": sys.executable, "arguments": arguments, "env": dict(env), "folder": os.getcwd()}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.settimeout(_WAIT_SECONDS)
            server.connect(env[SOCKET_VARIABLE])
            server.recv(32)  # It is ready.
            server.settimeout(None)
            signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # Until it is known whom they are for.
            socket.send_fds(server, [json.dumps(request).encode()], STREAMS)
            child = int(server.recv(32))
        except (OSError, ValueError):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
            return
        _stand_in(child, server)


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def _stand_in(child: int, server: socket.socket) -> NoReturn:
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _frame: signal_group(child, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    if not (answer := server.recv(32)):  # The server is gone, and nobody could tell how the command ends.
        signal_group(child, signal.SIGKILL)
    if (code := int(answer or -signal.SIGKILL)) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    run_forked(sys.argv[1:], os.environ)
    os.execv(sys.executable, [sys.executable, "-P", *sys.argv[1:]])
