"""Real programs and real data that some tests need."""

import os
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


def require(name, *folders):
    """The program's path. Without it the test is skipped, but in CI it fails."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def real_data(variable="MIXTUNE_TEST_DATA"):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a folder")
    return Path(os.environ[variable])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def titled(title, root):
    """The descendants of the process `root` whose title, such as `ray::RayTrainWorker`, holds `title`."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(root).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * (title in " ".join(process.cmdline()[:1]))
    return found


def wait_until(condition, seconds=120, what="the condition", pause=0.1):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        time.sleep(pause)
    return value
