"""The process that holds an embedded Ray: it prints Ray's addresses, and ends all of it when its stdin closes."""

import json
import logging
import os
import shutil
import site
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from mixtune.cluster import start_worker
from mixtune.cluster.embedded import CPU_MEMORY_ENV
from mixtune.cluster.forked import SOCKET_VARIABLE
from mixtune.cluster.gpus import offer_amd_gpus

_SETTINGS = {
    # A worker that Ray starts ahead by itself has no job's environment, so none of ours could use it.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Nothing reads these, and whatever wakes up here stalls all threads of a CPU worker.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}
# Nor what the dashboard and its agent collect.
_SELDOM = {
    "METRICS_RECORD_INTERVAL_S": "3600",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}


def main(folder: str, cpus: int, api: bool, warm: bool) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_end_with_owner, args=(folder,), daemon=True).start()
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # Some processes get another home.
    os.environ.update(_SELDOM)
    if warm:
        _start_fork_server(Path(folder) / "fork")

    import ray

    if warm:
        _start_workers_as_copies()
    _keep_ray_from_probing(Path(folder) / "home")
    _start_no_log_monitor()
    _start_less_of_the_dashboard(api)
    context: Any = ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=offer_amd_gpus(),
        include_dashboard=api,
        dashboard_host="127.0.0.1",
        dashboard_port=0,
        logging_level=logging.WARNING,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        _system_config=_SETTINGS,
    )
    # Without this record, which only `ray start` writes, a submitted job may be sent to another Ray on this machine.
    (Path(folder) / "ray_current_cluster").write_text(context.address_info["gcs_address"])
    dashboard = f"http://{context.dashboard_url}" if api else ""
    print(json.dumps([context.address_info["gcs_address"], dashboard]), file=answer, flush=True)

    vital = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
    while not psutil.wait_procs(vital, timeout=0)[0]:  # With a timeout it wakes 25 times a second.
        time.sleep(1)
    _end(folder)


def _start_fork_server(address: Path) -> None:
    """It listens from the start, so that a command which comes during its imports waits for them."""
    os.environ[SOCKET_VARIABLE] = str(address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen()
        server = ("-m", "mixtune.cluster.fork_server", str(listener.fileno()), "mixtune_trainers.preload")
        subprocess.Popen(
            [sys.executable, "-P", "-u", *server],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | CPU_MEMORY_ENV,
        )


def _start_workers_as_copies() -> None:
    from ray._private import services

    start_raylet: Any = services.start_raylet

    def with_our_script(*args: Any, **kwargs: Any) -> Any:
        ours = [start_worker.__file__ if str(one).endswith("setup_worker.py") else one for one in args]
        return start_raylet(*ours, **kwargs)

    services.start_raylet = with_our_script


def _start_no_log_monitor() -> None:
    """It looks at every log ten times a second, and no driver of ours asks for them."""
    from ray._private.node import Node

    Node.start_log_monitor = lambda _: None  # type: ignore[method-assign]


def _start_less_of_the_dashboard(api: bool) -> None:
    """Each of its parts is a process. The service calls two, and without `NodeHead` no job can be submitted."""
    from ray._private import services
    from ray._private.node import Node

    start_process: Any = services.start_ray_process

    def with_our_parts(command: list[str], kind: str, *args: Any, **kwargs: Any) -> Any:
        parts = ["--modules-to-load=JobHead,NodeHead,StateHead"] if kind == "dashboard" else []
        return start_process([*command, *parts], kind, *args, **kwargs)

    if api:
        services.start_ray_process = with_our_parts  # type: ignore[assignment]
    else:
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _keep_ray_from_probing(home: Path) -> None:
    """Ray asks cloud metadata addresses where it runs, unless `~/ray_bootstrap_config.yaml` exists.

    So its own processes get a private home with that file. The raylet starts the jobs, and they need the user's caches
    and credentials: it alone gets the real home back.
    """
    from ray._private import services

    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = str(Path.home())
    os.environ["HOME"] = str(home)
    start_raylet: Any = services.start_raylet

    def start_in_real_home(*args: Any, **kwargs: Any) -> Any:
        os.environ["HOME"] = real_home
        try:
            # `ray.init` cannot choose the job agent's port, and its fixed one may belong to another Ray.
            return start_raylet(*args, **kwargs | {"dashboard_agent_listen_port": 0})
        finally:
            os.environ["HOME"] = str(home)

    services.start_raylet = start_in_real_home


def _end_with_owner(folder: str) -> None:
    os.read(0, 1)
    _end(folder)


def _end(folder: str) -> NoReturn:
    """Kills this process's descendants. Ray holds nothing worth an orderly end: the run folder has it all."""
    family: set[psutil.Process] = set()
    # Suspending first keeps anyone from starting a child between the count and the kill.
    while newcomers := set(psutil.Process().children(recursive=True)) - family:
        family |= newcomers
        for process in newcomers:
            with suppress(psutil.Error):
                process.suspend()
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
