"""Find out what a node has, or read a description of hardware that is not here."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from mixtune.cluster.gpus import unused_gpu
from mixtune.errors import UserError
from mixtune_trainers.sizing.layout import DeviceKind, Devices

if TYPE_CHECKING:
    import torch

GIB = 2**30
KERNEL_ADVICE = (
    "Install a build of torch that has kernels for this GPU and suits its driver. The one for CUDA 13 needs a T4 or "
    "newer; for a V100 or P100 take cu126."
)

# Ray's accelerator types, with their memory in GiB. Where a type is sold in several sizes, the smallest.
_WITHOUT_BF16 = {"T4": 15}
_WITH_BF16 = {
    "A10G": 22,
    "L4": 22,
    "L40S": 45,
    "A100": 40,
    "A100-40G": 40,
    "A100-80G": 80,
    "H20": 95,
    "H100": 80,
    "H200": 140,
    "B200": 178,
    "AMD-Instinct-MI100": 32,
    "AMD-Instinct-MI210": 64,
    "AMD-Instinct-MI250X": 64,
    "AMD-Instinct-MI250X-MI250": 64,
    "AMD-Instinct-MI300X-OAM": 192,
    "AMD-Instinct-MI325X-OAM": 256,
}
_BEFORE_CUDA_13 = {"K80": 11, "P4": 8, "P100": 16, "V100": 16}


def local_devices(kind: DeviceKind) -> Devices:
    """The devices of this node."""
    import torch  # Not at the top: describing hardware needs no torch.

    memory = _main_memory()
    if kind == "cpu":
        from mixtune_trainers.step.native.library import cpu_flags

        features = torch.cpu.get_capabilities()
        bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        bf16 = bf16 and torch.backends.cpu.get_cpu_capability() != "AVX2"  # ATEN_CPU_CAPABILITY can hold torch to that.
        return Devices("cpu", 1, memory, bf16, "CPU", native_kernels=cpu_flags() is not None)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # ROCm answers under the same name.
    if count == 0:
        raise UserError(
            "PyTorch sees no GPU on this node. Install a CUDA or ROCm build of torch (ROCm also needs its user to be "
            "in the groups render and video), or set compute.device to cpu.",
            param="compute.device",
        )
    if fault := kernel_fault():
        raise UserError(f"{fault}. {KERNEL_ADVICE}", param="compute.device")
    gpu = torch.cuda.get_device_properties(0)
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Devices("gpu", count, gpu.total_memory, bf16, gpu.name, memory // count)


def torch_device(wanted: str) -> "torch.device":
    """For work in this process, by `compute.device`. `auto` takes the CPU only on a machine without a GPU."""
    import torch

    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available() and not unused_gpu()):
        return torch.device("cpu")
    local_devices("gpu")
    return torch.device("cuda")


def kernel_fault() -> str | None:
    """Why PyTorch cannot compute on a GPU that it sees, if it cannot. It lists GPUs that it has no kernels for."""
    import torch

    try:
        square = torch.ones(8, 8, dtype=torch.float16, device="cuda")
        (square @ square).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "out of memory" not in cause and "ALLOC_FAILED" not in cause:  # Those come from a GPU that is at work.
            return f"PyTorch {torch.__version__} cannot compute on this GPU ({cause})"
    return None


def described(text: str) -> Devices:
    """GPUs from a description: `16x80GB`, `4GB`, or with an accelerator type, `8xH100`."""
    match = re.fullmatch(r"(?:([1-9]\d*)\s*x\s*)?(.+)", text.strip(), re.IGNORECASE)
    if match:
        count, what = int(match[1] or 1), match[2]
        if (size := re.fullmatch(r"(\d+(?:\.\d+)?)\s*G(?:i?B)?", what, re.IGNORECASE)) and float(size[1]) > 0:
            return Devices("gpu", count, int(float(size[1]) * GIB), True, f"{size[1]} GB GPU")
        if devices := of_accelerator(what, count):
            return devices
    raise UserError(
        f"Cannot read the hardware {text!r}. Give a number of GPUs and their memory or type: 16x80GB, or 8xH100.",
        param="hardware",
    )


def of_accelerator(accelerator: str, count: int) -> Devices | None:
    """GPUs of one of Ray's accelerator types, or None for a type whose memory is not on record here."""
    if gibibytes := _BEFORE_CUDA_13.get(accelerator.upper()):
        raise UserError(
            f"PyTorch's build for CUDA 13 has no kernels for the {accelerator.upper()}. If you have installed one that "
            f"has, set compute.precision: fp16, and describe the GPUs by their memory: {count}x{gibibytes}GB.",
            param="hardware",
        )
    for name, gibibytes in (_WITH_BF16 | _WITHOUT_BF16).items():
        if name.lower() == accelerator.lower():
            return Devices("gpu", count, gibibytes * GIB, name in _WITH_BF16, name)
    return None


def _main_memory() -> int:
    """The node's memory, or the container's limit (cgroup v2 or v1) where that is lower."""
    files = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdigit())])
