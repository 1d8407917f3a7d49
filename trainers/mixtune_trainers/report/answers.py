"""Greedy answers of the exported model and of its base, in one process and within a time limit."""

import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from mixtune.runs.folder import RunFolder
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.export.chat import LanguageModel
from mixtune_trainers.models.build import build_model
from mixtune_trainers.report.questions import Question
from mixtune_trainers.sizing.devices import local_devices

_MOST_PARAMETERS_ON_CPU = 2e9
_BATCH_ROWS = 16
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_PADDABLE_LAYERS = {"full_attention", "sliding_attention"}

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
    speaker = LanguageModel.load(exported, device)
    fitting = [q for q in questions if q.tokens and len(q.tokens) < (speaker.context_limit or len(q.tokens) + 1)]
    tuned = _answers(speaker, fitting, seconds / 2)

    dtype = next(speaker.module.parameters()).dtype
    speaker = replace(speaker, module=nn.Identity())
    gc.collect()
    module = build_model(model, TuneSpec(method="full"), dtype=dtype, device=device, seed=0).eval()
    base = _answers(replace(speaker, module=module), fitting[: len(tuned)], seconds / 2)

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


def _answers(speaker: LanguageModel, questions: Sequence[Question], seconds: float) -> list[Tokens]:
    """For as many of the first questions as there is time for. No answer is cut short by the clock."""
    deadline = time.monotonic() + seconds
    answers: list[Tokens] = []
    for batch in _batches(questions, _BATCH_TOKENS[speaker.device.type] if _can_pad(speaker.module) else 0):
        if answers and time.monotonic() > deadline:
            break
        if len(batch) == 1:
            answers.append(list(speaker.continuation(batch[0].tokens, batch[0].most_new_tokens, temperature=0)))
        else:
            answers += _together(speaker, batch)
    return answers


def _can_pad(module: nn.Module) -> bool:
    """Recurrent and compressing layers, and code that is not transformers' own, may not ignore padding."""
    if not isinstance(module, PreTrainedModel) or not type(module).__module__.startswith("transformers.models."):
        return False
    layers = getattr(module.config.get_text_config(), "layer_types", None) or ()
    return not getattr(module, "_is_stateful", False) and set(layers) <= _PADDABLE_LAYERS


def _batches(questions: Sequence[Question], most_tokens: int) -> Iterator[list[Question]]:
    batch: list[Question] = []
    for question in questions:
        padded = (len(batch) + 1) * max(len(one.tokens) for one in (*batch, question))
        if batch and (len(batch) == _BATCH_ROWS or padded > most_tokens):
            yield batch
            batch = []
        batch.append(question)
    if batch:
        yield batch


@torch.no_grad()
def _together(speaker: LanguageModel, batch: Sequence[Question]) -> list[Tokens]:
    """Padded on the left. `generate` would apply the penalties of each model's own generation config."""
    width, limit = max(len(question.tokens) for question in batch), speaker.context_limit or 2**31
    room = [min(question.most_new_tokens, limit - len(question.tokens)) for question in batch]
    ids = torch.tensor([[0] * (width - len(q.tokens)) + q.tokens for q in batch], device=speaker.device)
    mask = torch.tensor([[0] * (width - len(q.tokens)) + [1] * len(q.tokens) for q in batch], device=speaker.device)
    answers: list[Tokens] = [[] for _ in batch]
    cache, speaking = None, set(range(len(batch)))
    while speaking:
        positions = (mask.cumsum(1) - 1).clamp(0, limit - 1)[:, -ids.shape[1] :]
        output = speaker.module(
            ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        ids, cache = output.logits[:, -1:, : len(speaker.tokenizer)].argmax(-1), output.cache
        mask = nn.functional.pad(mask, (0, 1), value=1)
        for row, token in enumerate(ids.flatten().tolist()):
            if row in speaking and token not in speaker.stops:
                answers[row].append(token)
            if token in speaker.stops or len(answers[row]) == room[row]:
                speaking.discard(row)
    return answers
