"""The light client in an environment that has its declared dependencies and nothing else."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

from tests.deploy.laptop import linked_environment
from tests.service.site import step
from tests.service.test_client import write_spec

ROOT = Path(__file__).parents[2]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_it_asks_for_the_versions_that_the_whole_product_does():
    light, whole = project(ROOT / "client"), project(ROOT)["dependencies"]
    assert set(light["dependencies"]) <= set(whole)
    (ray,) = light["optional-dependencies"]["ray"]
    assert [one.partition("]")[2] for one in whole if one.startswith("ray[")] == [ray.partition("]")[2]]


def test_it_submits_follows_and_downloads_and_says_what_needs_the_whole_product(site, tmp_path):
    python, packages = linked_environment(tmp_path / "venv", *project(ROOT / "client")["dependencies"])
    shutil.copytree(ROOT / "mixtune", packages / "mixtune")
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.jsonl").write_text('{"text": "a"}\n')
    spec = write_spec(tmp_path, "rows")

    with site.listening() as url:

        def mixtune(*arguments, code=0):
            environment = {"MIXTUNE_URL": url, "PATH": os.defpath}
            command = [python, "-m", "mixtune", *arguments]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == code, done.stderr
            return done.stderr if code else done.stdout.strip()

        job_id = mixtune("submit", spec)
        site.reconcile()
        site.write(job_id, step(1))
        site.succeed(job_id)
        mixtune("watch", job_id)
        assert (Path(mixtune("download", job_id)) / "adapter_config.json").exists()
        assert "mixtune-client only talks to a service" in mixtune("train", spec, "--output", "run", code=2)
