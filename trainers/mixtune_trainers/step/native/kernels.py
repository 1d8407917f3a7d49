"""`Kernels` on the native library."""

import functools
from functools import partial

import torch

from mixtune_trainers.step.kernels import EAGER, Kernels
from mixtune_trainers.step.native import elementwise
from mixtune_trainers.step.native.attention import attend
from mixtune_trainers.step.native.layer import whole_layer
from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.native.products import NativeProducts


@functools.cache
def native(flags: tuple[str, ...]) -> Kernels:
    """Intel's CPUs keep torch's products, which are Intel's own and can use AMX."""
    library = Library(flags)
    is_intel = "intel" in torch.cpu.get_capabilities().get("cpu_name", "").lower()
    return Kernels(
        rotate=partial(elementwise.rotate, library),
        gated=partial(elementwise.gated, library),
        gated_backward=partial(elementwise.gated_backward, library),
        cross_entropy=partial(elementwise.cross_entropy, library),
        norm=partial(elementwise.norm, library),
        norm_backward=partial(elementwise.norm_backward, library),
        products=EAGER.products if is_intel else NativeProducts(library),
        attend=partial(attend, library),
        whole_layer=None if is_intel else partial(whole_layer, library),
    )
