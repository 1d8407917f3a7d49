"""A batch of sequences that grow by a token a call, with what the model has to remember of them."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixtune_data.batch import Example
from mixtune_trainers.step.attention import PackedAttention
from mixtune_trainers.step.packing import pack_examples
from mixtune_trainers.step.precision import compute_dtype, without_autocast
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import Step
from mixtune_trainers.step.structure import transformers_model

Prompts = Sequence[Sequence[int]]

_PADDABLE_LAYERS = {"full_attention", "sliding_attention"}
_GROWTH = 256


def can_batch(step: Step) -> bool:
    """Recurrent and compressing layers, and code that is not transformers' own, may not ignore padding."""
    if step.uses_our_attention:
        return True
    model = transformers_model(step.model)
    if model is None or not type(model).__module__.startswith("transformers.models."):
        return False
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return not getattr(model, "_is_stateful", False) and set(layers) <= _PADDABLE_LAYERS


def decoder_for(step: Step, prompts: Prompts, room: int) -> "PackedDecoder | PlainDecoder":
    """`room` is how many tokens a sequence can grow by before the cache is copied into a larger one."""
    return PackedDecoder(step, prompts, room) if step.uses_our_attention else PlainDecoder(step, prompts)


class PackedDecoder:
    """On the step's shortcuts. The prompts are one pack, and so is each later token of all the sequences.

    Keys and values are kept as [sequences, heads, columns, dim], with every prompt ending in the same column.
    """

    def __init__(self, step: Step, prompts: Prompts, room: int) -> None:
        self._step, device = step, step.device
        # A target behind each prompt marks the row whose logits are wanted.
        examples = [
            Example("", np.array([*prompt, 0], np.int32), np.arange(len(prompt) + 1) == len(prompt))
            for prompt in prompts
        ]
        pack = pack_examples(examples, device, trim=Shortcut.TRIMMING in step.shortcuts)
        self._input_ids, self._positions, self._wanted = pack.input_ids, pack.position_ids, pack.targets
        self._prefill: PackedAttention | None = PackedAttention(
            pack.segments, step.settings.flash, step.settings.kernels
        )
        self._columns = width = max(map(len, prompts))
        self._capacity = width + room
        rows = [np.pad(own[: len(one)], (width - len(one), 0)) for own, one in zip(pack.rows, prompts, strict=True)]
        self._prompt_rows = torch.from_numpy(np.stack(rows)).to(device)
        self._starts = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
        self._cache: list[list[Tensor]] = []
        self._layer = 0

    def next_logits(self) -> Tensor:
        model: Any = self._step.model
        self._layer = 0
        inputs = {"input_ids": self._input_ids, "position_ids": self._positions, "use_cache": False}
        if self._prefill is None:
            output = model(**inputs, attend=self._attend_to_cache)
        else:
            head = transformers_model(model).get_output_embeddings()  # type: ignore[union-attr]
            with head.register_forward_pre_hook(lambda _, args: args[0].index_select(1, self._wanted.rows)):
                output = model(**inputs, attend=self._attend_and_keep, target_rows=self._wanted.distinct_rows)
        logits: Tensor = output.logits[0]
        return logits

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Only the sequences in `rows` go on, each with its token."""
        if len(rows) < len(self._starts):
            kept = torch.tensor(rows, device=self._starts.device)
            gaps = torch.tensor([at for at, row in enumerate(rows) if at != row], dtype=kept.dtype, device=kept.device)
            self._starts, moved = self._starts[kept], kept[gaps]
            for states in self._cache:
                for part, tensor in enumerate(states):
                    used = tensor[:, :, : self._columns]
                    used.index_copy_(0, gaps, used.index_select(0, moved))
                    states[part] = tensor[: len(rows)]
        self._input_ids = torch.tensor([tokens], device=self._starts.device)
        self._positions = (self._columns - self._starts)[None]
        self._prefill, self._columns = None, self._columns + 1
        if self._columns >= self._capacity:
            self.join()

    def join(self, *others: "PackedDecoder") -> None:
        """Takes over their sequences, behind its own, in a new cache with room to grow. All have just advanced."""
        parts = (self, *others)
        lengths = torch.cat([part._columns - part._starts for part in parts])
        width = int(lengths.max())
        for layer, states in enumerate(self._cache):
            for kind, own in enumerate(states):
                # Zeros, since even a column that is masked must be finite.
                joined = own.new_zeros(len(lengths), own.shape[1], width + _GROWTH, own.shape[3])
                for part, rows in zip(parts, joined.split([len(part._starts) for part in parts]), strict=True):
                    used = part._cache[layer][kind][:, :, max(part._columns - width, 0) : part._columns]
                    rows[:, :, width - used.shape[2] : width] = used
                states[kind] = joined
        self._input_ids = torch.cat([part._input_ids for part in parts], dim=1)
        self._starts, self._positions = width - lengths, lengths[None] - 1
        self._columns, self._capacity = width, width + _GROWTH

    def _attend_and_keep(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        assert self._prefill
        kept = []
        for states in (key[0], value[0]):  # [heads, rows, dim]
            shape = (len(self._starts), len(states), self._capacity, states.shape[2])
            kept.append(states.new_empty(shape, dtype=compute_dtype(query)))
            by_row = states.transpose(0, 1).index_select(0, self._prompt_rows.flatten())
            kept[-1][:, :, : self._columns] = by_row.unflatten(0, self._prompt_rows.shape).transpose(1, 2)
        self._cache.append(kept)
        return self._prefill(module, query, key, value, *args, **kwargs)

    def _attend_to_cache(
        self,
        _module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _attention_mask: None = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        (keys, values), end = self._cache[self._layer], self._columns
        self._layer += 1
        keys[:, :, end - 1], values[:, :, end - 1] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        first = max(0, end - sliding_window) if sliding_window else 0
        keys, values = keys[:, :, first:end], values[:, :, first:end]
        visible = (torch.arange(first, end, device=keys.device) >= self._starts[:, None])[:, None, None]
        # Heads that share keys become the queries of one product: [sequences, key heads, group, dim].
        queries = query[0].transpose(0, 1).to(keys.dtype).unflatten(1, (keys.shape[1], -1))
        scale = scaling or queries.shape[-1] ** -0.5
        with without_autocast(query):
            if softcap:
                scores = torch.tanh((queries @ keys.mT).float() * (scale / softcap)) * softcap
                attended = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values
            else:
                attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
        return attended.flatten(1, 2)[None], None


class PlainDecoder:
    """On the model's own attention and cache, padded on the left. A user's own module sees all tokens every time."""

    def __init__(self, step: Step, prompts: Prompts) -> None:
        self._step, width = step, max(map(len, prompts))
        self._input_ids = torch.tensor([[0] * (width - len(one)) + list(one) for one in prompts], device=step.device)
        starts = torch.tensor([[width - len(prompt)] for prompt in prompts], device=step.device)
        self._mask = (torch.arange(width, device=step.device) >= starts).long() if len(prompts) > 1 else None
        self._cache: Any = None

    def next_logits(self) -> Tensor:
        if (model := transformers_model(self._step.model)) is None:
            return self._step.own_module_logits(self._input_ids)[-1:]
        parameters = inspect.signature(model.forward).parameters
        name = "cache" if "cache" in parameters else "past_key_values"  # A model's own code may know only the older.
        unseen = self._input_ids if self._cache is None else self._input_ids[:, -1:]
        arguments = {name: self._cache} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
        if self._mask is not None:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -unseen.shape[1] :]
            arguments |= {"attention_mask": self._mask, "position_ids": positions}
        output = self._step.model(input_ids=unseen, use_cache=True, **arguments)
        self._cache = output.get(name, output.get("past_key_values"))
        logits: Tensor = output.logits[:, -1]
        return logits

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        kept, new = torch.tensor([rows, tokens], device=self._step.device)
        if len(rows) < len(self._input_ids):
            self._cache.batch_select_indices(kept)
        self._input_ids = torch.cat([self._input_ids[kept], new[:, None]], dim=1)
        self._mask = None if self._mask is None else F.pad(self._mask[kept], (0, 1), value=1)
