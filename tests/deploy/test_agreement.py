"""The manifests, the image, the docs' commands and the code name the same things."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import tomllib
import warnings
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.runtime_env import RuntimeEnv
from typer.main import get_command

from mixtune import __version__
from mixtune.cli.app import app
from mixtune.cluster.capacity import Need, NodeGroup, need_of, never_fits
from mixtune.spec import ComputeSpec, load_spec
from mixtune_service.settings import ServiceSettings, read_settings, without_secrets
from mixtune_trainers.sizing.devices import of_accelerator
from tests.deploy.image import copied, image_environment, instructions
from tests.deploy.manifests import EVERY_BUILD, OVERLAYS, ROOT, Build, container, documented_secrets
from tests.service.site import Site

every_build = pytest.mark.parametrize("name", EVERY_BUILD)
every_overlay = pytest.mark.parametrize("name", OVERLAYS)


def parsed(command):
    """The options of a `mixtune` command, by the real parser."""
    program, name, *arguments = command
    assert program == "mixtune"
    return get_command(app).commands[name].make_context(name, arguments).params


def ray_start_options():
    with warnings.catch_warnings(action="ignore"):  # It imports Ray Serve, which warns about its own code.
        from ray.scripts.scripts import start
    return start.params


def settings_of(build, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("MIXTUNE_")]:
        monkeypatch.delenv(variable)
    for variable, value in build.environment(build.api, documented_secrets()).items():
        monkeypatch.setenv(variable, value)
    return read_settings()


def groups_of(build):
    """What Ray's autoscaler makes of the RayCluster."""
    kinds = _derive_autoscaling_config_from_ray_cr(build.one("RayCluster"))["available_node_types"]
    return [NodeGroup(kind["resources"], kind["max_workers"]) for kind in kinds.values()]


@every_overlay
def test_every_variable_of_the_api_is_a_setting(name, monkeypatch):
    build = Build(name)
    given = {**image_environment(), **build.environment(build.api, documented_secrets())}
    ours = {variable.removeprefix("MIXTUNE_").lower() for variable in given if variable.startswith("MIXTUNE_")}
    assert ours <= set(ServiceSettings.model_fields)
    settings = settings_of(build, monkeypatch)
    assert settings.storage
    assert settings.admin_key
    assert settings.secrets_key
    assert settings.shared_secrets == ()


def test_ray_reads_every_variable_that_is_set_for_it():
    builds = [Build(name) for name in ("overlays/nvidia", "rayjob")]
    given = [*image_environment(), *(key for b in builds for key in b.environment(b.head, documented_secrets()))]
    files = (
        "_private/ray_constants.py",
        "_common/usage/usage_lib.py",
        "_common/usage/usage_constants.py",
        "dashboard/modules/job/job_supervisor.py",
    )
    source = "".join((Path(ray.__file__).parent / file).read_text() for file in files)
    assert [name for name in given if name.startswith("RAY_") and f'"{name}"' not in source] == []


@every_overlay
def test_addresses_and_ports_meet(name, monkeypatch):
    build = Build(name)
    settings, api, service = settings_of(build, monkeypatch), container(build.api), build.one("Service", "mixtune")
    serve, (port,), (exposed,) = parsed(api["command"]), api["ports"], service["spec"]["ports"]
    assert (serve["host"], serve["port"]) == ("0.0.0.0", port["containerPort"])
    assert exposed["targetPort"] == port["name"]
    assert service["spec"]["selector"] == build.api["metadata"]["labels"]
    assert settings.internal_url == f"http://{service['metadata']['name']}:{exposed['port']}"

    cluster = build.one("RayCluster")["metadata"]["name"]
    dashboard = next(option.default for option in ray_start_options() if option.name == "dashboard_port")
    assert settings.ray_url == f"http://{cluster}-head-svc:{dashboard}"
    assert {"name": "dashboard", "containerPort": dashboard} in container(build.head)["ports"]
    policy = build.one("NetworkPolicy", "mixtune-ray")["spec"]
    ray_pods, api_pods = ({"matchLabels": m} for m in ({"ray.io/cluster": cluster}, build.api["metadata"]["labels"]))
    assert policy["podSelector"] == ray_pods
    assert policy["ingress"] == [
        {"from": [{"podSelector": ray_pods}]},
        {"from": [{"podSelector": api_pods}]},
    ]
    if settings.database_url:
        assert build.one("Service", urlsplit(settings.database).hostname)


@every_overlay
def test_the_api_has_the_clusters_token_and_ray_has_none_of_its_secrets(name):
    build, secrets = Build(name), documented_secrets()
    api = build.environment(build.api, secrets)
    assert build.ray["authOptions"]["mode"] == api["RAY_AUTH_MODE"] == "token"
    assert api["RAY_AUTH_TOKEN"] == secrets[build.ray["authOptions"]["secretName"]]["auth_token"]
    assert not build.all("Secret")
    del secrets["mixtune-reports"]
    for pod in (build.head, *build.workers):
        environment = build.environment(pod, secrets)
        assert environment == without_secrets(environment)
        assert "HF_TOKEN" in environment


def test_the_probes_are_answered_without_a_key(tmp_path):
    api, site = container(Build("base").api), Site(tmp_path)
    site.key("team")
    with site.http(peer="10.0.0.7") as http:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            request = api[probe]["httpGet"]
            assert request["port"] == api["ports"][0]["name"]
            assert http.get(request["path"]).json() == {"status": "ok"}
    site.store.database.close()


@every_build
def test_ray_is_the_pinned_one_and_takes_its_options(name):
    cluster = Build(name).ray
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert cluster["rayVersion"] == importlib.metadata.version("ray")
    known = {flag for option in ray_start_options() for flag in option.opts}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert {f"--{option}" for option in group.get("rayStartParams", {})} <= known
    assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"


