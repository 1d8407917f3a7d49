"""The step itself: a model with a given set of shortcuts, from examples to their targets' log-probabilities."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mixtune.errors import UserError
from mixtune_data.batch import Example
from mixtune_trainers.sequence.compressed import use_blockwise_attention
from mixtune_trainers.step.attention import Attend, PackedAttention, avoid_cudnn_attention, our_attention
from mixtune_trainers.step.kernels import EAGER, Kernels
from mixtune_trainers.step.linear import head_forward, watcher
from mixtune_trainers.step.log_probs import ChunkedHead, Transform, log_probs_of_logits
from mixtune_trainers.step.long_rope import LongRope
from mixtune_trainers.step.packing import Pack, filler, pack_examples, pack_slice
from mixtune_trainers.step.precision import autocast, cast_embeddings
from mixtune_trainers.step.recurrent import isolate_examples, length_batches, recurrent_modules
from mixtune_trainers.step.shortcuts import NEED_PACKING, Shortcut, checkpoint_layers, fuse
from mixtune_trainers.step.structure import decoder_of, has_sinks, head_dim, layers_of, routers_of, transformers_model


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
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    kept_layers: int = 0
    """So many of the last layers are left out of activation checkpointing."""


# Named tuples, because DeepSpeed looks into a module's arguments and results.
class MicroBatch(NamedTuple):
    """No examples make a filler, for a rank that has to keep step with the others."""

    examples: Sequence[Example]
    summed: bool = False
    """The loss will be a multiple of the log-probabilities' sum. Knowing it saves a head that trains some work."""
    least_calls: int = 1
    """Of a model that takes one sequence a call."""


class StepOutput(NamedTuple):
    log_probs: Tensor  # fp32 [targets], with a gradient; in the order of the examples, branches and alternatives
    balancing: Tensor | float  # an MoE's balancing loss, counted once for each of this rank's targets


class Decoder(Protocol):
    def next_logits(self) -> Tensor:
        """One call of the model: [sequences, vocabulary]."""


