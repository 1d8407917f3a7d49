"""A Ray cluster, through its dashboard's HTTP API.

Ray's own client has no timeouts, reports every failure as one `RuntimeError`, and reads its token from the process's
environment; the reconciler has to tell "no answer" from "no such job".
"""

import json
import os
import re
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from mixtune.cluster import forked
from mixtune.cluster.capacity import NodeGroup, Resources
from mixtune_service.reasons import cause_in
from mixtune_service.scheduler import probe
from mixtune_service.scheduler.cluster import Capacity, ClusterUnavailable, RayJob, Submission
from mixtune_service.store.records import new_id

_LIMITS_SECONDS = 600
_PROBE_SECONDS = 120
_RETRY_SECONDS = 15


@dataclass(frozen=True)
class Address:
    url: str
    token: str | None


@dataclass(frozen=True)
class _AutoscalerLimits:
    """What the last probe of the autoscaler found."""

    head: str | None
    time: float
    groups: list[NodeGroup]
    failure: str | None = None


def token_from_environment() -> str | None:
    """Where Ray's own tools look for it."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return file.read_text().strip() if file.is_file() else None


class RayHttp:
    """`address` is asked before each request, since an embedded Ray moves when it restarts and a token may rotate."""

    def __init__(
        self, address: Callable[[], Address], python: str, *, embedded: bool = False, timeout: float = 15
    ) -> None:
        self._address = address
        self._python = python
        self._embedded = embedded
        self._http = httpx2.Client(timeout=timeout, trust_env=False)
        self._probing = threading.Lock()
        self._limits = _AutoscalerLimits(None, float("-inf"), [])

    def submit(self, submission: Submission) -> None:
        # With `exec`, Ray's signals and exit codes are the driver's own and not a shell's. `-P` keeps whatever lies in
        # the head's working folder off the import path. There is no `working_dir`, so nothing is ever uploaded.
        stand_in = ("-m", forked.__name__) if self._embedded else ()
        body = {
            "submission_id": submission.id,
            "entrypoint": "exec " + shlex.join([self._python, "-P", *stand_in, *submission.arguments]),
            "runtime_env": {"env_vars": dict(submission.environment)},
        }
        response = self._send("POST", "/api/jobs/", json=body)
        if "already exists" not in response.text:
            self._json(response)

    def job(self, submission_id: str) -> RayJob | None:
        details = self._about_job("GET", submission_id)
        if details is None:
            return None
        return RayJob(details["status"], details.get("driver_exit_code"), details.get("message") or "")

    def stop(self, submission_id: str) -> None:
        self._about_job("POST", submission_id, "/stop")

    def logs(self, submission_id: str) -> str | None:
        answer = self._about_job("GET", submission_id, "/logs")
        return None if answer is None else str(answer["logs"])

    def capacity(self, *, fresh: bool = False) -> Capacity:
        nodes = self._list("nodes", state="ALIVE")
        bundles = [bundle for group in self._list("placement_groups", state="CREATED") for bundle in group["bundles"]]
        head = next((node["node_id"] for node in nodes if node["is_head_node"]), None)
        return Capacity(
            nodes=[node["resources_total"] for node in nodes],
            taken=[_taken(node, bundles) for node in nodes],
            groups=() if self._embedded else self._node_groups(head, fresh),
        )

    def ping(self) -> None:
        self._json(self._send("GET", "/api/version", timeout=3))

    def close(self) -> None:
        self._http.close()

    def _node_groups(self, head: str | None, fresh: bool) -> list[NodeGroup]:
        with self._probing:
            known = self._limits
            max_age = _RETRY_SECONDS if known.failure else 5 if fresh else _LIMITS_SECONDS
            if head != known.head or time.monotonic() > known.time + max_age:
                try:
                    groups, failure = self._probe(), None
                except ClusterUnavailable as error:
                    groups, failure = [], error.message
                known = self._limits = _AutoscalerLimits(head, time.monotonic(), groups, failure)
        if known.failure:
            raise ClusterUnavailable(known.failure)
        return known.groups

    def _probe(self) -> list[NodeGroup]:
        probe_id, deadline = new_id("mixtune-limits"), time.monotonic() + _PROBE_SECONDS
        self.submit(Submission(probe_id, ["-m", probe.__name__], {}))
        while (job := self.job(probe_id)) and not job.has_ended:
            if time.monotonic() > deadline:
                self.stop(probe_id)
                raise ClusterUnavailable(f"Ray has not run a trivial job within {_PROBE_SECONDS} seconds.")
            time.sleep(0.2)
        output = self.logs(probe_id) or ""
        self._about_job("DELETE", probe_id)
        if job and job.exit_code is None and job.status == "FAILED":
            raise ClusterUnavailable(f"Ray's head takes no jobs, and may be shutting down ({cause_in(job.message)}).")
        if not (printed := re.search(f"^{probe.MARKER}(.*)", output, re.MULTILINE)):
            raise ClusterUnavailable(
                f"A trial job fails on Ray's head, which needs mixtune in MIXTUNE_PYTHON: {cause_in(output)}"
            )
        return [NodeGroup(**group) for group in json.loads(printed[1])]

    def _list(self, kind: str, *, state: str) -> list[dict[str, Any]]:
        query = {"detail": 1, "limit": 10_000, "filter_keys": "state", "filter_predicates": "=", "filter_values": state}
        return list(self._json(self._send("GET", f"/api/v0/{kind}", params=query))["data"]["result"]["result"])

    def _about_job(self, method: str, submission_id: str, suffix: str = "") -> Any:
        response = self._send(method, f"/api/jobs/{submission_id}{suffix}")
        # A proxy in front of Ray may answer 404 too, and taking that for Ray's word would start a job twice.
        unknown = response.status_code == 404 and f"{submission_id} does not exist" in response.text
        return None if unknown else self._json(response)

    def _send(self, method: str, path: str, **options: Any) -> httpx2.Response:
        address = self._address()
        headers = {"Authorization": f"Bearer {address.token}"} if address.token else {}
        try:
            return self._http.request(method, address.url + path, headers=headers, **options)
        except httpx2.RequestError as error:
            raise ClusterUnavailable(f"Ray does not answer ({str(error) or 'timed out'}).") from None

    def _json(self, response: httpx2.Response) -> Any:
        if response.status_code in (401, 403):
            raise ClusterUnavailable(
                "Ray refuses the service's token. Give the service the cluster's RAY_AUTH_MODE and RAY_AUTH_TOKEN."
            )
        if not response.is_success or "json" not in response.headers.get("content-type", ""):
            raise ClusterUnavailable(f"Ray answers {response.status_code} ({cause_in(response.text)}).")
        return response.json()


def _taken(node: dict[str, Any], bundles: list[dict[str, Any]]) -> Resources:
    here = [bundle["unit_resources"] for bundle in bundles if bundle.get("node_id") == node["node_id"]]
    return {**node["resources_total"], **{kind: sum(held.get(kind, 0) for held in here) for kind in ("CPU", "GPU")}}
