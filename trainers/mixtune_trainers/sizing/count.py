"""Counts a model's activations by running its real layers, with the step's shortcuts, on fake tensors.

Only one layer of each kind runs, at two lengths, so a count takes about the same few seconds for any model.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mixtune_trainers.sizing.activations import Activations, Growth
from mixtune_trainers.sizing.fake import FakeStep, Tally
from mixtune_trainers.sizing.layout import DeviceKind
from mixtune_trainers.step.blocked_attention import KEEP_UP_TO
from mixtune_trainers.step.check import check_shortcuts
from mixtune_trainers.step.miniature import layer_kinds
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.structure import decoder_of, layers_of

_TOKENS = {"cpu": 1024, "gpu": 2048}
# What these save depends on the data.
_UNCERTAIN = {Shortcut.TRIMMING, Shortcut.LAST_LAYER}


def count_activations(model: nn.Module, device: DeviceKind, *, flash: bool) -> Activations:
    """`model` is a transformers model with its adapters, and may be without weights. It is left as it is."""
    shortcuts = check_shortcuts(model).accepted - _UNCERTAIN
    layers, watch = layers_of(model), _Watch()
    trained = ([parameter.requires_grad for parameter in layer.parameters()] for layer in layers)
    traits = list(zip(layer_kinds(model), trained, strict=True))
    kinds = [traits.index(own) for own in traits]
    repeats = {layer: _Repeat(layer, watch) for at, layer in enumerate(layers) if kinds[at] != at}
    fake = FakeStep(model, device, shortcuts, flash=flash, replaced=repeats)
    watch.attach(fake.step.model)
    least = _TOKENS[device]

    def counted(tokens: int) -> _Count:
        short = device == "cpu" and Shortcut.PACKING in shortcuts  # There, short examples keep the most.
        watch.count = _Count([], [])
        length = KEEP_UP_TO if short else tokens
        fake.run([length] * (tokens // length), watch.tally, first_target=length - 1)  # The head is not counted.
        watch.turn_to(None)
        return watch.count

    def growths(once: list[int], twice: list[int]) -> list[Growth]:
        return [Growth.through(least, *pair) for pair in zip(once, twice, strict=True)]

    once, twice = counted(least), counted(2 * least)
    saved = dict(zip(sorted(set(kinds)), growths(once.saved, twice.saved), strict=True))
    return Activations(
        saved=tuple(saved[kind] for kind in kinds),
        working=tuple(growths(once.working, twice.working)),
        layer_input=Growth.through(least, once.layer_input, twice.layer_input),
        shared=Growth.through(least, once.shared, twice.shared),
        vocabulary=decoder_of(model).config.vocab_size,
        whole_logits=Shortcut.CHUNKED_LOSS not in shortcuts,
    )


@dataclass
class _Count:
    saved: list[int]
    working: list[int]
    layer_input: int = 0
    shared: int = 0


class _Watch:
    """Reads the tally where a layer's forward or backward pass begins and ends."""

    def __init__(self) -> None:
        self.tally, self.count = Tally(), _Count([], [])
        self.latest_output: Any = None
        self._start = self._entry = 0
        self._in_backward: tuple[int, int] | None = None

    def attach(self, model: Any) -> None:
        layers = layers_of(model)
        inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
        for parameter in model.parameters():
            if id(parameter) not in inside:
                parameter.requires_grad_(False)
        # The first layer stands for later ones, whose input needs a gradient.
        model.get_input_embeddings().register_forward_hook(lambda _module, _inputs, rows: rows.requires_grad_())
        model.get_input_embeddings().register_forward_pre_hook(self._begin)
        decoder_of(model).register_forward_hook(lambda *_: setattr(self, "latest_output", None))
        for layer in layers:
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def turn_to(self, layer: tuple[int, int] | None) -> None:
        """`layer` is the index of the one whose backward pass begins, and the tally after its forward pass."""
        peak = self.tally.take_peak()
        if self._in_backward:
            index, after_forward = self._in_backward
            self.count.working[index] = max(self.count.working[index], peak - after_forward)
        self._in_backward = layer

    def _begin(self, *_: object) -> None:
        self._start = self.tally.live

    def _enter(self, *_: object) -> None:
        self._entry = self.tally.live
        if not self.count.saved:
            self.count.shared = self._entry - self._start
        self.tally.take_peak()

    def _leave(self, _layer: nn.Module, _inputs: object, output: Any) -> None:
        self.latest_output = output
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        layer = (len(self.count.saved), self.tally.live)
        self.count.saved.append(self.tally.live - self._entry)
        self.count.working.append(self.tally.take_peak() - self.tally.live)
        self.count.layer_input = hidden.numel() * hidden.element_size()
        hidden.register_hook(lambda _: self.turn_to(layer))


class _Repeat(nn.Module):
    """In the place of a layer whose kind has been counted. It hands on what the last real one gave."""

    def __init__(self, layer: nn.Module, watch: _Watch) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if not name.startswith("_")})
        self._watch = watch

    def forward(self, *_args: object, **_kwargs: object) -> Any:
        return self._watch.latest_output
