"""The sets of instructions for which this CPU can run the C++ kernels."""

import os
import shutil

import pytest
import torch

from mixtune_trainers.step.native.library import cpu_flags

FLAGS = cpu_flags()
needs_native = pytest.mark.skipif(
    FLAGS is None or not (shutil.which("g++") or os.environ.get("CI")), reason="needs Linux, AVX2 and g++"
)
BUILDS = {"avx2": ((), torch.float32)}
if FLAGS:
    BUILDS["avx512"] = (FLAGS, torch.float32)
if FLAGS and "-mavx512bf16" in FLAGS:
    BUILDS["bf16"] = (FLAGS, torch.bfloat16)
each_build = pytest.mark.parametrize(("flags", "dtype"), BUILDS.values(), ids=BUILDS)
