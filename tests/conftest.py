import gc
import os
import secrets
import sys
import uuid

import pytest
from hypothesis import settings

from mixtune.cluster.embedded import LOOPBACK_ENV, EmbeddedRay
from mixtune.imports import heavy_imports
from tests.support.programs import free_port

# Set before Ray is imported or started, so that every process of the shared cluster has it too. The buckets' addresses
# hold even while no server runs: a test can never reach a real bucket.
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("AWS_ENDPOINT_URL_S3", None)
os.environ.update(
    LOOPBACK_ENV,
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
    STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{free_port()}",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES="",
    MIXTUNE_SPEEDS=os.devnull,  # Nothing can be kept there, so no test changes the estimates of this machine.
    MIXTUNE_THREADS="1",
    OMP_NUM_THREADS="1",
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # As in an activated environment.
    TORCHINDUCTOR_COMPILE_THREADS="1",
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports torch and transformers, whose objects the collector would otherwise scan again and again."""
    gc.set_threshold(50_000)
    with heavy_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of the page or on Ray are slow. Files with real runs come first, so no process ends alone with one."""
    for item in items:
        if {"browser", "ray_cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.stem not in ("test_cluster", "test_survival", "test_end_to_end"))


@pytest.fixture(scope="session")
def ray_cluster():
    """The one Ray that tests share. A process joins it with `ray_cluster.env` in its environment."""
    with EmbeddedRay(warm=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ray_driver(ray_cluster):
    """Connects the test process itself. A module at a time, since other tests fork."""
    import ray

    ray.init(address=ray_cluster.address, log_to_driver=False)
    yield ray_cluster
    ray.shutdown()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    from tests.support.gcs import GcsServer

    with GcsServer() as server:
        yield server


@pytest.fixture
def s3_bucket(s3_server):
    """The URL of an empty place in a real S3 server, such as `s3://tests/1f3a`."""
    return f"s3://{s3_server.bucket}/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random llama with its tokenizer."""
    from tests.support.models import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny-llama")
    save_tiny_model(folder)
    return folder
