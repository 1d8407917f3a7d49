"""`model.new_tokens`: the base is seen as if it had always had a row for each.

A new row starts as the mean of the rows of the pieces that its text was split into. As an input it means roughly what
they meant, and as an output its logit lies among theirs, so the untrained model's predictions hardly move.
"""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from mixtune.errors import UserError
from mixtune_data.tokenizer import TokenPieces
from mixtune_trainers.models.naming import aliases, group_tensors
from mixtune_trainers.models.selection import Selection
from mixtune_trainers.models.stored import Stored


def with_new_rows(module: nn.Module, tensors: Mapping[str, Stored], pieces: TokenPieces) -> dict[str, Stored]:
    """`module` has the grown vocabulary. Besides the embeddings and the head, a table by token may have grown."""
    state, layers, result = module.state_dict(), _vocabulary_layers(module), dict(tensors)
    size = len(state[f"{layers[0]}.weight"])
    for group in group_tensors(module, tensors):
        shape, name = state[group.name].shape, group.stored_names[0]
        stored = tensors[name]
        by_token = group.converter is None and shape[:1] == (size,) and stored.shape[1:] == shape[1:]
        if by_token and (group.name.rpartition(".")[0] in layers or stored.shape[0] < size):
            result[name] = Stored(tuple(shape), stored.dtype, partial(_grown, stored, size, pieces))
    return result


def _grown(stored: Stored, size: int, pieces: TokenPieces) -> Tensor:
    old = stored.read()

    def blend(rows: Tensor) -> Tensor:
        return rows.mean(0, dtype=torch.float32).to(old.dtype) if old.is_floating_point() else rows[0]

    rows = torch.cat([old, blend(old).expand(max(size - len(old), 0), *old.shape[1:])])
    for token, parts in pieces.items():
        if known := [part for part in parts if part < len(old)]:
            rows[token] = blend(old[known])
    return rows


def layers_with_trained_rows(module: nn.Module, selection: Selection) -> list[str]:
    """Under LoRA, the layers in which only the new tokens' rows train. A tied head follows the embeddings."""
    layers, tied = _vocabulary_layers(module), aliases(module)
    if adapted := [layer for layer in layers if layer in selection.adapted]:
        raise UserError(
            f"{adapted[0]} cannot take both an adapter and model.new_tokens. Leave it out of tune.targets.",
            "tune.targets",
        )
    frozen = [layer for layer in layers if f"{layer}.weight" not in selection.whole]
    if frozen and not selection.adapted:
        raise UserError(
            f"tune.freeze holds {frozen[0]}, so model.new_tokens could not be learned. Do not freeze it.", "tune.freeze"
        )
    return frozen[:1] if _are_tied(frozen, tied) else frozen


def _are_tied(layers: list[str], tied: Mapping[str, Collection[str]]) -> bool:
    return len(layers) == 2 and f"{layers[1]}.weight" in tied[f"{layers[0]}.weight"]


def _vocabulary_layers(module: nn.Module) -> list[str]:
    """The input embeddings, then the head."""
    names = {layer: name for name, layer in module.named_modules()}
    return [names[module.get_input_embeddings()], names[module.get_output_embeddings()]]  # type: ignore[operator]
