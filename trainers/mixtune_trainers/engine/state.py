"""The optimizer's state by parameter name, whichever way the ZeRO stage has divided it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mixtune.errors import UserError
from mixtune.runs.checkpoints import Manifest
from mixtune.runs.storage import Location
from mixtune_trainers.checkpoints.shards import Piece, ShardReader
from mixtune_trainers.engine import zero
from mixtune_trainers.engine.replicated import ReplicatedAdamW

_MOMENTS = ("exp_avg", "exp_avg_sq")


class OptimizerState:
    def __init__(self, model: nn.Module, optimizer: Any, adam: torch.optim.AdamW) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer = optimizer
        self._adam = adam
        # Adam would create these in its first step. Now they can be restored, and a model too large fails at once.
        for master in zero.masters(optimizer):
            moments = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            adam.state[master] = {"step": master.new_zeros(()), **moments}

    @property
    def updates(self) -> int:
        """Steps that were applied, which Adam's bias correction counts."""
        return int(next(iter(self._adam.state.values()))["step"])

    def own_pieces(self, *, copy: bool) -> list[Piece]:
        """This worker's part of a checkpoint, which no other's overlaps: a copy in main memory, or the live state."""
        pieces = self._held()
        if isinstance(self._optimizer, ReplicatedAdamW):
            pieces = [_share(piece, dist.get_rank(), dist.get_world_size()) for piece in pieces]
        return [_copied(piece) if copy else piece for piece in pieces if piece.start < piece.stop]

    def load(self, location: Location, manifest: Manifest, updates: int, share: float) -> None:
        """Read what this worker holds, and nothing else. A collective."""
        self._require_same_parameters(location, manifest)
        reader = ShardReader(location, manifest)
        for piece in self._held():
            # `B` starts at 0, so with `A` whole an adapter's change is that share too.
            if share == 1 or ".lora_A." in piece.name:
                reader.fill(piece)
            else:
                stored = torch.empty_like(piece.tensors["weight"])
                reader.fill(replace(piece, tensors={"weight": stored}))
                piece.tensors["weight"].lerp_(stored, share)
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        zero.publish(self._optimizer)

    def set_weights(self, weights: Mapping[Tensor, Tensor]) -> None:
        """The whole values of some parameters. A collective."""
        by_name = {name: weights[parameter] for parameter, name in self._names.items() if parameter in weights}
        for piece in self._held():
            if piece.name in by_name:
                piece.tensors["weight"].copy_(by_name[piece.name].flatten()[piece.start : piece.stop])
        zero.publish(self._optimizer)

    def _held(self) -> list[Piece]:
        """Views of the live state."""
        pieces = []
        for fragment in zero.fragments(self._optimizer):
            state = self._adam.state[fragment.master]
            tensors = {"weight": fragment.master.detach()} | {moment: state[moment] for moment in _MOMENTS}
            span = slice(fragment.offset, fragment.offset + fragment.stop - fragment.start)
            views = {kind: tensor.view(-1)[span] for kind, tensor in tensors.items()}
            parameter = fragment.parameter
            pieces.append(Piece(self._names[parameter], zero.whole_shape(parameter), fragment.start, views))
        return pieces

    def _require_same_parameters(self, location: Location, manifest: Manifest) -> None:
        ours = {name: zero.whole_shape(parameter) for parameter, name in self._names.items()}
        stored = {name: tuple(parameter.shape) for name, parameter in manifest.parameters.items()}
        for name in sorted(ours | stored):
            if ours.get(name) != stored.get(name):
                raise UserError(
                    f"The checkpoint {location} belongs to another model or other tune settings: {name} is "
                    f"{stored.get(name, 'not trained')} there and {ours.get(name, 'not trained')} here. "
                    "Train into a new folder.",
                    param="model",
                )


def _copied(piece: Piece) -> Piece:
    return replace(piece, tensors={kind: tensor.to("cpu", copy=True) for kind, tensor in piece.tensors.items()})


def _share(piece: Piece, rank: int, workers: int) -> Piece:
    """Under ZeRO-0 every worker holds everything, so each writes a part."""
    start, stop = (piece.stop * index // workers for index in (rank, rank + 1))
    return replace(piece, start=start, tensors={kind: tensor[start:stop] for kind, tensor in piece.tensors.items()})
