"""A command that the fork server runs behaves as a new process would."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from mixtune.cluster.forked import SOCKET_VARIABLE
from mixtune.runs.team_secrets import TeamAccess
from tests.support.programs import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fork server is for Linux.")

LIBRARY = """
import os
from mixtune_trainers.preload import READ_AGAIN, after_fork

def preload():
    global level
    import numpy.random, huggingface_hub.constants
    level = os.environ.get("MIXTUNE_LEVEL")
    os.environ["SET_ON_IMPORT"] = "1"
"""
FACTS = """
import json, os, sys
facts = {"copy": "library" in sys.modules, "arguments": sys.argv[1:], "folder": os.getcwd(), "env": dict(os.environ)}
print(json.dumps(facts | {"input": sys.stdin.read()}))
"""
WAITS = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


class ForkServer:
    def __init__(self, folder, address):
        (folder / "library.py").write_text(LIBRARY)
        (folder / "token").write_text("the-operators")
        self.folder = folder
        self.env = {"PYTHONPATH": str(folder), "HF_HOME": str(folder), SOCKET_VARIABLE: str(address)}
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"  # The command's file is written again and again.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(address))
            listener.listen()
            command = [sys.executable, "-m", "mixtune.cluster.fork_server", str(listener.fileno()), "library"]
            self.process = subprocess.Popen(command, env=self.env, pass_fds=[listener.fileno()])

    @contextmanager
    def started(self, code, *arguments, **env):
        (self.folder / "command.py").write_text(code)
        command = [sys.executable, "-m", "mixtune.cluster.forked", "-m", "command", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self.env | env, cwd="/", **pipes) as one:
            try:
                yield one
            finally:
                one.kill()

    def output(self, code, *arguments, **env):
        with self.started(code, *arguments, **env) as process:
            output, errors = process.communicate("typed", timeout=120)
        assert process.returncode == 0, errors
        return json.loads(output)


@pytest.fixture
def server(tmp_path, tmp_path_factory):
    server = ForkServer(tmp_path, tmp_path_factory.mktemp("s") / "s")
    yield server
    server.process.kill()
    server.process.wait()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_copy_has_the_commands_own_surroundings_and_none_of_the_last(server):
    facts = server.output(FACTS, "a b", "--c", MIXTUNE_JOB="first")
    assert (facts["copy"], facts["arguments"], facts["folder"], facts["input"]) == (True, ["a b", "--c"], "/", "typed")
    assert (facts["env"]["MIXTUNE_JOB"], facts["env"]["SET_ON_IMPORT"]) == ("first", "1")
    assert "MIXTUNE_JOB" not in server.output(FACTS)["env"]
    draw = "import random, numpy; print([random.random(), numpy.random.rand()])"
    assert len({*server.output(draw), *server.output(draw)}) == 4


def test_other_settings_than_those_of_the_imports_get_a_new_process(server):
    for name in ("MIXTUNE_LEVEL", "MKL_NUM_THREADS"):
        facts = server.output(FACTS, "a", **{name: "1"})
        assert (facts["copy"], facts["arguments"], facts["input"], facts["env"][name]) == (False, ["a"], "typed", "1")


def test_a_teams_copy_does_not_find_the_operators_hub_token(server):
    code = "import json, sys, huggingface_hub as hub; print(json.dumps(['library' in sys.modules, hub.get_token()]))"
    assert server.output(code, **TeamAccess("red").as_environment()) == [True, None]
    assert server.output(code, **TeamAccess("red", shared=("hub",)).as_environment()) == [True, "the-operators"]


def test_the_stand_in_ends_as_the_copy_does(server):
    for code, expected in {"raise SystemExit(3)": 3, "1 / 0": 1, "import os; os.kill(os.getpid(), 9)": -9}.items():
        with server.started(code) as process:
            assert process.wait(120) == expected
    with server.started("import signal; signal.signal(15, lambda *_: exit(7));" + WAITS) as process:
        assert int(process.stdout.readline()) != process.pid
        process.terminate()
        assert process.wait(120) == 7


def test_no_copy_outlives_its_stand_in_or_the_server(server):
    with server.started(WAITS) as process:
        copy = int(process.stdout.readline())
    wait_until(lambda: has_ended(copy), what="the copy's end")
    with server.started(WAITS) as process:
        copy = int(process.stdout.readline())
        server.process.kill()
        assert process.wait(120) == -signal.SIGKILL
    wait_until(lambda: has_ended(copy), what="the copy's end")
    assert server.output(FACTS)["copy"] is False


def test_rays_workers_are_copies_that_can_use_threads_and_share_no_ids(ray_driver):
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def facts(self):
            parent = psutil.Process().parent().cmdline()
            import torch

            torch.set_num_threads(2)
            total = float((torch.ones(2**20) * 2).sum())
            return "mixtune.cluster.fork_server" in parent, total, os.environ.get("OWN")

        def random_id(self):
            return ray.NodeID.from_random().hex()

    workers = [Worker.remote(), Worker.remote(), Worker.options(runtime_env={"env_vars": {"OWN": "1"}}).remote()]
    facts = ray.get([worker.facts.remote() for worker in workers], timeout=300)
    assert facts == [(True, 2**21, None), (True, 2**21, None), (False, 2**21, "1")]
    assert len(set(ray.get([worker.random_id.remote() for worker in workers]))) == 3
