"""Build the fastest step that is right for this model on this device."""

import torch
from torch import nn

from mixtune.errors import UserError
from mixtune_trainers.step.check import CheckResult, check_shortcuts, compile_fault, compiled, flash_fault
from mixtune_trainers.step.four_bit import StackState, quant_state_of
from mixtune_trainers.step.kernels import EAGER
from mixtune_trainers.step.recurrent import recurrent_modules
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import SequenceSplit, Step, StepConfig
from mixtune_trainers.step.structure import has_sinks, head_dim, transformers_model

_OWN_MODULE = CheckResult(frozenset(), {Shortcut.PACKING: "the model is not a transformers model"})


def build_step(
    model: nn.Module,
    *,
    dtype: torch.dtype,
    activation_checkpointing: bool = False,
    kept_layers: int = 0,
    compile: bool = False,
    sharded: bool = False,
    sequence: SequenceSplit | None = None,
) -> Step:
    """`model` is on its device, and is changed in place. Matrices multiply in `dtype`. `sharded` means ZeRO-3."""
    device = next(model.parameters()).device
    verdict = _OWN_MODULE if transformers_model(model) is None else check_shortcuts(model, device)
    if sequence is not None:
        _require_splittable(model, verdict)
    if Shortcut.EXPERTS not in verdict.accepted and any(
        isinstance(quant_state_of(parameter), StackState) for parameter in model.parameters()
    ):
        reason = verdict.refused.get(Shortcut.EXPERTS) or verdict.refused.get(Shortcut.PACKING)
        raise UserError(
            f"This model's experts cannot run in four bits here: {reason}. Set tune.quantize_experts: false.",
            param="tune.quantize_experts",
        )
    faults = {shortcut.value: reason for shortcut, reason in verdict.refused.items()}

    flash = device.type == "cuda" and dtype != torch.float32 and Shortcut.PACKING in verdict.accepted
    if flash and (fault := flash_fault(device, dtype, head_dim(model), sinks=has_sinks(model))):
        flash, faults["flash attention"] = False, fault
    compile = compile and bool(verdict.accepted)  # Only the shortcuts call kernels.
    if compile and (fault := compile_fault(device, dtype)):
        compile, faults["compiled kernels"] = False, fault

    kernels = compiled(device) if compile else EAGER
    settings = StepConfig(
        verdict.accepted, dtype, flash, kernels, activation_checkpointing, sharded, sequence, device, kept_layers
    )
    notices = [f"Training without {name}: {why}. This costs speed, not accuracy." for name, why in faults.items()]
    return Step(model, settings, notices)


def _require_splittable(model: nn.Module, verdict: CheckResult) -> None:
    if reason := verdict.refused.get(Shortcut.PACKING):
        reason = f"that needs {Shortcut.PACKING.value}, and {reason}"
    elif recurrent_modules(model):
        reason = "its recurrent layers carry state from each token to the next"
    if reason:
        raise UserError(
            f"This model's sequences cannot be split over workers, because {reason}. "
            "Set compute.sequence_parallel to 1.",
            param="compute.sequence_parallel",
        )
