"""Joins the Ray cluster that is there, or starts an embedded one."""

import logging
import os
import socket
import tempfile
from pathlib import Path
from typing import Self

from mixtune.cluster.embedded import QUIET_ENV, EmbeddedRay
from mixtune.errors import RunError


def find_cluster() -> str | None:
    """`RAY_ADDRESS`, which every Ray job has, or the cluster that `ray start` left on this machine if it answers."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    record = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / "ray" / "ray_current_cluster"
    try:
        address = record.read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


class RayConnection:
    """Create it before Ray is imported, which reads its settings once. An embedded Ray starts in the background."""

    def __init__(self, workers: int) -> None:
        self._address = find_cluster()
        self._embedded = None
        for key, value in QUIET_ENV.items():
            os.environ.setdefault(key, value)
        if self._address is None:
            self._embedded = EmbeddedRay(cpus=max(os.cpu_count() or 1, workers), jobs_api=False, warm=True)
            os.environ.update(self._embedded.env)

    def connect(self) -> None:
        import ray

        address = self._embedded.wait().address if self._embedded else self._address
        if address and address.startswith(("ray://", "http")):
            raise RunError(
                f"RAY_ADDRESS is {address}, but the driver must run on a node of the cluster. "
                "Use: ray job submit --working-dir . -- mixtune train ..."
            )
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._embedded:
            self._embedded.stop()
