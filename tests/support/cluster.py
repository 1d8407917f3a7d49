"""A Ray cluster of several nodes on loopback, each a `ray start` of its own, whose processes can be killed."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from mixtune.cluster.embedded import LOOPBACK_ENV
from tests.support.programs import free_port, titled, wait_until

RAY = str(Path(sys.executable).parent / "ray")
# One variable keeps Ray on 127.0.0.1 and also makes its command line decline to add nodes. This is that command line
# with the second effect alone turned off, so the nodes never look for a routable address.
RAY_ON_LOOPBACK = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
LEAVE_ACTOR = """
import ray
ray.init()
options = {"lifetime": "detached", "num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
ray.get(ray.remote(type("Left", (), {})).options(**options).remote().__ray_ready__.remote())
"""


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Node:
    def __init__(self, cluster, *options, env=None):
        self.folder = Path(tempfile.mkdtemp(prefix="node-", dir=cluster.folder))
        self.name = self.folder.name
        self._log = self.folder / "log"
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        start = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block"]
        command = [*start, "--node-ip-address=127.0.0.1", f"--temp-dir={self.folder}", *ports]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, f"--node-name={self.name}", "--object-store-memory=200000000", *options],
                env={**os.environ, **cluster.node_env, **(env or {})},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        def started():
            assert self.process.poll() is None, self._log.read_text()
            return "Ray runtime started" in self._log.read_text()

        wait_until(started, what="a Ray node")
        return self

    def processes(self, title):
        return titled(title, self.process.pid)

    def kill(self):
        if self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()


class Cluster:
    """A head that takes no work, and `nodes` nodes that hold one CPU worker each. `env` joins a process to it."""

    def __init__(self, nodes=2, *, dashboard=True, env=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home Ray does not probe cloud metadata addresses; its one report goes to a closed port.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.address, self.dashboard_url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(16)
        access = {**LOOPBACK_ENV, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self.env = {**access, "RAY_ADDRESS": self.address}
        self.node_env = {
            **access,
            "HOME": str(self.folder),
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_enable_worker_prestart": "false",
            "PATH": os.pathsep.join([str(Path(RAY).parent), os.environ["PATH"]]),
            **(env or {}),
        }
        self._dashboard, self._count = dashboard, nodes
        self.head, self.nodes = None, []

    def add_node(self, **options):
        self.nodes.append(Node(self, f"--address={self.address}", "--num-cpus=1", **options))
        return self.nodes[-1]

    def remove_node(self, node):
        self.nodes.remove(node)
        node.kill()

    def drain(self, node, seconds):
        """Tells Ray that the node will be preempted, as a cloud's notice would."""
        raylet = " ".join(node.processes("raylet")[0].cmdline())
        node_id = raylet.partition("--node_id=")[2].split()[0]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        command = [RAY, "drain-node", f"--node-id={node_id}", f"--deadline-remaining-seconds={seconds}", *reason]
        subprocess.run([*command, f"--address={self.address}"], env={**os.environ, **self.node_env}, check=True)

    def leave_actor_on_head(self):
        """As Ray Data does. An idle head ends by itself once it is drained."""
        subprocess.run([sys.executable, "-c", LEAVE_ACTOR], env={**os.environ, **self.node_env, **self.env}, check=True)

    def processes(self, title):
        return [process for node in [self.head, *self.nodes] for process in node.processes(title)]

    def __enter__(self):
        ports = [
            f"--port={self.address.rpartition(':')[2]}",
            f"--dashboard-port={self.dashboard_url.rpartition(':')[2]}",
        ]
        options = [f"--include-dashboard={self._dashboard}", f"--ray-client-server-port={free_port()}", *ports]
        try:
            self.head = Node(self, "--head", "--num-cpus=0", "--dashboard-host=127.0.0.1", *options)
            self.head.wait()
            for node in [self.add_node() for _ in range(self._count)]:
                node.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for node in filter(None, [*self.nodes, self.head]):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
