"""Answers many requests at once on one device. A request joins the running batch as soon as its prompt is read."""

import functools
import os
import traceback
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch

from mixtune.errors import RunError, UserError
from mixtune.runs import base_model
from mixtune.runs.chat import ChatTask, Failure, Piece, Reply, Served, Weights, is_last
from mixtune.runs.model_files import read_json
from mixtune_trainers.export.chat import inference_dtype, load_module
from mixtune_trainers.models.base import empty_module
from mixtune_trainers.models.build import count_parameters
from mixtune_trainers.serving.adapters import Adapter, SharedBase
from mixtune_trainers.serving.answer import Answer
from mixtune_trainers.serving.prompts import Prompter
from mixtune_trainers.serving.sampling import Sampler
from mixtune_trainers.sizing.devices import local_devices
from mixtune_trainers.step.check import check_shortcuts
from mixtune_trainers.step.decoders import PackedDecoder, PlainDecoder, decoder_for
from mixtune_trainers.step.generation import BATCH_TOKENS, closing_gaps
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import Step, StepConfig
from mixtune_trainers.step.structure import transformers_model

DEFAULT_MAX_TOKENS = 2048
_BATCH_ROWS = 32
_KEPT_MODELS = 8
# The fused layers read their children's weights, and would pass the adapters by.
_SHORTCUTS = frozenset({Shortcut.PACKING, Shortcut.NORM})

Replies = list[tuple[int, Reply]]


@dataclass(frozen=True)
class _Model:
    prompter: Prompter
    generation_config: dict[str, Any]
    adapter: Adapter | None


@dataclass(frozen=True)
class _Row:
    id: int
    answer: Answer
    sampler: Sampler
    adapter: Adapter | None


@dataclass
class _Batch:
    decoder: PackedDecoder | PlainDecoder
    rows: list[_Row]


class _TooLong(UserError):
    pass


