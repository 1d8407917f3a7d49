import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from mixtune.doctor import probes, verdicts
from mixtune.doctor.all_reduce import network_in
from mixtune.doctor.examine import check_database, examine
from mixtune.doctor.facts import AllReduce, Machine, Pool
from mixtune.runs.storage import Location
from mixtune_service.settings import ServiceSettings
from tests.support.programs import free_port


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer hf_good" else 401)
        self.end_headers()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield
        server.shutdown()


def test_every_failure_is_named_with_its_fix_and_hides_no_other(tmp_path, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    monkeypatch.setattr(constants, "ENDPOINT", f"http://{closed}")
    (tmp_path / "file").touch()
    database, storage = f"postgresql://me:hunter2@{closed}/db", str(tmp_path / "file/storage")
    findings = list(
        examine(ServiceSettings(database_url=database, storage=storage, ray_url=f"http://{closed}"), wait=0, say=print)
    )
    failed = {finding.check: finding.fix for finding in findings if finding.level == "failed"}
    settings = {
        "database": "MIXTUNE_DATABASE_URL",
        "storage": "MIXTUNE_STORAGE",
        "ray": "MIXTUNE_RAY_URL",
        "hub": "HF_",
    }
    assert failed.keys() == settings.keys()
    assert all(settings[check] in fix for check, fix in failed.items())
    assert "MIXTUNE_SECRETS_KEY" in next(finding.fix for finding in findings if finding.level == "warning")
    assert "hunter2" not in str(findings)


def test_one_machine_passes_and_is_left_as_it_was(tmp_path):
    findings = {
        finding.check: finding.level for finding in examine(ServiceSettings(home=tmp_path / "home"), wait=0, say=print)
    }
    assert findings.pop("ray") == "skipped"
    del findings["devices"]  # The tests hide any GPU from PyTorch.
    assert findings == dict.fromkeys(["database", "secrets", "versions", "storage", "hub"], "ok")
    assert Location(tmp_path).files() == {}


def test_a_damaged_database_fails(tmp_path):
    (tmp_path / "mixtune.db").write_bytes(b"no database" * 100)
    assert check_database(ServiceSettings(home=tmp_path)).level == "failed"


@pytest.mark.parametrize(("token", "state"), [("", "anonymous"), ("hf_good", "signed in"), ("hf_old", "refused")])
def test_the_hub_is_asked_about_the_token(monkeypatch, token, state):
    monkeypatch.setenv("HF_TOKEN", token)
    assert probes.hub().state == state


def test_nodes_that_do_not_share_the_storage_are_one_finding(tmp_path):
    error = probes.storage_error(Location(tmp_path / "witness"))
    nodes = [Machine(name="good"), *(Machine(name=f"n{n}", storage_error=error) for n in range(5))]
    (finding,) = verdicts.on_storage("/shared", nodes)
    assert finding.message == "n0, n1, n2 and 2 more cannot use /shared: a file that the doctor wrote is not there."
    assert "Mount the same volume" in finding.fix


def test_skew_names_the_node_and_both_versions():
    here = Machine(name="api", versions={"ray": "2.61.0", "torch": "2.13.0"})
    (finding,) = verdicts.on_versions(here, [here, Machine(name="old", versions={**here.versions, "ray": "2.60.0"})])
    assert (finding.level, finding.message) == ("failed", "old: ray 2.60.0 (here 2.61.0).")


def test_gpus_that_pytorch_cannot_use_fail_and_so_does_a_cluster_without_workers():
    nodes = [Machine(name="cpu-image", gpus_offered=8), Machine(name="fine", gpus_offered=8, gpus_usable=8)]
    fault, pools = verdicts.on_devices(nodes, [Pool(name="H100 GPU", up=16, ceiling=32)])
    assert fault.message == "cpu-image: Ray offers 8 GPUs, but PyTorch, built for CPUs only, can use 0."
    assert pools.message == "16 x H100 GPU up, can grow to 32."
    assert [finding.level for finding in verdicts.on_devices([], [])] == ["failed"]


def test_a_gpu_without_kernels_fails_and_one_that_ray_does_not_offer_warns():
    old = Machine(name="old", gpus_offered=1, gpus_usable=1, kernel_fault="no kernel image")
    nodes = [old, Machine(name="amd", unused_gpu="an AMD GPU")]
    kernels, unused, pools = verdicts.on_devices(nodes, [Pool(name="V100 GPU", up=1, ceiling=1)])
    assert (kernels.level, kernels.message, unused.level) == ("failed", "old: no kernel image.", "warning")
    assert "cu126" in kernels.fix
    assert "make gpu-check" in pools.fix


@pytest.mark.parametrize(
    ("network", "has_rdma", "level", "words"),
    [("IB", True, "ok", "400.0 Gbit/s"), ("Socket", True, "warning", "fell back"), ("Socket", False, "warning", "TCP")],
)
def test_nccl_over_tcp_is_told(network, has_rdma, level, words):
    found = network_in(f"n:1:1 [0] NCCL INFO NET/IB : No device found.\nn:1:1 [0] NCCL INFO Using network {network}\n")
    finding = verdicts.on_all_reduce(
        AllReduce(kind="gpu", nodes=2, bytes_per_second=50e9, network=found, has_rdma=has_rdma)
    )
    assert finding.level == level
    assert words in finding.message
