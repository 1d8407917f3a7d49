"""An evaluation's result, for a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mixtune.runs.evaluation import EvaluationResult, Score
from mixtune.spec.metrics import TITLES, heading
from mixtune.terminal import printable


def show_evaluation(result: EvaluationResult, *, stderr: bool = False) -> None:
    console = Console(highlight=False, markup=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = 2000
    is_sample = result.rows < result.rows_available
    which = f"a sample of {result.rows:,} of {result.rows_available:,} rows (seed {result.seed})"
    console.print(f"On {which if is_sample else f'all {result.rows:,} rows'}, with 95% intervals", style="bold")
    console.print(_table({model.name: model.scores for model in result.models}))
    if result.models[0].clean_scores:
        console.print(f"\nOn the {result.rows - result.repeated_rows:,} that no run has trained on", style="bold")
        console.print(_table({model.name: model.clean_scores for model in result.models}))
    if result.notes:
        console.print()
    for note in result.notes:
        console.print(Text(printable(note)), soft_wrap=True)


def _table(models: dict[str, dict[str, Score]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("Metric")
    table.add_column("Model", overflow="fold")
    table.add_column("Score", no_wrap=True)
    if len(models) > 1:
        table.add_column("Against the first", no_wrap=True)
    for figure in dict.fromkeys(figure for scores in models.values() for figure in scores):
        scored = [(name, scores[figure]) for name, scores in models.items() if figure in scores]
        for index, (name, score) in enumerate(scored):
            cells = [heading(figure) * (index == 0), name, _value(figure, score), _change(figure, score)]
            table.add_row(*(Text(printable(cell)) for cell in cells[: len(table.columns)]))
    return table


def _value(figure: str, score: Score) -> str:
    if figure not in TITLES:
        return f"{score.value:.4g}{_between(score.interval, 1, '.4g')}"
    return f"{score.value:6.1%}{_between(score.interval, 100, '.1f')}"


def _change(figure: str, score: Score) -> str:
    if score.difference is None:
        return ""
    scale, form = (100, "+.1f") if figure in TITLES else (1, "+.4g")
    ends = score.difference_interval
    is_unsure = ends is not None and ends[0] <= 0 <= ends[1] and score.difference != 0
    return f"{scale * score.difference:{form}}{_between(ends, scale, form)}{', may be chance' * is_unsure}"


def _between(ends: tuple[float, float] | None, scale: int, form: str) -> str:
    return f" ({scale * ends[0]:{form}} to {scale * ends[1]:{form}})" if ends else ""
