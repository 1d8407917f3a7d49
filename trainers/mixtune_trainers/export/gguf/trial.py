"""Tries a GGUF file in llama.cpp: whether it reads prompts as training did, and its loss on held-out rows."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixtune.runs.checkpoints import read_manifest
from mixtune.runs.summary import GgufSummary
from mixtune_data.batch import Example
from mixtune_data.store import load_held_out
from mixtune_trainers.budget.probes import rows_of
from mixtune_trainers.export.contents import Trained
from mixtune_trainers.export.gguf.programs import LlamaCpp, ProgramFailed
from mixtune_trainers.export.gguf.server import Server, serving
from mixtune_trainers.export.gguf.vocabulary import rendered
from mixtune_trainers.report.rows import read_rows
from mixtune_trainers.training.state import TrainerState

TOLERANCE = 0.1
"""Of training's gain."""

_ROWS, _TARGETS, _LONGEST = 64, 1024, 8192
_SECONDS = 300
_QUESTION = {"role": "user", "content": "What's 1234 + 56, in words?\n\n  Thanks."}
_CONVERSATIONS = (
    [_QUESTION],
    [{"role": "system", "content": "Be brief."}, _QUESTION, {"role": "assistant", "content": "No."}, _QUESTION],
)


@dataclass(frozen=True)
class _Sampled:
    example: Example
    before: float = math.nan
    after: float = math.nan
    """Summed losses, if the run measured them."""


def try_file(
    llama: LlamaCpp, trained: Trained, tokenizer: Any, gguf: GgufSummary, file: Path, half: Path, *, chat: bool
) -> GgufSummary:
    """`half` is the file before quantising. It is run only if the run has no losses of its own for this step."""
    sample = _sample(trained)
    context = max([1024, *(one.example.tokens + 1 for one in sample)])
    with serving(llama, file, context) as server:
        warnings = list(_misreadings(server, tokenizer, sample, chat=chat))
        losses = _losses(server, llama, trained, sample)
    after = [one.after for one in sample[: len(losses)]]
    if math.isnan(sum(after)):
        with serving(llama, half, context) as server:
            after = _losses(server, llama, trained, sample[: len(losses)])
    rows = len(after)
    figures: dict[str, float | None] = {"rows": rows}
    if targets := sum(one.example.loss_tokens for one in sample[:rows]):
        sums = {"loss": losses, "loss_unquantized": after, "loss_before": [one.before for one in sample]}
        means = {name: sum(values[:rows]) / targets for name, values in sums.items()}
        figures |= {name: mean for name, mean in means.items() if math.isfinite(mean)}
    gguf = gguf.model_copy(update=figures)
    if (gguf.lost or 0) > TOLERANCE:
        advice = (
            "Quantise less." if gguf.quantize != "f16" else "llama.cpp computes another model: do not use this file."
        )
        warnings.append(f"At {gguf.quantize}, more than {TOLERANCE:.0%} of what training gained is lost. {advice}")
    return gguf.model_copy(update={"warnings": [*gguf.warnings, *warnings]})


def _sample(trained: Trained) -> list[_Sampled]:
    """From each source in turn. Of a pair it is the chosen answer, whose loss a run does not keep."""
    held_out = trained.held_out()
    by_source = _measured(trained, held_out) or [
        [_Sampled(examples[row[0]].sequences()[0]) for row in rows_of(examples) if examples[row[0]].good]
        for examples in held_out.values()
    ]
    sample, targets = [], 0
    for one in itertools.chain.from_iterable(itertools.zip_longest(*by_source)):
        if one and one.example.tokens <= _LONGEST and targets < _TARGETS:
            sample.append(one)
            targets += one.example.loss_tokens
    return sample[:_ROWS]


def _measured(trained: Trained, held_out: dict[str, list[Example]]) -> list[list[_Sampled]]:
    """Nothing unless the run evaluated this step, on rows that are one supervised example each."""
    manifest = read_manifest(trained.folder.checkpoint(trained.step))
    if manifest is None or not trained.folder.row_losses(trained.step).exists():
        return []
    scored = TrainerState.model_validate(manifest.loop).sample.for_loss(
        load_held_out(trained.folder), trained.spec.seed
    )
    rows = read_rows(trained.folder, {name: scored[name] for name in held_out}, trained.step)
    whole = (
        [_Sampled(row.example, row.before, row.after) for row in own if row.size == row.example.loss_tokens]
        for own in rows.values()
        if not any(row.example.branches for row in own)
    )
    return [own for own in whole if own]


def _losses(server: Server, llama: LlamaCpp, trained: Trained, sample: Sequence[_Sampled]) -> list[float]:
    """Of as many rows as the time allows."""
    deadline, stop = time.monotonic() + _SECONDS, next(iter(trained.tokenizer.stops), 0)
    losses: list[float] = []
    for one in sample:
        ids, loss = one.example.input_ids.tolist(), 0.0
        for at in one.example.loss_mask.nonzero()[0]:
            if time.monotonic() > deadline:
                return losses
            loss -= server.log_prob(ids[:at], ids[at], stop)
            llama.on_progress()
        losses.append(loss)
    return losses


def _misreadings(server: Server, tokenizer: Any, sample: Sequence[_Sampled], *, chat: bool) -> Iterator[str]:
    texts = [tokenizer.decode(one.example.input_ids.tolist()) for one in sample]
    if count := sum(
        server.tokens(text, as_prompt=False) != tokenizer.encode(text, add_special_tokens=False) for text in texts
    ):
        yield f"llama.cpp splits {count} of {len(texts)} held-out rows into other tokens than training did."
    try:
        same = all(
            server.prompt_tokens(messages) == tokenizer.encode(text, add_special_tokens=False)
            for messages in _CONVERSATIONS
            if chat and (text := rendered(tokenizer, messages))
        )
    except ProgramFailed:
        same = False
    if not same:
        yield "llama.cpp makes other tokens of a conversation than training did, so its answers may be worse."
