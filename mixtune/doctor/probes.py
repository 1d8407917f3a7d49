"""Facts about the machine that this runs on."""

import hashlib
import importlib.metadata
import platform
import uuid
from contextlib import suppress
from importlib import resources
from pathlib import Path

import httpx2

import mixtune
from mixtune.cluster.gpus import unused_gpu
from mixtune.doctor.facts import Hub, Machine
from mixtune.runs.storage import Location
from mixtune_trainers.sizing.devices import kernel_fault

_LIBRARIES = ("ray", "torch", "transformers", "deepspeed", "peft")
_HUB_SECONDS = 10


def this_machine(test_file: str, *, with_gpus: bool) -> Machine:
    """`test_file` is a file that the doctor has put in the storage."""
    usable, build = gpus() if with_gpus else (0, None)
    return Machine(
        name=platform.node(),
        versions=versions(),
        gpus_usable=usable,
        torch_build=build,
        kernel_fault=kernel_fault() if usable else None,
        unused_gpu=None if with_gpus else unused_gpu(),
        storage_error=storage_error(Location(test_file)),
        hub=hub(),
    )


def versions() -> dict[str, str]:
    found = {"mixtune": f"{mixtune.__version__} (code {_code_digest()})", "Python": platform.python_version()}
    for name in _LIBRARIES:
        found[name] = "not installed"
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name).partition("+")[0]  # A head may have the CPU build.
    return found


def storage_error(test_file: Location) -> str | None:
    try:
        if not test_file.is_file():
            return "a file that the doctor wrote is not there"
        test_file.read_bytes()
        (own := test_file.parent / uuid.uuid4().hex).write_bytes(b"Can this node write here?")
        own.delete()
    except OSError as error:
        return str(error)
    return None


def hub() -> Hub:
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        return Hub(state="offline")
    headers = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    try:
        answer = httpx2.get(f"{constants.ENDPOINT}/api/whoami-v2", headers=headers, timeout=_HUB_SECONDS)
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        # The text of other errors may quote the token.
        cause = str(error) if isinstance(error, httpx2.NetworkError) else type(error).__name__
        return Hub(state="unreachable", detail=f"{constants.ENDPOINT}: {cause}")
    if answer.is_server_error:
        return Hub(state="unreachable", detail=f"{constants.ENDPOINT} answers {answer.status_code}")
    if not token:
        return Hub(state="anonymous")
    return Hub(state="signed in") if answer.is_success else Hub(state="refused", detail=str(answer.status_code))


def _code_digest() -> str:
    """Two builds from different commits may have one version number."""
    digest = hashlib.sha256()
    for package in mixtune.PACKAGES:
        for file in sorted(Path(str(resources.files(package))).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def gpus() -> tuple[int, str | None]:
    import torch

    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    return torch.cuda.device_count() if torch.cuda.is_available() else 0, build
