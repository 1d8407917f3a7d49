"""A base that is stored in FP8, or with FP4 or MXFP4 experts, seen as if it were stored in bf16."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mixtune_trainers.models.stored import Stored

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
_ACTIVATION_SCALES = (".activation_scale", ".input_scale")
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantized(tensors: dict[str, Stored], block: Sequence[int] | None) -> dict[str, Stored]:
    """Folds each quantised weight and its scales into one tensor. `block` is the FP8 weights' block size."""
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, weight in tensors.items():
        candidates = (f"{name}_scale_inv", *(name.removesuffix("weight") + scale for scale in _SCALE_NAMES))
        scale_name = next((candidate for candidate in candidates if candidate in tensors), None)
        if weight.dtype.itemsize > 1 or scale_name is None:
            continue
        fp4 = not weight.dtype.is_floating_point
        shape = (*weight.shape[:-1], weight.shape[-1] * 2) if fp4 else weight.shape
        result[name] = Stored(shape, torch.bfloat16, partial(_read, weight, result.pop(scale_name), block))
    return result


def _read(weight: Stored, scale: Stored, block: Sequence[int] | None) -> Tensor:
    fp4 = not weight.dtype.is_floating_point
    values = _unpacked(weight.read()) if fp4 else weight.read().float()
    scales = torch.atleast_2d(scale.read().float())
    if scale.dtype == torch.uint8:  # A bare exponent.
        scales = torch.exp2(scales - 127)
    for dim in (-2, -1):
        # The last block may be short, so the grid of scales does not tell the block's size: the config does.
        size, count = values.shape[dim], scales.shape[dim]
        width = block[dim] if block and not fp4 and -(-size // block[dim]) == count else -(-size // count)
        scales = scales.repeat_interleave(width, dim).narrow(dim, 0, size)
    return values.mul_(scales).bfloat16()


def without_mxfp4(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """gpt-oss stores a stack as `_blocks` [experts, out, in / 32, 16 bytes], with an exponent each in `_scales`."""
    result = dict(tensors)
    for stack in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        blocks, scales = tensors[f"{stack}_blocks"], tensors.get(f"{stack}_scales")
        if scales and len(blocks.shape) == 4 and scales.shape == blocks.shape[:3]:  # Or it is reported as missing.
            experts, outputs, groups, width = blocks.shape
            read = partial(_read_mxfp4, result.pop(f"{stack}_blocks"), result.pop(f"{stack}_scales"))
            result[stack] = Stored((experts, 2 * groups * width, outputs), torch.bfloat16, read)
    return result


def _read_mxfp4(blocks: Stored, scales: Stored) -> Tensor:
    pairs = zip(blocks.read(), scales.read(), strict=True)
    matrices = (_unpacked(codes) * torch.exp2(exponents.float() - 127)[..., None] for codes, exponents in pairs)
    return torch.stack([matrix.bfloat16().flatten(1).T for matrix in matrices])


def _unpacked(packed: Tensor) -> Tensor:
    """Two E2M1 values a byte, the first in the low bits."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)])
    codes = packed.view(torch.uint8)
    return table[torch.stack([codes & 15, codes >> 4], dim=-1).int()].flatten(-2)
