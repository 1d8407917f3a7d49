"""Everything that relies on DeepSpeed's private parts. Read it again before changing the pinned version."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.runtime.zero import stage3
from torch import Tensor, nn

from mixtune_trainers.engine.replicated import ReplicatedAdamW
from mixtune_trainers.sizing.layout import DeviceKind


def join_deepspeed(kind: DeviceKind) -> torch.device:
    """Hand the initialised torch.distributed group to DeepSpeed, and return this worker's device."""
    deepspeed.logger.setLevel(logging.ERROR)  # What it warns about, such as a skipped step, the run reports itself.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # Its own calls.
    # With no compatible operator on record, DeepSpeed neither probes the compilers nor builds its shared-memory
    # collectives, which takes 37 s and, if killed, leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__ = {}
    if kind == "gpu":
        device = torch.device("cuda", torch.cuda.current_device())
        pin_exact_sizes()
    else:
        device = torch.device("cpu")
        os.environ.setdefault("LOCAL_SIZE", "1")  # Otherwise it starts `numactl` for every bucket of gradients.
        if get_accelerator().device_name() != "cpu":
            set_accelerator(CPU_Accelerator())
    os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed takes it for the device's index.
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return device


def pin_exact_sizes() -> None:
    """torch would round each pinned block up to a power of two and never free it. Offload's blocks are gigabytes."""
    own = torch._C._accelerator_getAllocatorSettings()
    if "pinned_max" not in own:
        exact = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:64"
        torch._C._accelerator_setAllocatorSettings(f"{own},{exact}" if own else exact)


class Partitioner:
    """Turns parameters into ZeRO-3 partitions one by one, so that no worker ever holds the whole model."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._init = deepspeed.zero.Init(config_dict_or_path=config, tensor_overrides=[])
        # torch's own `linear` saves a view of the gathered weight for the backward pass, which keeps it in memory.
        self._init._enable_mem_efficient_linear()

    def partition(self, parameter: nn.Parameter) -> None:
        # Every worker has read the same values, so the broadcast of `convert_to_zero_parameters` is left out.
        parameter.data = parameter.data.to(self._init.local_device)
        self._init._convert_to_deepspeed_param(parameter)
        parameter.partition()  # type: ignore[attr-defined]


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def initialize(
    module: nn.Module, optimizer: torch.optim.AdamW | None, config: dict[str, Any], leaves: Sequence[nn.Module]
) -> Any:
    """The DeepSpeed engine. ZeRO-3 gathers each of `leaves` in one piece, and needs no optimizer for that."""
    for leaf in leaves:
        deepspeed.utils.set_z3_leaf_module(leaf, True)
    # ZeRO-3 takes a leaf's gradients as soon as its input has one, and zeros for any that are missing. That loses the
    # gradient of a tied head, and of a leaf whose input needs none. So every parameter reports its own gradient.
    with mock.patch.object(stage3, "z3_leaf_parameter", return_value=False):
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    stage = config["zero_optimization"]["stage"]
    if stage == 0:
        engine.enable_backward_allreduce = dist.get_world_size() > 1
    elif stage < 3:
        # For bf16 weights these stages would otherwise apply a gradient that is not finite.
        engine.optimizer.check_grad_overflow = engine.optimizer.dtype == torch.bfloat16
    return engine


def set_loss_scale(optimizer: Any, scale: float) -> float:
    """Make the optimizer divide gradients by `scale`. Returns the factor that the caller must put on the loss."""
    if isinstance(optimizer, ReplicatedAdamW):
        optimizer.loss_scale = scale
        return scale
    optimizer.override_loss_scale(scale)
    return 1.0


@dataclass(frozen=True)
class Fragment:
    """Elements `start` to `stop` of a flattened parameter lie in the tensor `master`, from `offset` on."""

    parameter: nn.Parameter
    start: int
    stop: int
    master: Tensor
    """One of the fp32 tensors that Adam updates."""
    offset: int


def masters(optimizer: Any) -> list[Tensor]:
    """The fp32 tensors that Adam updates on this worker."""
    if isinstance(optimizer, ReplicatedAdamW):
        return list(optimizer.masters.values())
    if isinstance(optimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        return list(optimizer.fp32_partitioned_groups_flat)
    return list(optimizer.single_partition_of_fp32_groups)


def fragments(optimizer: Any) -> list[Fragment]:
    """What this worker holds of each trainable parameter. Padding is left out."""
    if isinstance(optimizer, ReplicatedAdamW):
        return [Fragment(parameter, 0, master.numel(), master, 0) for parameter, master in optimizer.masters.items()]
    if isinstance(optimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        return list(_stage3_fragments(optimizer))
    return list(_stage1_and_2_fragments(optimizer))


def _stage1_and_2_fragments(optimizer: Any) -> Iterator[Fragment]:
    """A group's parameters are laid end to end, and that whole is divided among the workers."""
    for parameters, master in zip(optimizer.bit16_groups, masters(optimizer), strict=True):
        for parameter in parameters:
            if (mapping := parameter._hp_mapping) is not None:
                held = mapping.lp_fragment_address
                yield Fragment(
                    parameter, held.start, held.start + held.numel, master, mapping.hp_fragment_address.start
                )


def _stage3_fragments(optimizer: Any) -> Iterator[Fragment]:
    """Each parameter is padded and divided among the workers, and a worker's parts are laid end to end."""
    for parameters, master in zip(optimizer.fp16_groups, masters(optimizer), strict=True):
        offset = 0
        for parameter in parameters:
            size = parameter.partition_numel()
            start = size * dist.get_rank()
            if start < parameter.ds_numel:
                yield Fragment(parameter, start, min(start + size, parameter.ds_numel), master, offset)
            offset += size


def publish(optimizer: Any) -> None:
    """Bring the model's weights up to date with master weights that were changed from outside. A collective."""
    if isinstance(optimizer, ReplicatedAdamW):
        optimizer.publish()
    elif isinstance(optimizer, stage3.DeepSpeedZeroOptimizer_Stage3):
        optimizer._partition_all_parameters()
        for index in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(index)
    else:
        optimizer.update_lp_params()