@every_build
def test_a_run_has_time_to_save(name):
    build, seconds = Build(name), ServiceSettings.model_fields["stop_seconds"].default
    assert int(build.environment(build.head, {})["RAY_JOB_STOP_WAIT_TIME_S"]) == seconds
    python, option, module = container(build.head)["lifecycle"]["preStop"]["exec"]["command"]
    assert (python, option) == ("python", "-m")
    assert importlib.util.find_spec(module)
    for pod in build.workers:
        assert int(build.environment(pod, {})["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) == seconds
    assert all(pod["spec"]["terminationGracePeriodSeconds"] > seconds for pod in (build.head, *build.workers))


@every_build
def test_every_container_has_requests_and_limits_and_ours_share_one_image(name):
    containers = [each for pod in Build(name).pods() for each in pod["spec"]["containers"]]
    for each in containers:
        assert {"cpu", "memory"} <= each["resources"]["requests"].keys() & each["resources"]["limits"].keys()
    assert len({each["image"] for each in containers if each["name"] != "postgres"}) == 1


@every_build
def test_pods_run_as_the_images_user(name):
    build, user = Build(name), dict(instructions())["USER"]
    for pod in (build.head, *build.workers, *(api["spec"]["template"] for api in build.all("Deployment"))):
        assert "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"]) == user


@every_overlay
def test_local_storage_and_the_cache_are_the_same_volume_in_every_pod(name, monkeypatch):
    build = Build(name)

    def place(pod, path):
        (mount,) = [mount for mount in container(pod)["volumeMounts"] if Path(path).is_relative_to(mount["mountPath"])]
        (volume,) = [volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"]]
        assert build.one("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])
        return json.dumps([volume["persistentVolumeClaim"], mount.get("subPath"), mount["mountPath"]])

    settings = settings_of(build, monkeypatch)
    for path in filter(None, (os.environ["HF_HOME"], settings.storage_location.local)):
        assert len({place(pod, path) for pod in (build.api, build.head, *build.workers)}) == 1
    if not settings.database_url:
        assert place(build.api, image_environment()["MIXTUNE_HOME"])


@pytest.mark.parametrize(("name", "accelerator"), [("nvidia", "H100"), ("amd", "AMD-Instinct-MI300X-OAM")])
def test_with_no_worker_up_a_job_is_judged_by_what_can_start(name, accelerator):
    build = Build(f"overlays/{name}")
    groups, head = groups_of(build), [{"memory": 1}]
    assert need_of(ComputeSpec(), head, groups) == Need("gpu")
    assert never_fits(ComputeSpec(accelerator=accelerator, workers=32), head, groups) is None
    assert "can grow to 32" in never_fits(ComputeSpec(workers=33), head, groups)
    assert f"one that it has: {accelerator}" in never_fits(ComputeSpec(accelerator="T4"), head, groups)
    assert of_accelerator(accelerator, 1)
    assert "tolerations" not in build.head["spec"]
    assert any("spot" in toleration["key"] for toleration in build.workers[0]["spec"]["tolerations"])


def test_the_cpu_overlay_grows_to_two_workers():
    assert Need("cpu").ceiling([], groups_of(Build("overlays/cpu"))) == 2


def test_the_ray_job_runs_its_spec_and_can_be_queued(tmp_path):
    build = Build("rayjob")
    job = build.one("RayJob")
    spec_file = Path(parsed(shlex.split(job["spec"]["entrypoint"]))["spec"])
    for pod in (build.head, *build.workers):
        (mount,), (volume,) = container(pod)["volumeMounts"], pod["spec"]["volumes"]
        assert Path(mount["mountPath"]) == spec_file.parent
    (tmp_path / spec_file.name).write_text(build.one("ConfigMap", volume["configMap"]["name"])["data"][spec_file.name])
    (group,) = build.ray["workerGroupSpecs"]
    gpus = group["replicas"] * int(container(group["template"])["resources"]["limits"]["nvidia.com/gpu"])
    assert load_spec(tmp_path / spec_file.name).compute.min_workers == gpus
    assert "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"]
    assert job["spec"]["shutdownAfterJobFinishes"]
    assert not build.ray.get("enableInTreeAutoscaling")
    assert group["minReplicas"] == group["replicas"] == group["maxReplicas"]


def test_the_image_gets_exactly_the_files_that_it_copies_and_starts_the_service():
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(allowed) == sorted(copied())
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert {package.partition("/")[0] for package in build["targets"]["wheel"]["packages"]} < set(copied())
    last = dict(instructions())
    assert parsed(json.loads(last["CMD"]))["port"] == int(last["EXPOSE"])


@pytest.mark.parametrize("file", ["runtime-env.yaml", "runtime-env-install.yaml"])
def test_ray_takes_the_shipped_runtime_environments(file):
    environment = RuntimeEnv(**yaml.safe_load((ROOT / "examples/laptop" / file).read_text()))
    assert (
        int(environment.env_vars()["RAY_JOB_STOP_WAIT_TIME_S"]) == ServiceSettings.model_fields["stop_seconds"].default
    )


def test_the_installing_environment_names_this_versions_wheel():
    wheel = f"/mixtune-{__version__}-py3-none-any.whl"
    assert yaml.safe_load((ROOT / "examples/laptop/runtime-env-install.yaml").read_text())["pip"][-1].endswith(wheel)


def test_the_commands_in_the_docs_are_ours():
    page = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
    commands = re.findall(r"(?:^|-- +)(mixtune (?:train|doctor|submit|download) [^#\n]*)", page, re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        parsed(shlex.split(command))
