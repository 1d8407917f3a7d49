"""Finding and starting replicas. Each is a Ray job, with a folder of the same name, and ends by itself.

Two services that start the same one at the same moment get two. Both then use the first, and the other falls idle.
"""

import hashlib
import logging
import threading
import time
from contextlib import suppress

import httpx2

from mixtune.runs.chat import ADDRESS_FILE, WEIGHTS_FILE, Address, NotReady
from mixtune.runs.storage import Location
from mixtune_service.chat.models import Target
from mixtune_service.reasons import cause_in
from mixtune_service.refusals import Conflict, Forbidden, OverLimit
from mixtune_service.scheduler.cluster import ClusterBackend, ClusterUnavailable, Submission
from mixtune_service.store.records import new_id
from mixtune_service.store.store import Store
from mixtune_service.team_access import grant

log = logging.getLogger(__name__)

_STARTING = NotReady(state="loading", message="Starting its process on the cluster.")
_CHANGING = threading.Lock()


def reach(target: Target, store: Store, cluster: ClusterBackend) -> Address | NotReady:
    """Starts a replica if there is none."""
    _require_allowed(target, store)
    described = f"{target.weights.model_dump_json()} {target.need}"
    prefix = f"mixtune-chat-{hashlib.sha256(described.encode()).hexdigest()[:16]}"
    with _CHANGING:
        folders = store.places.replicas(target.team).children()
        for folder in (folder for folder in folders if folder.name.startswith(prefix)):
            if _lives(folder, cluster):
                return _address(folder) or _STARTING
            _remove_ended(folder, cluster)
        others = [folder for folder in folders if _lives(folder, cluster)]
        if len(others) < (limit := store.settings.max_chat_models):
            _start(store.places.replicas(target.team) / new_id(prefix), target, store, cluster)
            return _STARTING
    if any(map(_leaves, others)):
        return NotReady(state="loading", message="Another model of your team is making way for it.")
    busy = f"Your team has {limit} models loaded and in use, which is all that MIXTUNE_MAX_CHAT_MODELS allows."
    return NotReady(state="waiting", message=busy)


def sweep_replicas(store: Store, cluster: ClusterBackend) -> None:
    """Removes what ended replicas leave: their address, and their copy of the team's secrets."""
    with suppress(ClusterUnavailable):
        for folder in (folder for team in store.places.all_replicas.children() for folder in team.children()):
            with _CHANGING:
                if not _lives(folder, cluster):
                    folder.delete()


def _require_allowed(target: Target, store: Store) -> None:
    if not store.settings.max_chat_models:
        raise Forbidden("The operator has turned chat off, with MIXTUNE_MAX_CHAT_MODELS=0. Download the model.")
    if target.need.kind == "gpu":
        account = store.usage.accounts(time.time())[target.team]
        hours = account.limits.gpu_hours
        if account.limits.gpus == 0 or (hours is not None and account.gpu_seconds >= 3600 * hours):
            raise OverLimit(f"The model needs a GPU, and team {target.team} is at its limit. See `mixtune usage`.")


def _start(folder: Location, target: Target, store: Store, cluster: ClusterBackend) -> None:
    (folder / WEIGHTS_FILE).write_bytes(target.weights.model_dump_json().encode())
    settings = (folder, store.settings.chat_idle_seconds, target.need.kind, target.need.accelerator or "")
    environment = target.served.environment | grant(target.team, folder / "secrets", store)
    cluster.submit(Submission(folder.name, ["-m", "mixtune_trainers.serving", *map(str, settings)], environment))
    log.info("replica=%s team=%s started on 1 x %s", folder.name, target.team, target.need)


def _lives(folder: Location, cluster: ClusterBackend) -> bool:
    job = cluster.job(folder.name)
    return job is not None and not job.has_ended


def _address(folder: Location) -> Address | None:
    try:
        return Address.model_validate_json((folder / ADDRESS_FILE).read_bytes())
    except FileNotFoundError:
        return None


def _remove_ended(folder: Location, cluster: ClusterBackend) -> None:
    """If one failed before it listened, the next would too. So that is told, once."""
    job, has_listened = cluster.job(folder.name), _address(folder) is not None
    folder.delete()
    if job and job.status == "FAILED" and not has_listened:
        cause = cause_in(cluster.logs(folder.name) or job.message)
        raise Conflict(f"The model's replica, the Ray job {folder.name}, did not start: {cause}")


def _leaves(folder: Location) -> bool:
    with suppress(httpx2.HTTPError):
        if address := _address(folder):
            headers = {"Authorization": f"Bearer {address.token}"}
            answer = httpx2.post(f"{address.url}/leave", headers=headers, trust_env=False, verify=False)
            return bool(answer.raise_for_status().json())
    return False
