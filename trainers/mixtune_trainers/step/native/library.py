"""Compiles the C++ beside this file, keeps the result in the user's cache, and calls it."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

_SOURCES = Path(__file__).parent
# OpenMP's runtime is the one that torch has loaded, so the two share their threads.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared", "-mavx2", "-mfma"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_BF16 = "-mavx512bf16"

Argument = Tensor | tuple[Tensor, ...] | list[int] | bytes | float | None


def cpu_flags() -> tuple[str, ...] | None:
    """For the instructions that torch itself uses here. None where there are no native kernels."""
    level = torch.backends.cpu.get_cpu_capability()
    if platform.system() != "Linux" or level not in ("AVX2", "AVX512"):
        return None
    if level == "AVX2":
        return ()
    return (*_AVX512, _BF16) if torch.cpu.get_capabilities().get("avx512_bf16") else tuple(_AVX512)


class Library:
    def __init__(self, flags: tuple[str, ...]) -> None:
        self._file = ctypes.CDLL(str(_built([*_FLAGS, *flags])))
        self.dtypes = {torch.float32, torch.bfloat16} if _BF16 in flags else {torch.float32}

    def takes(self, *tensors: Tensor) -> bool:
        dtype = tensors[0].dtype
        return dtype in self.dtypes and all(one.dtype == dtype and one.is_cpu and one.numel() for one in tensors)

    def call(self, name: str, dtype: torch.dtype, *arguments: Argument) -> None:
        """The threads come first. An int goes as a long, a float as a double, and the rest as pointers."""
        _function(self._file, name, dtype)(*map(_for_c, (torch.get_num_threads(), *arguments)))


@functools.cache
def _function(file: ctypes.CDLL, name: str, dtype: torch.dtype) -> Callable[..., None]:
    address = ctypes.c_void_p.in_dll(file, f"{name}_{str(dtype).removeprefix('torch.')}")
    return ctypes.cast(address, ctypes.CFUNCTYPE(None))


def _for_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    if isinstance(argument, list):
        return (ctypes.c_long * len(argument))(*argument)
    if isinstance(argument, tuple):
        return _for_c([tensor.data_ptr() for tensor in argument])
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return argument if argument is None or isinstance(argument, bytes) else ctypes.c_void_p(argument.data_ptr())


def _built(flags: list[str]) -> Path:
    """Named by all that it is made from. Workers that build it at once each replace it whole."""
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    key = hashlib.sha256(repr([flags, platform.libc_ver(), *map(Path.read_bytes, sources)]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixtune", "kernels")
    if not (file := folder / f"{key[:32]}.so").exists():
        if not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
            raise NotImplementedError("there is no C++ compiler (install g++)")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            made = Path(scratch, file.name)
            text = "".join(f'#include "{one.name}"\n' for one in sources if one.suffix == ".cpp")
            command = [compiler, *flags, "-I", str(_SOURCES), "-x", "c++", "-", "-o", str(made)]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise RuntimeError(f"{Path(compiler).name} failed: {errors[0] if errors else done.stderr}")
            made.replace(file)
    return file
