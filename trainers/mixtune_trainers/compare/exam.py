"""What every model of an evaluation is asked. All that can be refused is found here, before a model is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixtune.errors import UserError
from mixtune.spec import EvaluationSpec, SourceSpec
from mixtune.spec.evaluation import MOST_ROWS, READING
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.survey.repeats import plain_text
from mixtune_trainers.compare.asking import Asker, Prompt
from mixtune_trainers.compare.entrants import Entrant
from mixtune_trainers.compare.rows import Drawn, Item, draw, pick_shots
from mixtune_trainers.compare.trained_rows import trained_on

_SHOT_POOL = 5000


@dataclass(frozen=True)
class Exam:
    items: list[Item]
    available: int
    is_repeat: NDArray[np.bool_]
    prompts: dict[Asker, list[Prompt]]
    max_tokens: int
    metrics: list[str]
    labels: list[str]
    notes: list[str]


def set_exam(spec: EvaluationSpec, entrants: Sequence[Entrant]) -> Exam:
    lead = next((one for one in entrants if one.task), None)
    source, drawn = _read(spec, lead)
    shots = _shots(spec, source, drawn)
    metrics, labels = _metrics(spec, drawn, lead)
    if "tool_call" in metrics:
        drawn.items, shots = ([item.at_last_call() for item in items] for items in (drawn.items, shots))
    if lead and lead.system and not spec.data.system:
        drawn.notes.append(f"Rows without a system prompt got the one that {lead.name} was trained with.")
    askers = [Asker(one, spec.data.system or (one if one.run else lead or one).system, shots) for one in entrants]
    items, prompts = _prompts(askers, drawn)
    is_repeat = np.zeros(len(items), bool)
    for one in entrants:
        if one.run and one.plan:
            is_repeat |= trained_on(one.run, one.plan, items, source.model_copy(update={"system": one.system}))
    max_tokens = spec.max_tokens or 2 * max(one.reference_tokens for own in prompts for one in own) + 16
    asked = dict(zip(askers, prompts, strict=True))
    return Exam(items, drawn.available, is_repeat, asked, max_tokens, metrics, labels, drawn.notes)


def _read(spec: EvaluationSpec, lead: Entrant | None) -> tuple[SourceSpec, Drawn]:
    """As the first run read its own rows, unless the spec says how, or these rows have other columns."""
    source: SourceSpec = spec.data.model_copy(update={"system": None})
    count = spec.rows and spec.rows + (_SHOT_POOL if spec.shots and not spec.shots_from else 0)
    if lead and lead.plan and lead.task and not source.model_fields_set & {*READING}:
        theirs = lead.plan.spec.sources[lead.task.index]
        if settings := {key: getattr(theirs, key) for key in READING if getattr(theirs, key) != getattr(source, key)}:
            with suppress(UserError):
                drawn = draw(like := source.model_copy(update=settings), count, spec.seed, to_score=True)
                drawn.notes.append(f"The rows were read as {lead.name} read its own: {', '.join(settings)}.")
                return like, drawn
    return source, draw(source, count, spec.seed, to_score=True)


def _shots(spec: EvaluationSpec, source: SourceSpec, drawn: Drawn) -> list[Item]:
    """Shots that come from the data are no longer scored, and neither is a row that asks the same."""
    if spec.shots_from:
        others = {"path": spec.shots_from, "split": "train"}
        pool = draw(
            source.model_copy(update=others), min(_SHOT_POOL + len(drawn.items), MOST_ROWS), spec.seed, to_score=False
        )
        return pick_shots(pool.items, spec.shots, drawn.items)
    if not spec.shots:
        return []
    shots = pick_shots(drawn.items[::-1], spec.shots, [])
    shown = {plain_text(shot.prompt) for shot in shots}
    rest = [item for item in drawn.items if plain_text(item.prompt) not in shown]
    if not rest:
        raise UserError("The shots leave no row to score. Ask for fewer, or give shots_from.", "shots")
    drawn.notes.append(f"{len(drawn.items) - len(rest):,} rows went to the shots, and are scored for no model.")
    drawn.available -= len(drawn.items) - len(rest)
    drawn.items = rest[: spec.rows]
    return shots


def _metrics(spec: EvaluationSpec, drawn: Drawn, lead: Entrant | None) -> tuple[list[str], list[str]]:
    """A small test file may show each label once, so the first run's labels count too."""
    known, shapes = lead.task.labels if lead and lead.task else [], drawn.shapes
    are_known = sum(shapes.labels[label] for label in known) >= 0.9 * drawn.available
    picked = ["accuracy", "macro_f1"] if are_known else shapes.metrics() or ["chrf"]
    metrics = list(dict.fromkeys(spec.data.metrics or picked))
    return metrics, list(dict.fromkeys([*known, *shapes.label_set(metrics)]))


def _prompts(askers: Sequence[Asker], drawn: Drawn) -> tuple[list[Item], list[list[Prompt]]]:
    """The rows that every model can be asked, and each model's prompts."""
    kept, asked, first_cause = [], [], ""
    for item in drawn.items:
        prompts = []
        try:
            for asker in askers:
                prompts.append(_fitting(asker, item))
        except SkippedRowError as skipped:
            first_cause = first_cause or f"{item.origin}, for {asker.entrant.name}: {skipped.detail}"
            continue
        kept.append(item)
        asked.append(prompts)
    if left := len(drawn.items) - len(kept):
        why = f"{left:,} of {len(drawn.items):,} rows cannot be put to every model"
        if left > len(kept):
            raise UserError(f"{why}. {first_cause}")
        drawn.notes.append(f"{why}, and are scored for none. {first_cause}")
        drawn.available -= left
    return kept, [list(own) for own in zip(*asked, strict=True)]


def _fitting(asker: Asker, item: Item) -> Prompt:
    prompt, limit = asker.prompt(item), asker.context_limit
    if limit and (needed := len(prompt.tokens) + prompt.reference_tokens) > limit:
        advice = " Ask for fewer shots." * bool(asker.entrant.shots)
        raise SkippedRowError("too_long", f"It has {needed:,} tokens, and the model takes {limit:,}.{advice}")
    return prompt
