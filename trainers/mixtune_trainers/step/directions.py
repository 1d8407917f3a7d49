"""The directions of a layer's input in which a task's tokens stand out most from general ones.

An adapter whose `A` reads those changes the task's answers quickly, and others little. They are the leading
generalised eigenvectors of the two second moments. Starting LoRA from activations is known from EVA (arXiv 2410.07170),
CorDA (2406.05223) and LoRA-Null (2503.02659).
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mixtune_data.batch import Example
from mixtune_trainers.step.linear import adapter_of
from mixtune_trainers.step.packing import pack_examples
from mixtune_trainers.step.precision import without_autocast

# A sample leaves out directions that general text does have. So each counts with at least this much of the mean energy.
_RIDGE = 0.1
_ROUNDS = 4


class DirectionFinder:
    """Watches one pass over `examples`. It keeps no activations, and no matrix larger than the sample's."""

    def __init__(self, task: Sequence[Example], general: Sequence[Example]) -> None:
        self.examples = [*task, *general]
        self.found: dict[Tensor, Tensor] = {}
        pack = pack_examples(self.examples, torch.device("cpu"), trim=True)
        self._rows = pack.input_ids.shape[1]
        of_general = np.unique(np.concatenate(pack.rows[len(task) :]))
        self._task = torch.from_numpy(np.setdiff1d(np.arange(self._rows), of_general))
        self._general = torch.from_numpy(of_general)

    def __call__(self, x: Tensor, modules: Sequence[nn.Module]) -> None:
        adapters = [one.a for one in map(adapter_of, modules) if one and one.a.weight not in self.found]
        if adapters and x.shape[:-1].numel() == self._rows and (rank := adapters[0].out_features) <= x.shape[-1]:
            with without_autocast(x):
                task, general = (x.flatten(0, -2)[rows.to(x.device)].float() for rows in (self._task, self._general))
                if (directions := task_directions(task, general, rank)) is not None:
                    self.found.update({adapter.weight: directions.cpu() for adapter in adapters})


def task_directions(task: Tensor, general: Tensor, rank: int) -> Tensor | None:
    """[rank, inputs], from rows of inputs. On general tokens each gives half the energy of a row of PEFT's `A`."""
    scale = general.square().mean().sqrt()
    if not (len(task) and scale > 0 and (scale + task.sum()).isfinite()):
        return None
    task, general = (rows / (scale * len(rows) ** 0.5) for rows in (task, general))
    solve, inputs = _solver(general), task.shape[1]
    start = torch.randn(inputs, min(2 * rank, inputs), generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(start.to(task.device)).Q
    for _ in range(_ROUNDS):  # With a little of the old basis, for a task that has fewer directions than the rank.
        basis = torch.linalg.qr(solve(task.T @ (task @ basis)) + 0.01 * basis).Q
    of_task, of_general = ((rows @ basis).double() for rows in (task, general))
    ridge = _RIDGE * torch.eye(basis.shape[1], device=basis.device)
    whiten = torch.linalg.cholesky(of_general.T @ of_general + ridge).inverse().T
    leading = torch.linalg.eigh(whiten.T @ of_task.T @ of_task @ whiten).eigenvectors.flip(1)[:, :rank]
    directions: Tensor = (basis @ (whiten @ leading).float()).T / 6**0.5
    return (directions * (directions @ start[:, :1].to(task.device)).sign()).contiguous()


def _solver(general: Tensor) -> Callable[[Tensor], Tensor]:
    """Divides by the second moment with its ridge: for a wide layer, by way of the smaller product of the rows."""
    is_wide = general.shape[1] > len(general)
    product = general @ general.T if is_wide else general.T @ general
    product.diagonal().add_(_RIDGE)
    factor = torch.linalg.cholesky(product)
    if is_wide:
        return lambda right: (right - general.T @ torch.cholesky_solve(general @ right, factor)) / _RIDGE
    return lambda right: torch.cholesky_solve(right, factor)
