"""Prints what a finished run achieved."""

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mixtune.runs.summary import Summary
from mixtune.spec.metrics import heading, shown, shown_interval
from mixtune.terminal import printable

_ENDINGS = {
    "steps": "reached train.steps",
    "tokens": "reached train.tokens",
    "epochs": "finished its epochs",
    "max_hours": "reached compute.max_hours",
    "patience": "stopped early, since its held-out score had stopped improving",
}


def print_outcome(summary: Summary) -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    console.print(
        f"\nThe run {_ENDINGS.get(summary.stop_reason, summary.stop_reason)}: {summary.steps:,} steps, "
        f"{summary.tokens:,} tokens, {summary.tokens_per_second:,.0f} a second. "
        f"It trained {summary.trainable_parameters:,} parameters and left {summary.frozen_parameters:,} frozen. "
        f"The model is that of step {summary.selected_step}.\n"
    )
    table = Table("Source", box=None, pad_edge=False)
    for title in ("Asked", "Delivered", "Passes", "Skipped rows", "Held-out before", "After"):
        table.add_column(title, justify="right")
    for name, source in summary.sources.items():
        losses = ("-" if loss is None else f"{loss:.4f}" for loss in (source.eval_loss_before, source.eval_loss_after))
        shares = (f"{source.requested_share:.1%}", f"{source.realized_share:.1%}")
        table.add_row(
            Text(printable(name)), *shares, f"{source.passes:.2f}", f"{sum(source.skipped.values()):,}", *losses
        )
    console.print(table, "")
    if any(source.metrics for source in summary.sources.values()):
        console.print(_metrics(summary), "")
    for task, metrics in summary.benchmarks.items():
        figures = (f"{name} {shown(name, one.before)} to {shown(name, one.after)}" for name, one in metrics.items())
        console.print(printable(f"Benchmark {task}: {', '.join(figures)}"))
    if gguf := summary.gguf:
        console.print(f"gguf/{gguf.file} has {decimal(gguf.bytes)}. {gguf.cost}")
    if summary.hub:
        console.print(printable(f"On the Hub, {'private' if summary.hub.private else 'public'}: {summary.hub.url}"))
    if summary.verdict:
        console.print(
            printable(summary.verdict),
            "",
            style="bold red" if summary.missed_budget or summary.missed_drift else "bold",
        )


def _metrics(summary: Summary) -> Table:
    table = Table("Source", "Metric", box=None, pad_edge=False)
    for title in ("Rows", "Before", "After", "Change (95%)"):
        table.add_column(title, justify="right")
    for name, source in summary.sources.items():
        for key, metric in source.metrics.items():
            figures = (shown(key, metric.before), shown(key, metric.after), shown_interval(key, metric.interval))
            table.add_row(Text(printable(name)), Text(heading(key)), f"{metric.rows:,}", *figures)
    return table