class Engine:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        dtype = inference_dtype(weights.model, device)
        _require_memory(weights, dtype, device)
        module = load_module(weights.model, device, four_bit=weights.four_bit).requires_grad_(False).eval()
        safe = check_shortcuts(module, device).accepted if transformers_model(module) else frozenset()
        self._step = Step(module, StepConfig(safe & _SHORTCUTS, dtype, device=device)).eval()
        self._base = SharedBase(module, dtype, device)
        self._context = base_model.context_limit(weights.model) or BATCH_TOKENS[device.type]
        self._model = functools.lru_cache(_KEPT_MODELS)(self._load)
        self._waiting: deque[_Row] = deque()
        self._batches: list[_Batch] = []
        self._cancelled: set[int] = set()

    @torch.no_grad()
    def advance(self, added: Mapping[int, ChatTask], cancelled: Collection[int]) -> Replies:
        """Takes or refuses each new task. In a call without any, every running answer grows by a token."""
        self._waiting = deque(row for row in self._waiting if row.id not in cancelled)
        self._cancelled.update(cancelled)
        if added:
            return [(number, self._take(number, task)) for number, task in added.items()]
        replies: Replies = []
        while self._waiting and self._has_room(self._waiting[0]):
            row = self._waiting.popleft()
            self._batches.append(_Batch(decoder_for(self._step, [row.answer.prompt.tokens], 2), [row]))
        going_on: list[_Batch] = []
        for batch in self._batches:
            try:
                replies += self._next_tokens(batch)
                if batch.rows:
                    _join(batch, going_on)
            except Exception as error:  # Mostly memory. The other batches can go on.
                replies += zip([row.id for row in batch.rows], repeat(failure_of(error)))
        self._batches = going_on
        self._cancelled.clear()
        return replies

    def _take(self, number: int, task: ChatTask) -> Reply:
        try:
            model = self._model(task.served.model_dump_json())
        except Exception as error:
            return failure_of(error)
        try:
            prompt, wording = model.prompter.prompt(task), model.prompter.wording
            answer = Answer(task, prompt, wording, self._room(len(prompt.tokens), task.sampling.max_tokens))
            sampler = Sampler(task.sampling, model.generation_config, wording.vocabulary)
        except UserError as error:
            cause = "too_long" if isinstance(error, _TooLong) else "request"
            return Failure(cause=cause, message=error.message, param=error.param)
        except Exception as error:  # One request must not end the others.
            return failure_of(error)
        self._waiting.append(_Row(number, answer, sampler, model.adapter))
        return Piece(prompt_tokens=len(prompt.tokens))

    def _load(self, described: str) -> _Model:
        served = Served.model_validate_json(described)
        with _environment(served.environment):
            folder = base_model.fetch(served.model, weights=served.is_adapter)
            settings = folder / "generation_config.json"
            adapter = self._base.load(folder) if served.is_adapter else None
            return _Model(Prompter.of(served), read_json(settings) if settings.exists() else {}, adapter)

    def _room(self, prompt: int, wanted: int | None) -> int:
        """In OpenAI's words, which some programs look for."""
        limit = f"This model's maximum context length is {self._context} tokens."
        if prompt >= self._context:
            fix = "Please reduce the length of the messages."
            raise _TooLong(f"{limit} However, your messages resulted in {prompt} tokens. {fix}", "messages")
        if wanted and prompt + wanted > self._context:
            raise _TooLong(
                f"{limit} However, you requested {prompt + wanted} tokens ({prompt} in the messages, {wanted} in the "
                "completion). Please reduce the length of the messages or completion.",
                "messages",
            )
        return wanted or min(DEFAULT_MAX_TOKENS, self._context - prompt)

    def _has_room(self, new: _Row) -> bool:
        """Every row of a batch takes as much of the cache as the longest."""
        answers = [new.answer, *(row.answer for batch in self._batches for row in batch.rows)]
        cached = len(answers) * max(len(one.prompt.tokens) + one.max_tokens for one in answers)
        return len(answers) == 1 or (len(answers) <= _BATCH_ROWS and cached <= BATCH_TOKENS[self._step.device.type])

    def _next_tokens(self, batch: _Batch) -> Replies:
        with self._base.using([row.adapter for row in batch.rows]):
            logits = self._step(batch.decoder)
        pieces = [
            row.answer.add(row.sampler.choose(own, row.answer.prompt.tokens, row.answer.tokens))
            for row, own in zip(batch.rows, logits, strict=True)
        ]
        replies: Replies = [(row.id, piece) for row, piece in zip(batch.rows, pieces, strict=True)]
        kept = closing_gaps([not is_last(piece) and number not in self._cancelled for number, piece in replies])
        if rows := [batch.rows[at] for at in kept]:
            batch.decoder.advance(kept, [row.answer.tokens[-1] for row in rows])
        batch.rows = rows
        return replies


def failure_of(error: Exception) -> Failure:
    traceback.print_exception(error)
    if isinstance(error, torch.OutOfMemoryError):
        message = "The device ran out of memory. Send less at once, or serve this model with vLLM on several."
    else:
        message = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
    return Failure(cause="model", message=message)


def _join(batch: _Batch, others: list[_Batch]) -> None:
    """A batch that cannot join another takes turns with them."""
    for other in others:
        adapters = {row.adapter for row in (*batch.rows, *other.rows)}
        mix = len(adapters) == 1 or all(adapter is None or adapter.mixes for adapter in adapters)
        if mix and isinstance(batch.decoder, PackedDecoder) and isinstance(other.decoder, PackedDecoder):
            other.decoder.join(batch.decoder)
            other.rows += batch.rows
            return
    others.append(batch)


def _require_memory(weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
    """Before the download, and before a node runs out of memory beneath other work."""
    parameters = sum(count_parameters(empty_module(weights.model, dtype, buffers=False)))
    needed = parameters * (0.5 if weights.four_bit else dtype.itemsize)
    found = local_devices("cpu" if device.type == "cpu" else "gpu")
    if needed > 0.9 * found.memory_bytes:
        raise UserError(
            f"Its weights take {needed / 1e9:.1f} GB, and one {found.name} has {found.memory_bytes / 1e9:.1f} GB. "
            "Download the model, and serve it with vLLM on several devices."
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