class Step(nn.Module):
    """Changes `model` in place. It still works by itself, with the same results."""

    def __init__(self, model: nn.Module, settings: StepConfig, notices: Sequence[str] = ()) -> None:
        super().__init__()
        avoid_cudnn_attention()
        self.model = model
        self.settings = settings
        self.device = settings.device
        self.notices = list(notices)
        self.leaves = layers_of(model)
        self.shortcuts = settings.shortcuts
        self.is_transformers = transformers_model(model) is not None
        self._balancing = _balancing_weight(model)
        self._attends = self._isolate_examples()
        self._attention = partial(our_attention, decoder_of(model).config) if self._attends else nullcontext
        self._recurrent = recurrent_modules(model) if self._attends else []
        self._long_rope = LongRope.of(decoder_of(model)) if self._attends else None
        for module in self._recurrent:
            isolate_examples(module)
        self.uses_our_attention = self._attends and not (self._recurrent or self._long_rope or has_sinks(model))
        """In generation too, where it keeps plain keys and values and nothing else."""
        if not self._attends:
            self.shortcuts -= NEED_PACKING
        if self._balancing:  # It is a statistic of all rows, so each must be there.
            self.shortcuts -= {Shortcut.TRIMMING}
        self._head = self._chunked_head() if Shortcut.CHUNKED_LOSS in self.shortcuts else None
        fuse(model, self.shortcuts, settings.kernels)
        if settings.dtype != torch.float32:
            cast_embeddings(model, settings.dtype)
        if settings.activation_checkpointing:
            checkpoint_layers(model, settings.kept_layers, self._attention)
        if settings.sharded:
            for leaf in self.leaves:
                leaf.register_forward_pre_hook(_track_input, with_kwargs=True)

    @cached_property
    def shared_token_cost(self) -> float | None:
        """The memory of a token that an example shares, beside that of its own. None if examples may not be regrouped.

        Only its keys and values are held again. A token's activations are at least 12 times the model's width.
        """
        if Shortcut.TRIMMING not in self.shortcuts:
            return None
        if self.settings.sequence or self._recurrent or self._long_rope:
            return 1.0
        config = decoder_of(self.model).config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return min(float(2 * heads * head_dim(self.model) / (12 * config.hidden_size)), 1.0)

    def passes(self, examples: Sequence[Example], *, summed: bool = False) -> list[MicroBatch]:
        """The forward passes for one micro-batch's examples. Each needs its own backward pass.

        When sharded, all ranks call this together, and then call the model equally often: ZeRO-3 gathers each layer
        collectively.
        """
        if Shortcut.PACKING in self.shortcuts or not self.settings.sharded:
            return [MicroBatch(examples, summed)]
        sizes = [max(len(examples), 1), max((len(example.branches) for example in examples), default=1)]
        most = torch.tensor(sizes, device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        count, calls = most.tolist()
        return [MicroBatch(examples[index : index + 1], summed, calls) for index in range(count)]

    def forward(self, batch: MicroBatch | Decoder) -> Any:
        """A `StepOutput`, or a decoder's next logits: ZeRO-3 plans its gathers by the calls of this module."""
        ours = isinstance(batch, MicroBatch) or self.uses_our_attention
        with autocast(self.device, self.settings.dtype), self._attention() if ours else nullcontext():
            if not isinstance(batch, MicroBatch):
                return batch.next_logits()
            sequences = [sequence for example in batch.examples for sequence in example.sequences()]
            if Shortcut.PACKING in self.shortcuts:
                return self._run(sequences, batch.summed)
            sequences += [filler()] * (max(batch.least_calls, 1) - len(sequences))
            log_probs, balancing = zip(*(self._run([one], batch.summed) for one in sequences), strict=True)
            return StepOutput(torch.cat(log_probs), sum(balancing))

    def _run(self, sequences: Sequence[Example], summed: bool) -> StepOutput:
        rope = self._long_rope
        rope = rope if rope and any(sequence.tokens > rope.original_length for sequence in sequences) else None
        if split := self.settings.sequence:
            pack = pack_slice(sequences, self.device, split.rank, split.size)
        else:
            pack = pack_examples(sequences, self.device, trim=Shortcut.TRIMMING in self.shortcuts and not rope)
        if self.is_transformers:
            with rope.by_example(pack, split.rank if split else 0) if rope else nullcontext():
                output = self._run_transformers(pack, summed)
        else:
            output = StepOutput(log_probs_of_logits(self.own_module_logits(pack.input_ids), pack.targets), 0.0)
        return output._replace(log_probs=_with_other_ranks(output.log_probs, pack, split)) if split else output

    def _run_transformers(self, pack: Pack, summed: bool) -> StepOutput:
        balance = bool(self._balancing) and self.training and torch.is_grad_enabled()
        arguments: dict[str, Any] = {"output_router_logits": balance} if self._balancing else {}
        if Shortcut.PACKING in self.shortcuts:
            arguments["position_ids"] = pack.position_ids
        if self._recurrent and len(pack.rows) > 1:
            arguments["length_batches"] = length_batches(pack.rows, self.device)
        if self._attends:
            attend: Attend = PackedAttention(pack.segments, self.settings.flash, self.settings.kernels)
            arguments["attend"] = self.settings.sequence.attention(attend) if self.settings.sequence else attend
            arguments["target_rows"] = None if watcher.get() else pack.targets.distinct_rows
        run = partial(self.model, input_ids=pack.input_ids, use_cache=False, **arguments)
        if self._head:
            with self._head.scoring(pack.targets, summed=summed) as scored:
                output = run()
            (log_probs,) = scored
        else:
            output = run()
            log_probs = log_probs_of_logits(output.logits.squeeze(0), pack.targets)
        # The loss divides by the step's number of targets, which makes this a weighted mean over the micro-batches.
        targets = len(pack.targets.originals)
        return StepOutput(log_probs, self._balancing * targets * output.aux_loss if balance else 0.0)

    def own_module_logits(self, input_ids: Tensor) -> Tensor:
        """From [1, tokens] to [tokens, vocabulary]."""
        output = self.model(input_ids)
        logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != input_ids.shape:
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"For input_ids of shape {list(input_ids.shape)} the model returned {found}. Its forward must "
                "return a tuple that starts with the logits of every position: [batch, length, vocabulary].",
                param="model.factory",
            )
        return logits.squeeze(0)

    def _isolate_examples(self) -> bool:
        """Keep the examples of a pack apart. Returns whether our attention function does it."""
        if Shortcut.PACKING not in self.shortcuts:
            return False
        split = self.settings.sequence
        return not use_blockwise_attention(self.model, split.group if split else None)

    def _chunked_head(self) -> ChunkedHead:
        base: Any = transformers_model(self.model)
        config = base.config.get_text_config()
        head = base.get_output_embeddings()
        if type(head) is nn.Linear:
            head.forward = partial(head_forward, head, self.settings.kernels.products)  # type: ignore[method-assign]
        return ChunkedHead(head, Transform.of(config), config.vocab_size, self.settings.kernels, self.settings.sharded)


def _with_other_ranks(own: Tensor, pack: Pack, split: SequenceSplit) -> Tensor:
    """All of a pack's log-probabilities. Each rank computes the whole loss, and the gradient of its own part."""
    before, after = pack.other_targets
    whole = nn.functional.pad(own.detach(), (before, after))
    if len(whole):
        dist.all_reduce(whole, group=split.group)
    return torch.cat([whole[:before], own, whole[before + len(own) :]])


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
