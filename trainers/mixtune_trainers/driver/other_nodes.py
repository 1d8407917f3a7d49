"""What the driver minds on a cluster of several nodes: that they share the run folder, and that its own may go."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import ray
from ray.exceptions import RayError

from mixtune.cluster.nodes import Node, live_nodes, on_each
from mixtune.cluster.state import draining_nodes
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder

SHARED_FOLDER_ADVICE = (
    "Give --output a bucket (s3://...) that every node has credentials for, or a volume that every node mounts."
)
_ANSWER_SECONDS = 30
_WATCH_SECONDS = 1.0


def require_shared(folder: RunFolder) -> None:
    """Before the data is prepared, by tasks that may run anywhere. Workers on later nodes check for themselves."""
    if not folder.location.local or not (others := _other_nodes()):
        return
    origin = str(folder.origin_file)
    answers = on_each(others, _ANSWER_SECONDS, lambda: os.path.exists(origin))
    if blind := [node.name for node, sees in zip(others, answers, strict=True) if sees is False]:
        raise UserError(f"The node {blind[0]} cannot see the run folder {folder}. {SHARED_FOLDER_ADVICE}")


@contextmanager
def stopping_with_node(say: Callable[[str], None]) -> Iterator[None]:
    """When a pod ends, Ray drains its node, but no signal reaches a job's driver. This sends one."""
    here, over = ray.get_runtime_context().get_node_id(), threading.Event()

    def watch() -> None:
        while not over.wait(_WATCH_SECONDS):
            with suppress(RayError):
                if here in draining_nodes():
                    say("The driver's node is shutting down.")
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    watcher = threading.Thread(target=watch, name="node-watch", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join(_WATCH_SECONDS)


def _other_nodes() -> list[Node]:
    return [node for node in live_nodes() if node.id != ray.get_runtime_context().get_node_id()]
