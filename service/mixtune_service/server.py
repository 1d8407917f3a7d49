"""`mixtune serve`: the API, and the loops that run beside it."""

import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

import uvicorn

from mixtune.errors import UserError
from mixtune_service.api.app import create_app
from mixtune_service.api.context import Service
from mixtune_service.background import team_loops
from mixtune_service.chat.replicas import sweep_replicas
from mixtune_service.deletion import sweep
from mixtune_service.inputs import require_readable
from mixtune_service.outside_runs import give_up_silent
from mixtune_service.scheduler.ray_http import Address, RayHttp, token_from_environment
from mixtune_service.scheduler.ray_supervisor import RaySupervisor
from mixtune_service.scheduler.reconciler import Reconciler
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.records import new_id
from mixtune_service.store.store import Store, open_store
from mixtune_service.task_runner import KINDS, TaskRunner

log = logging.getLogger(__name__)


def serve(settings: ServiceSettings, host: str, port: int) -> None:
    """Returns after SIGTERM or Ctrl-C. Jobs on an outside Ray go on; those on the embedded one are saved first."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("mixtune_service").setLevel(logging.INFO)
    _check(settings)
    with ExitStack() as stack:
        store = open_store(settings)
        stack.callback(store.database.close)
        stack.enter_context(store.database.serving(own_ray=not settings.ray_url))
        if settings.admin_key:
            store.keys.adopt_admin_key(settings.admin_key.get_secret_value().strip())
        _check_storage(store)
        listener = stack.enter_context(_listen(host, port, open_to_all=not store.keys.any_made()))
        cluster = _connect(settings, stack)
        reconciler = Reconciler(store, cluster, settings.internal_url or _url(listener))
        service = Service(store, cluster, reconciler)
        with _loops(service):
            log.info("Serving on %s (API docs at /docs); runs are kept in %s", _url(listener), store.places.root)
            _Server(service).run([listener])
        if not settings.ray_url:
            log.info("Shutting down; running jobs save first, and go on at the next start. Ctrl-C again to skip that.")
            reconciler.drain()


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        options = uvicorn.Config(
            create_app(service), log_config=None, access_log=False, proxy_headers=False, timeout_graceful_shutdown=10
        )
        super().__init__(options)
        self._stopping = service.stopping

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's own, this does not raise the signal again afterwards, which would skip the saving.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        self._stopping.set()


@contextmanager
def _loops(service: Service) -> Iterator[None]:
    runner = TaskRunner(service.store, service.stopping)
    work: list[tuple[Callable[[], None], float]] = [
        (service.reconciler.reconcile, 1),
        (partial(sweep, service.store), 60),
        (partial(sweep_replicas, service.store, service.cluster), 60),
        (partial(give_up_silent, service.store, time.time()), 60),
        *((partial(runner.run_waiting, kind), 1) for kind in KINDS),
        *team_loops(service.store, service.cluster),
    ]
    threads = [threading.Thread(target=_repeat, args=(*loop, service.stopping), daemon=True) for loop in work]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        service.stopping.set()
        for thread in threads:
            thread.join(timeout=5)  # Each is safe to cut off at any point.


def _repeat(action: Callable[[], None], seconds: float, stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            action()
        except Exception:
            log.exception("A background pass failed, and will be repeated")
            stopping.wait(5)
        stopping.wait(seconds)


def _connect(settings: ServiceSettings, stack: ExitStack) -> RayHttp:
    if url := settings.ray_url:
        cluster = RayHttp(lambda: Address(url, token_from_environment()), settings.python)
    else:
        own = stack.enter_context(RaySupervisor(settings.embedded_cpus, warm=settings.embedded_warm))
        cluster = RayHttp(own.address, settings.python, embedded=True)
    stack.callback(cluster.close)
    return cluster


def _check(settings: ServiceSettings) -> None:
    if settings.default_replay:
        try:
            require_readable("replay", settings.default_replay, settings)
        except UserError as error:
            raise UserError(f"MIXTUNE_DEFAULT_REPLAY: {error}") from None


def _check_storage(store: Store) -> None:
    trial = store.places.root / new_id("trial")
    try:
        trial.write_bytes(b"Can the service write here?")
        trial.delete()
    except OSError as error:
        raise UserError(f"Cannot write to {store.places.root}: {error}. Check MIXTUNE_STORAGE.") from None


def _listen(host: str, port: int, *, open_to_all: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if open_to_all and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(
                f"No API key has been made, so anyone who can reach {host} could use the cluster. Make one with "
                "`mixtune keys create --team NAME`, or leave out --host."
            )
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol; with it on, a reply waits 40 ms.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
