"""What only a whole source shows: its objective, and whether its rows were read as they were meant."""

from collections import Counter
from collections.abc import Iterator

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.tally import MOST_NAMES, Tally
from mixtune_data.rows.columns import columns_setting
from mixtune_data.rows.content import Objective
from mixtune_data.rows.record import UNCLEAR_FLAG

_LENGTH_EXPLAINS = 0.85
_ANSWERS_TO_JUDGE = 10


def found_objective(source: SourceSpec, tally: Tally) -> Objective:
    """Of rows that were each read with the objective of their own shape: the one that most of them have."""
    rows = tally.objectives
    if source.replay and rows["dpo"]:
        raise UserError(
            "The rows are pairs of chosen and rejected answers, which cannot be replay. To replay the chosen answers, "
            "set `objective: sft`."
        )
    if 2 * rows["dpo"] >= rows.total():
        return "dpo"
    # With no bad answer there is nothing to tell the good ones from.
    has_contrast = tally.answers.bad and (tally.answers.good or not rows["sft"])
    return "kto" if has_contrast and 2 * rows["kto"] >= rows.total() else "sft"


def require_clear_meaning(source: SourceSpec, tally: Tally, file_names: list[str]) -> None:
    if tally.skipped[UNCLEAR_FLAG] and not source.replay:
        raise UserError(tally.commonest(Counter([UNCLEAR_FLAG]), file_names))
    classes = tally.maybe_classes
    repeats = 1 < len(classes) < min(MOST_NAMES, classes.total() / 2)
    if repeats and classes.total() >= 0.9 * tally.rows_kept:
        text, column, _ = next(iter(classes))
        raise UserError(
            f"The column {column!r} gives each short text one of {len(classes)} values, and would not be trained. "
            f"To learn it as the answer, set {columns_setting(prompt=text, answer=column)} in the source. To train "
            "the text alone, set `format: text`."
        )


def preference_warnings(objective: Objective, tally: Tally) -> Iterator[str]:
    answers = tally.answers
    if objective == "kto" and not (answers.good and answers.bad):
        fix = "Add bad ones, or set `objective: sft`." if answers.good else "Add good ones."
        yield f"All answers are marked as {'good' if answers.good else 'bad'}, and KTO learns from the contrast. {fix}"
    wins = answers.longer_wins
    if min(answers.good.total(), answers.bad.total()) >= _ANSWERS_TO_JUDGE and max(wins, 1 - wins) >= _LENGTH_EXPLAINS:
        length = "longer" if wins > 0.5 else "shorter"
        yield (
            f"Length alone explains the preference: the better answer is the {length} one in {max(wins, 1 - wins):.0%} "
            f"of the comparisons. The model may only learn to write {length} answers. Add some of like length."
        )
