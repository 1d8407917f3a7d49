"""LoRA adapters beside one base model, so that the rows of one forward pass can each have another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from mixtune.errors import UserError
from mixtune_trainers.models.tuned import read_adapter


@dataclass(frozen=True, eq=False)
class Adapter:
    layers: dict[str, tuple[Tensor, Tensor]]
    """A as [in, rank] with the scale in it, and B as [rank, out]."""
    mixes: bool
    """A routed expert sees only some rows, in another order, so its adapter cannot tell whose they are."""


class SharedBase:
    def __init__(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._module, self._dtype, self._device = module, dtype, device
        self._hooked: set[str] = set()
        self._active: list[tuple[Adapter, Tensor | None]] = []

    def load(self, folder: Path) -> Adapter:
        tuning, layers = read_adapter(folder), {}
        for name in tuning.adapted_layers:
            a, b = (tuning.tensors[f"{name}.lora_{part}.weight"].read().T for part in "AB")
            if not (a.isfinite().all() and b.isfinite().all()):  # Not even a factor of 0 would keep it from other rows.
                raise UserError("The adapter's weights are not finite: its training diverged.", "model")
            layers[name] = self._placed(a * tuning.lora_scale), self._placed(b)
            if name not in self._hooked:
                self._module.get_submodule(name).register_forward_hook(partial(self._add, name))
                self._hooked.add(name)
        return Adapter(layers, mixes=not any(".experts." in name for name in layers))

    @contextmanager
    def using(self, rows: Sequence[Adapter | None]) -> Iterator[None]:
        """The adapter of each row. If all have the same, a layer may see any number of rows."""
        for adapter in filter(None, dict.fromkeys(rows)):
            own = [[row is adapter] for row in rows]
            self._active.append((adapter, None if len(set(rows)) == 1 else self._placed(torch.tensor(own))))
        try:
            yield
        finally:
            self._active.clear()

    def _add(self, name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x, y = inputs[0].flatten(0, -2), output.flatten(0, -2)
        for adapter, own_rows in self._active:
            if name in adapter.layers:
                a, b = adapter.layers[name]
                low = x @ a
                y = torch.addmm(y, low if own_rows is None else low.mul_(own_rows), b)
        return y.view(output.shape)

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype).contiguous()
