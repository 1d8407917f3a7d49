"""The service's embedded Ray, started again whenever it dies."""

import logging
import os
import threading
from typing import Self

from mixtune.cluster.embedded import EmbeddedRay
from mixtune.errors import RunError
from mixtune_service.reasons import cause_in
from mixtune_service.scheduler.cluster import ClusterUnavailable
from mixtune_service.scheduler.ray_http import Address
from mixtune_service.settings import without_secrets

log = logging.getLogger(__name__)


class RaySupervisor:
    def __init__(self, cpus: int | None, *, warm: bool) -> None:
        self._cpus, self._warm = cpus, warm
        self._address: Address | None = None
        self._why_away = "The embedded Ray is starting."
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_running, name="embedded-ray", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def address(self) -> Address:
        if (address := self._address) is None:
            raise ClusterUnavailable(self._why_away)
        return address

    def _keep_running(self) -> None:
        while not self._closing.is_set():
            try:
                with EmbeddedRay(cpus=self._cpus, env=without_secrets(os.environ), warm=self._warm) as ray:
                    log.info("The embedded Ray is up: process %d, Jobs API %s", ray.pid, ray.dashboard_url)
                    self._address = Address(ray.dashboard_url, ray.token)
                    while not self._closing.wait(0.5):
                        if not ray.alive():
                            log.warning("The embedded Ray has died; starting another")
                            break
                    self._address, self._why_away = None, "The embedded Ray is starting again."
            except (RunError, OSError) as error:
                log.error("%s", error)
                self._why_away = f"The embedded Ray failed to start, and is tried again ({cause_in(str(error))})."
                self._closing.wait(10)
