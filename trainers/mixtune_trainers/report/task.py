"""What a run made of a source's task, in words. Pure."""

from mixtune.runs.summary import Metric, SourceSummary
from mixtune.spec.metrics import FIGURES, TITLES, shown
from mixtune_trainers.report.preferences import LABELS

_SIDE_FIGURES = {figure for figures in FIGURES.values() for figure in figures[1:]}
_NOTABLE_CUT_OFF = 0.1


def task_metrics(source: SourceSummary) -> dict[str, Metric]:
    """Those of generated answers."""
    return {key: metric for key, metric in source.metrics.items() if key not in LABELS}


def task_in_words(name: str, source: SourceSummary) -> str | None:
    metrics = {key: metric for key, metric in task_metrics(source).items() if key not in _SIDE_FIGURES}
    if not metrics:
        return None
    (key, lead), *others = metrics.items()
    rows = f"{lead.rows:,} of {lead.sampled_from:,}" if lead.sampled_from else f"all {lead.rows:,}"
    words = f"On {name}, {_change(key, lead)}, over {rows} held-out rows"
    words += "".join(f"; {_change(key, metric)}" for key, metric in others) + "."
    if clean := source.metrics_without_repeats.get(key):
        repeats = lead.rows - clean.rows
        words += f" Without the {repeats:,} that repeat a trained row, it is {shown(key, clean.after)}."
    before, after = source.answers_cut_off or (0, 0)
    # An answer that is longer than any reference is no label and no exact match, cut off or not.
    if key not in ("accuracy", "macro_f1", "exact_match") and max(before, after) >= _NOTABLE_CUT_OFF * lead.rows:
        words += f" {before:,} of the base model's answers and {after:,} of the tuned one's were cut off."
    return words


def _change(key: str, metric: Metric) -> str:
    title, before, after = TITLES.get(key, key), shown(key, metric.before), shown(key, metric.after)
    if key == "judge":
        words = f"the judge's score against the base model is {after}, where 50% is a tie"
    elif metric.before == metric.after:
        return f"{title} stayed at {after}"
    else:
        words = f"{title} {'rose' if (metric.after or 0) > (metric.before or 0) else 'fell'} from {before} to {after}"
    if metric.interval is None:
        return f"{words} (on too few rows to tell from noise)"
    return f"{words} (inside the noise)" if metric.interval[0] <= 0 <= metric.interval[1] else words
