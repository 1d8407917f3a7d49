"""An evaluation from its spec to its result."""

import itertools
import tempfile
from collections.abc import Callable

import torch

from mixtune.errors import UserError
from mixtune.runs.evaluation import AnsweredRow, EvaluationResult, ModelScores, Score
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec
from mixtune.spec.metrics import JudgeSpec, own_file
from mixtune_trainers.compare.asking import Replies
from mixtune_trainers.compare.entrants import Entrant, entrants_of
from mixtune_trainers.compare.exam import Exam, set_exam
from mixtune_trainers.compare.scores import score_of, side_by_side
from mixtune_trainers.metrics import judge, own
from mixtune_trainers.metrics.figure import Case, Mean

Say = Callable[[str], None]

_EXAMPLES, _EXAMPLE_CHARACTERS = 30, 600


def evaluate_here(spec: EvaluationSpec, say: Say) -> tuple[EvaluationResult, list[AnsweredRow]]:
    with tempfile.TemporaryDirectory(prefix="mixtune-") as scratch:
        return evaluate(spec, Location(scratch), say)


def evaluate(spec: EvaluationSpec, scratch: Location, say: Say) -> tuple[EvaluationResult, list[AnsweredRow]]:
    """Checkpoints are exported below `scratch`."""
    device = _device(spec)
    for name in filter(own_file, spec.data.metrics or ()):
        own.load(name)
    if spec.judge:
        judge.check(spec.judge)
    say("Reading the rows")
    entrants = entrants_of(spec, scratch)
    exam = set_exam(spec, entrants)
    replies = [asker.answer(prompts, exam.max_tokens, device, say) for asker, prompts in exam.prompts.items()]
    say("Scoring the answers")
    models, repeats = _scored(exam, entrants, replies, spec.judge), int(exam.is_repeat.sum())
    rows = [
        AnsweredRow(
            origin=item.origin,
            prompt=item.prompt,
            reference=item.reference,
            answers={one.name: given.texts[index] for one, given in zip(entrants, replies, strict=True)},
            repeat=bool(exam.is_repeat[index]),
        )
        for index, item in enumerate(exam.items)
    ]
    result = EvaluationResult(
        rows=len(rows),
        rows_available=exam.available,
        seed=spec.seed,
        repeated_rows=repeats,
        max_tokens=exam.max_tokens,
        models=models,
        notes=[*exam.notes, *_warnings(models, repeats, len(rows), exam.max_tokens)],
        examples=_examples(rows),
    )
    return result, sorted(rows, key=_place)


def _device(spec: EvaluationSpec) -> torch.device:
    if spec.compute.device == "gpu" and not torch.cuda.is_available():
        raise UserError("compute.device is gpu, and this machine has none.", "compute.device")
    return torch.device("cuda" if spec.compute.device != "cpu" and torch.cuda.is_available() else "cpu")


def _scored(
    exam: Exam, entrants: list[Entrant], replies: list[Replies], judged_by: JudgeSpec | None
) -> list[ModelScores]:
    cases = [
        [Case(item.prompt, item.reference, text) for item, text in zip(exam.items, given.texts, strict=True)]
        for given in replies
    ]
    clean = [[*itertools.compress(rows, ~exam.is_repeat)] if exam.is_repeat.any() else [] for rows in cases]
    scores, clean_scores = (side_by_side(exam.metrics, exam.labels, rows) for rows in (cases, clean))
    if judged_by:
        for index in range(1, len(cases)):
            scores[index] |= _judged(judged_by, cases[0], cases[index], exam.notes)
    return [
        ModelScores(
            name=one.name, shots=one.shots, scores=full, clean_scores=fair, cut_off=given.cut_off, seconds=given.seconds
        )
        for one, full, fair, given in zip(entrants, scores, clean_scores, replies, strict=True)
    ]


def _judged(spec: JudgeSpec, first: list[Case], other: list[Case], notes: list[str]) -> dict[str, Score]:
    """The share of wins over the first model, of which a half is no difference."""
    judgement = judge.judge(spec, first, other)
    notes += filter(None, [judgement.trouble])
    wins = judgement.wins
    return {"judge": score_of(wins, Mean([0.5] * wins.rows))} if wins.rows else {}


def _warnings(models: list[ModelScores], repeats: int, rows: int, max_tokens: int) -> list[str]:
    notes = [f"A run has trained on {repeats:,} of the {rows:,} rows, or on nearly the same."] * bool(repeats)
    if cut := [f"{model.cut_off:,} of {model.name}" for model in models if model.cut_off]:
        notes.append(f"Answers that were cut off at {max_tokens:,} tokens: {'; '.join(cut)}. max_tokens sets that.")
    return notes


def _examples(rows: list[AnsweredRow]) -> list[AnsweredRow]:
    def short(text: str) -> str:
        half = _EXAMPLE_CHARACTERS // 2
        return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:half]} […] {text[-half:]}"

    def shortened(row: AnsweredRow) -> AnsweredRow:
        answers = {name: short(answer) for name, answer in row.answers.items()}
        return row.model_copy(
            update={"prompt": short(row.prompt), "reference": short(row.reference), "answers": answers}
        )

    ranked = sorted(rows, key=lambda row: (len({*row.answers.values()}) == 1, row.reference in row.answers.values()))
    return [*map(shortened, ranked[:_EXAMPLES])]


def _place(row: AnsweredRow) -> tuple[str, int]:
    file, _, line = row.origin.rpartition(":")
    return file, int(line)
