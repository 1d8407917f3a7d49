"""The step itself: a model with a given set of shortcuts, from examples to their loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mixtune.errors import UserError
from mixtune_trainers.sequence.compressed import use_blockwise_attention
from mixtune_trainers.step.attention import Attend, PackedAttention, use_packed_attention
from mixtune_trainers.step.kernels import EAGER, Kernels
from mixtune_trainers.step.loss import ChunkedHead, Losses, Transform, losses_of_logits
from mixtune_trainers.step.micro_batch import MicroBatch, Tokens
from mixtune_trainers.step.packing import Pack, pack_examples, pack_slice
from mixtune_trainers.step.precision import autocast, cast_embeddings
from mixtune_trainers.step.shortcuts import NEED_PACKING, Shortcut, checkpoint_layers, fuse
from mixtune_trainers.step.structure import decoder_of, layers_of, routers_of, transformers_model


class SequenceSplit(Protocol):
    """The ranks that share each pack, each holding a consecutive part of its row."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def group(self) -> Any: ...

    def attention(self, core: Attend) -> Attend:
        """Attention for this rank's rows, made from `core`, which needs the whole row."""


@dataclass(frozen=True)
class StepConfig:
    """How to run. With the defaults, the step is the model's own forward pass on one example at a time."""

    shortcuts: frozenset[Shortcut] = frozenset()
    dtype: torch.dtype = torch.float32
    flash: bool = False
    kernels: Kernels = EAGER
    activation_checkpointing: bool = False
    sharded: bool = False
    sequence: SequenceSplit | None = None
    kept_layers: int = 0
    """So many of the last layers are left out of activation checkpointing."""


class StepOutput(NamedTuple):
    loss: Tensor  # summed over targets, with a gradient; an MoE's balancing loss counts once for each target
    example_losses: Tensor  # fp32 [examples]: sums over targets, without the balancing loss or a gradient


class Step(nn.Module):
    """Changes `model` in place: afterwards, call the step and not the model."""

    def __init__(self, model: nn.Module, settings: StepConfig, notices: Sequence[str] = ()) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.notices = list(notices)
        self.leaves = layers_of(model)
        self.shortcuts = settings.shortcuts
        self._is_transformers = transformers_model(model) is not None
        self._balancing = _balancing_weight(model)
        self._uses_our_attention = self._isolate_examples()
        if not self._uses_our_attention:
            self.shortcuts -= NEED_PACKING
        if self._balancing:  # It is a statistic of all rows, so each must be there.
            self.shortcuts -= {Shortcut.TRIMMING}
        self._head = self._chunked_head() if Shortcut.CHUNKED_LOSS in self.shortcuts else None
        fuse(model, self.shortcuts, settings.kernels)
        if settings.dtype != torch.float32:
            cast_embeddings(model, settings.dtype)
        if settings.activation_checkpointing:
            checkpoint_layers(model, settings.kept_layers)
        if settings.sharded:
            for leaf in self.leaves:
                leaf.register_forward_pre_hook(_track_input, with_kwargs=True)

    def passes(self, examples: Sequence[Tokens], device: torch.device | str) -> list[MicroBatch]:
        """The forward passes for one micro-batch's examples. Each needs its own backward pass.

        When sharded, all ranks call this together and get equally many: ZeRO-3 gathers each layer collectively.
        """
        if Shortcut.PACKING in self.shortcuts:
            return [MicroBatch.pack(examples, device)]
        count = max(len(examples), 1)
        if self.settings.sharded:
            most = torch.tensor(count, device=device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            count = int(most)
        return [MicroBatch.pack(examples[index : index + 1], device) for index in range(count)]

    def forward(self, micro_batch: MicroBatch) -> StepOutput:
        examples, device = micro_batch
        if Shortcut.PACKING in self.shortcuts or len(examples) <= 1:
            return self._run(examples, device)
        if self.settings.sharded:
            raise ValueError("This model takes one example a pass: get its micro-batches from `Step.passes`.")
        losses, example_losses = zip(*(self._run([example], device) for example in examples), strict=True)
        return StepOutput(torch.stack(losses).sum(), torch.cat(example_losses))

    def _run(self, examples: Sequence[Tokens], device: torch.device) -> StepOutput:
        if split := self.settings.sequence:
            pack = pack_slice(examples, device, split.rank, split.size)
        else:
            pack = pack_examples(examples, device, trim=Shortcut.TRIMMING in self.shortcuts)
        with autocast(device, self.settings.dtype):
            losses = self._transformers_losses(pack) if self._is_transformers else self._own_module_losses(pack)
        sums = torch.zeros(len(examples), device=device).index_add_(0, pack.targets.examples, losses.by_target)
        return StepOutput(losses.total, sums)

    def _transformers_losses(self, pack: Pack) -> Losses:
        balance = bool(self._balancing) and self.training and torch.is_grad_enabled()
        arguments: dict[str, Any] = {"output_router_logits": balance} if self._balancing else {}
        if Shortcut.PACKING in self.shortcuts:
            arguments["position_ids"] = pack.position_ids
        if self._uses_our_attention:
            attend: Attend = PackedAttention(pack.segments, self.settings.flash)
            arguments["attend"] = self.settings.sequence.attention(attend) if self.settings.sequence else attend
            arguments["target_rows"] = pack.targets.distinct_rows
        run = partial(self.model, input_ids=pack.input_ids, use_cache=False, **arguments)
        if self._head:
            with self._head.scoring(pack.targets) as scored:
                output = run()
            (losses,) = scored
        else:
            output = run()
            losses = losses_of_logits(output.logits.squeeze(0), pack.targets)
        if not balance:
            return losses
        # The step divides by its number of targets, which makes this a weighted mean over the micro-batches.
        return losses._replace(total=losses.total + self._balancing * len(losses.by_target) * output.aux_loss)

    def _own_module_losses(self, pack: Pack) -> Losses:
        output = self.model(pack.input_ids)
        logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != pack.input_ids.shape:
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"For input_ids of shape {list(pack.input_ids.shape)} the model returned {found}. Its forward must "
                "return a tuple that starts with the logits of every position: [batch, length, vocabulary].",
                param="model.factory",
            )
        return losses_of_logits(logits.squeeze(0), pack.targets)

    def _isolate_examples(self) -> bool:
        """Keep the examples of a pack apart. Returns whether our attention function does it."""
        if Shortcut.PACKING not in self.shortcuts:
            return False
        split = self.settings.sequence
        if use_blockwise_attention(self.model, split.group if split else None):
            return False
        use_packed_attention(decoder_of(self.model))
        return True

    def _chunked_head(self) -> ChunkedHead:
        base: Any = transformers_model(self.model)
        config = base.config.get_text_config()
        head = base.get_output_embeddings()
        return ChunkedHead(head, Transform.of(config), config.vocab_size, self.settings.kernels, self.settings.sharded)


def _balancing_weight(model: nn.Module) -> float:
    """The weight of an MoE's balancing loss, or 0 when no router trains."""
    if not any(parameter.requires_grad for router in routers_of(model) for parameter in router.parameters()):
        return 0.0
    config = decoder_of(model).config
    return float(getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None) or 0.0)


def _track_input(
    _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """ZeRO-3 ends a leaf's backward pass when its positional input has a gradient, even behind frozen embeddings."""
    if not args and "hidden_states" in kwargs:
        args = (kwargs.pop("hidden_states"),)
    if torch.is_grad_enabled() and args and args[0].is_floating_point() and not args[0].requires_grad:
        args = (args[0].detach().requires_grad_(), *args[1:])
    return args, kwargs
