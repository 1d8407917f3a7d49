"""Greedy answers of the exported model and of its base, in one process and within a time limit."""

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import psutil
import torch

from mixtune.runs.folder import RunFolder
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.export.chat import LanguageModel, inference_step
from mixtune_trainers.models.build import build_model
from mixtune_trainers.report.questions import Question
from mixtune_trainers.sizing.devices import local_devices
from mixtune_trainers.step.decoders import can_batch
from mixtune_trainers.step.generation import Request

_MOST_PARAMETERS_ON_CPU = 2e9
_BATCH_ROWS = 16

Tokens = list[int]


@dataclass(frozen=True)
class Answers:
    pairs: list[tuple[Question, Tokens, Tokens]]
    """Each question that was answered, with the base model's answer and the tuned one's."""
    left_out: str | None = None
    """Why some or all are missing."""


def answer(
    folder: RunFolder, questions: Sequence[Question], parameters: int, kind: Literal["cpu", "gpu"], seconds: float
) -> Answers:
    """The models are loaded one after the other, and each may generate for half of `seconds`."""
    if obstacle := _obstacle(parameters, kind):
        return Answers([], obstacle)
    model, device = folder.read_spec().model, torch.device("cuda" if kind == "gpu" else "cpu")
    exported = ModelSpec(path=str(folder.model), factory=model.factory, trust_remote_code=model.trust_remote_code)
    loaded = LanguageModel.load(exported, device)
    fitting = [q for q in questions if q.tokens and len(q.tokens) < (loaded.context_limit or len(q.tokens) + 1)]
    tuned = _answers(loaded, fitting, seconds / 2)

    dtype, facts = loaded.step.settings.dtype, (loaded.tokenizer, loaded.stops, loaded.context_limit)
    del loaded
    gc.collect()
    module = build_model(model, TuneSpec(method="full"), dtype=dtype, device=device, seed=0)
    base = _answers(LanguageModel(inference_step(module, dtype), *facts), fitting[: len(tuned)], seconds / 2)

    reasons = []
    if too_long := len(questions) - len(fitting):
        reasons.append(f"The model's context is too short for {too_long} of the prompts.")
    if late := len(fitting) - len(base):
        reasons.append(f"The {seconds:.0f} s that a report may take ran out before {late} of the prompts.")
    return Answers(list(zip(fitting, base, tuned, strict=False)), " ".join(reasons) or None)


def _obstacle(parameters: int, kind: Literal["cpu", "gpu"]) -> str | None:
    if kind == "cpu" and parameters > _MOST_PARAMETERS_ON_CPU:
        return f"A model of {parameters / 1e9:.1f} billion parameters would take too long to answer on a CPU."
    devices = local_devices(kind)
    if kind == "gpu":
        free, width = torch.cuda.mem_get_info()[0], 2 if devices.bf16 else 4
    else:  # A container shares its limit with Ray's own processes.
        free, width = min(psutil.virtual_memory().available, devices.memory_bytes // 2), 4
    needed = 1.5 * width * parameters
    if needed > free:
        return f"The model needs about {needed / 2**30:.0f} GB in one process, and {free / 2**30:.0f} GB are free."
    return None


def _answers(model: LanguageModel, questions: Sequence[Question], seconds: float) -> list[Tokens]:
    """For as many of the first questions as there is time for. No answer is cut short by the clock."""
    deadline, rows = time.monotonic() + seconds, _BATCH_ROWS if can_batch(model.step) else 1
    answers: list[Tokens] = []
    while (batch := questions[len(answers) :][:rows]) and not (answers and time.monotonic() > deadline):
        made: list[Tokens] = [[] for _ in batch]
        for index, token in model.generate([Request(one.tokens, one.most_new_tokens) for one in batch]):
            made[index].append(token)
        answers += made
    return answers
