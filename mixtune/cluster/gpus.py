"""This machine's GPUs as the kernel shows them, whether or not Ray and PyTorch can use them.

Ray finds AMD GPUs only through `amdsmi`. That package fails on import unless a matching ROCm is installed, and then
takes Ray and PyTorch with it, while PyTorch's own ROCm build needs nothing but the kernel's driver.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"

_INTEGRATED_BYTES = 2 * 2**30  # A processor's own graphics has at most so much memory, and is nothing to train on.
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def amd_gpus() -> list[str]:
    """The ids under which HIP knows the AMD GPUs that this process may use."""
    memories = list(_amd_memories())
    if not memories:
        return []
    if (chosen := os.environ.get(HIP, os.environ.get(CUDA))) is not None:
        return _listed(chosen)
    if ROCR in os.environ:  # It hides the others from HIP, which numbers what is left.
        return [str(index) for index in range(len(_listed(os.environ[ROCR])))]
    return [str(index) for index, memory in enumerate(memories) if memory is None or memory > _INTEGRATED_BYTES]


def may_have_gpus() -> bool:
    """Whether the kernel offers a GPU's driver: NVIDIA's, AMD's, or Windows' under WSL."""
    return any((ROOT / "dev" / name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def unused_gpu() -> str | None:
    """On a node where Ray offers no GPU: what it has all the same, and how to get that used."""
    if CUDA in os.environ and not _listed(os.environ[CUDA]):
        return None
    if _has_nvidia_devices():
        return "an NVIDIA GPU that Ray does not offer. Check that `nvidia-smi` works, and Ray's --num-gpus"
    if count := len(amd_gpus()):
        return f"an AMD GPU that Ray does not offer. Start Ray on that node with --num-gpus {count}"
    if any(map(_lacks_its_driver, ROOT.glob("sys/bus/pci/devices/*"))):
        return "an NVIDIA GPU without NVIDIA's driver. Install the driver"
    return None


def offer_amd_gpus() -> int | None:
    """Before Ray starts in this process: its `num_gpus`, or None where Ray counts for itself."""
    ids = amd_gpus()
    if not ids or _has_nvidia_devices():
        return None
    os.environ[HIP] = ",".join(ids)
    os.environ.pop(CUDA, None)
    # HIP reads either variable, but its own first, and so that one must not stand in the way of Ray's.
    variable = rays_variable()
    os.environ[variable] = os.environ.pop(HIP)
    return len(ids)


def rays_variable() -> str:
    """Where Ray names a worker's GPU: HIP's variable if it has found an AMD GPU by itself, and else CUDA's."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager = get_accelerator_manager_for_resource("GPU")
    assert manager
    return str(manager.get_visible_accelerator_ids_env_var())


def _listed(variable: str) -> list[str]:
    return [name for name in map(str.strip, variable.split(",")) if name not in ("", "-1", "NoDevFiles")]


def _has_nvidia_devices() -> bool:
    return any(ROOT.glob("dev/nvidia[0-9]*"))


def _amd_memories() -> Iterator[int | None]:
    """For each GPU in HIP's order. A container sees the host's whole topology, but only its own devices' files."""
    if not (ROOT / "dev/kfd").exists():
        return
    for node in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name)):
        with suppress(OSError):
            properties = dict(line.split(maxsplit=1) for line in (node / "properties").read_text().splitlines())
            device = f"renderD{properties.get('drm_render_minor')}"
            if properties.get("simd_count", "0") != "0" and (ROOT / "dev/dri" / device).exists():
                memory = ROOT / "sys/class/drm" / device / "device/mem_info_vram_total"
                yield int(memory.read_text()) if memory.exists() else None  # A partition of a GPU has no such file.


def _lacks_its_driver(device: Path) -> bool:
    with suppress(OSError):
        if (device / "vendor").read_text().strip() == _NVIDIA:
            driver = (device / "driver").resolve().name
            return (device / "class").read_text().startswith(_DISPLAY_CLASS) and driver in ("driver", "nouveau")
    return False
