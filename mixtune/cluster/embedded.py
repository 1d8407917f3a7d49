"""A Ray of our own, for a machine without a cluster. It listens on loopback only and contacts nothing outside.

It runs under a process of its own (`head.py`), in its own session: Ctrl-C reaches only the owner, who can then save
before Ray goes. The head watches a pipe from its owner, so it also ends when the owner is killed.
"""

import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from mixtune.errors import RunError

LOOPBACK_ENV = {
    # Otherwise Ray replaces 127.0.0.1 with the machine's routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # By default Ray's workers yield to every other process, and on a busy machine a run would all but stand still.
    "RAY_worker_niceness": "0",
}
QUIET_ENV = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Huge pages, where the kernel gives them only on request. glibc reads this as the process starts.
CPU_MEMORY_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_LEAST_CPUS = 6
_START_SECONDS, _STOP_SECONDS = 600, 60


class EmbeddedRay:
    """Starts at once, in the background. Use it as a context manager, or call `wait` and `stop`.

    `cpus` are Ray's logical CPUs, of which a CPU worker holds one. `jobs_api` serves the Jobs API, which costs a
    second and 200 MB. `env` is the environment of everything that Ray starts (this process's by default).
    `warm` starts a fork server, where the system has what that needs.
    """

    def __init__(
        self,
        *,
        cpus: int | None = None,
        jobs_api: bool = True,
        env: Mapping[str, str] | None = None,
        warm: bool = False,
    ) -> None:
        base = {key: value for key, value in (os.environ if env is None else env).items() if key != "RAY_ADDRESS"}
        self.token = base.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        self.address = ""
        self.dashboard_url = ""
        self._settings = {**LOOPBACK_ENV, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        # Ray keeps sockets below this folder, and their paths may have about 100 bytes.
        short = len(tempfile.gettempdir()) <= 20
        self.folder = Path(tempfile.mkdtemp(prefix="mixtune-", dir=None if short else "/tmp"))
        options = {"folder": str(self.folder), "cpus": cpus or max(os.cpu_count() or 1, _LEAST_CPUS), "api": jobs_api}
        options["warm"] = warm and sys.platform == "linux"
        with (self.folder / "head.log").open("wb") as log:
            self._head = subprocess.Popen(
                [sys.executable, "-P", "-m", "mixtune.cluster.head", json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**QUIET_ENV, **base, **self._settings},
                start_new_session=True,
            )

    @property
    def env(self) -> dict[str, str]:
        """What a process needs in its environment, before it imports Ray, to join this cluster."""
        return {**self._settings, **({"RAY_ADDRESS": self.address} if self.address else {})}

    def wait(self) -> Self:
        """Returns once Ray accepts work."""
        if not self.address:
            assert self._head.stdout
            answered = select.select([self._head.stdout], [], [], _START_SECONDS)[0]
            line = self._head.stdout.readline() if answered else b""
            if not line:
                log = (self.folder / "head.log").read_text(errors="replace")
                raise RunError(f"The embedded Ray did not start. Its last words:\n{log[-2000:]}")
            self.address, self.dashboard_url = json.loads(line)
        return self

    def alive(self) -> bool:
        return self._head.poll() is None

    @property
    def pid(self) -> int:
        """Of the process that all of this Ray's processes descend from."""
        return self._head.pid

    def stop(self) -> None:
        """Ends every process of this Ray, and removes its folder."""
        for pipe in (self._head.stdin, self._head.stdout):
            assert pipe
            pipe.close()
        try:
            self._head.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._head.pid, signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.wait()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *error: object) -> None:
        self.stop()
