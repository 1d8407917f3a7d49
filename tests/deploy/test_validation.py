"""What a real kube-apiserver says to the manifests."""

import pytest

from tests.deploy.apiserver import ApiServer
from tests.deploy.manifests import EVERY_BUILD, Build, container
from tests.support.programs import real_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    schemas = sorted(real_data("MIXTUNE_TEST_CRDS").glob("*.yaml.gz"))
    with ApiServer(tmp_path_factory.mktemp("kubernetes"), schemas) as server:
        assert server.apply(Build("base").all("Namespace")) == ""
        yield server


def objections(server, build):
    """The schemas say little about the templates inside a RayCluster, so each is also tried as a Pod."""
    return server.apply([*build.objects, *build.pods()], "--dry-run=server", "--namespace=mixtune")


@pytest.mark.parametrize("name", [name for name in EVERY_BUILD if "rdma" not in name])
def test_the_server_accepts_every_object_and_pod_in_a_restricted_namespace(server, name):
    assert objections(server, Build(name)) == ""


def test_only_the_rdma_workers_leave_restricted(server):
    build = Build("overlays/nvidia-rdma")
    (refusal,) = objections(server, build).splitlines()
    assert '"p1" is forbidden: violates PodSecurity "restricted' in refusal
    assert "IPC_LOCK" in refusal

    namespace = build.one("Namespace")
    namespace["metadata"]["name"] = "rdma"
    assert server.apply([namespace]) == ""
    assert server.apply(build.pods(), "--dry-run=server", "--namespace=rdma") == ""


@pytest.mark.parametrize(
    ("name", "place", "field", "value", "complaint"),
    [
        ("base", lambda build: build.ray, "enableIntreeAutoscaling", True, "enableIntreeAutoscaling"),
        ("base", lambda build: container(build.api), "readynessProbe", {}, "readynessProbe"),
        ("rayjob", lambda build: build.one("RayJob")["spec"], "entryPoint", "x", "entryPoint"),
        ("base", lambda build: container(build.workers[0]), "volumeMount", [], "volumeMount"),
        ("base", lambda build: container(build.head), "imagePullPolicy", "Allways", "Allways"),
        ("base", lambda build: build.ray["autoscalerOptions"], "securityContext", {}, "violates PodSecurity"),
    ],
)
def test_a_mistake_is_noticed(server, name, place, field, value, complaint):
    build = Build(name)
    place(build)[field] = value
    assert complaint in objections(server, build)
