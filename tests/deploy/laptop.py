"""A virtual environment that holds `ray[default]` and nothing else, linked from the packages installed here."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement


def _needed(requirement, found):
    wanted = (requirement.name.lower(), tuple(sorted(requirement.extras)))
    if wanted not in found:
        found[wanted] = distribution = importlib.metadata.distribution(requirement.name)
        for other in map(Requirement, distribution.requires or ()):
            if not other.marker or any(other.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
                _needed(other, found)
    return found.values()


def linked_environment(folder, *requirements):
    """Its Python, and the folder of its packages."""
    venv.create(folder, symlinks=sys.platform != "win32")
    packages, found = Path(sysconfig.get_path("purelib", "venv", {"base": folder})), {}
    for requirement in requirements:
        for distribution in _needed(Requirement(requirement), found):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (packages / name).exists():
                    (packages / name).symlink_to(distribution.locate_file(name))
    return folder / "bin/python", packages


class Laptop:
    def __init__(self, folder, dashboard_url):
        self.project = folder / "project"
        self.project.mkdir()
        self._python, _ = linked_environment(folder / "venv", "ray[default]")
        access = {name: os.environ[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        self._env = {**access, "HOME": str(folder), "PATH": "/usr/bin:/bin", "RAY_API_SERVER_ADDRESS": dashboard_url}

    def python(self, *arguments):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([self._python, *arguments], cwd=self.project, env=self._env, **output)

    def ray_job(self, *arguments):
        """`ray job ...`, started in the project's folder."""
        return self.python("-m", "ray.scripts.scripts", "job", *arguments)


def output_of(process, code=0):
    with process:
        try:
            output = process.communicate(timeout=800)[0]
        finally:
            process.kill()
    assert process.returncode == code, output
    return output
