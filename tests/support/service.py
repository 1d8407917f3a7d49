"""A real `mixtune serve`, in a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2

from mixtune.client import Client
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from tests.support.programs import free_port, wait_until


class ServiceProcess:
    """Uses `ray` as an outside cluster, or embeds its own. `settings` are MIXTUNE_ variables, in lower case."""

    def __init__(self, home, ray=None, **settings):
        self.home = home
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_file = home.with_name(f"{home.name}.log")
        if ray:
            settings["ray_url"] = ray.dashboard_url
        self.env = {
            **os.environ,
            **({"RAY_AUTH_TOKEN": ray.token} if ray else {}),
            **{f"MIXTUNE_{name.upper()}": str(value) for name, value in settings.items()},
            "MIXTUNE_HOME": str(home),
            "MIXTUNE_URL": self.url,
            "HF_HUB_OFFLINE": "1",
        }

    def start(self):
        command = [sys.executable, "-m", "mixtune", "serve", "--port", str(self.port)]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, cwd=self.home.parent, stdout=log, stderr=log)
        wait_until(self._ready, what="the service")

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(timeout=120)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self, api_key=None):
        return Client(self.url, api_key)

    @contextmanager
    def started(self, *arguments, **env):
        """A `mixtune` command against this service, in the background."""
        command = [sys.executable, "-m", "mixtune", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self.env | env, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def command(self, *arguments, **env):
        with self.started(*arguments, **env) as process:
            output, errors = process.communicate(timeout=800)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def run_folder(self, job_id):
        return RunFolder(Location(self.home / "storage" / "jobs" / job_id / "run"))

    def log(self):
        return self.log_file.read_text()

    def _ready(self):
        assert self.process.poll() is None, self.log()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.url}/readyz", verify=False).is_success
        return False

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
