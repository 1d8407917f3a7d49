"""An inspection, for a terminal. Users' text is shown as it is, never read as markup or as escape codes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from mixtune.runs.estimate import NO_ESTIMATE
from mixtune.spec.synthesis import BASE
from mixtune.terminal import printable
from mixtune_data.examples.tally import place
from mixtune_data.inspection import Compute, DocumentReport, InspectionReport, PlanReport, Segment, SourceReport
from mixtune_data.rows.record import CHOSEN_AWAY
from mixtune_data.survey.source import Progress as Reading
from mixtune_data.survey.warnings import counted

_BAR_WIDTH = 30
_DOCUMENTS_SHOWN = 10
_SEGMENT_CHARACTERS = 600


@contextmanager
def reading_progress() -> Iterator[Callable[[Reading], None]]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def show(reading: Reading) -> None:
            if reading.source not in tasks:
                tasks[reading.source] = bars.add_task("", total=1)
            description = printable(f"{reading.source}: {counted(reading.rows)}")
            bars.update(tasks[reading.source], completed=reading.fraction, description=description)

        yield show


def show_inspection(inspection: InspectionReport) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    in_colour = console.color_system is not None and not console.no_color
    for source in (source for source in inspection.sources if source.rows_read or source.documents):
        console.print(_text(source.name, "bold"), _text(_headline(source), "dim"))
        console.print(_indented(_facts(source)))
        for passage in source.synthesis.samples if source.synthesis else ():
            console.print(
                _indented(_text(f"\n{passage.file}, a passage under {passage.headings or 'no heading'}", "dim"))
            )
            console.print(_indented(_text(passage.text), 4))
        for sample in source.samples:
            legend = "green is trained" if in_colour else "⟦this⟧ is trained"
            console.print(_indented(_text(f"\n{place(sample.file, sample.line)} ({legend})", "dim")))
            console.print(_indented(_rendered(sample.segments, in_colour), 4))
            for answer in sample.answers:
                verdicts = ("rejected", "chosen") if len(sample.answers) == 2 else ("bad", "good")
                console.print(_indented(_text(f"{verdicts[answer.good]} answer", "dim")))
                console.print(_indented(_rendered(answer.segments, in_colour), 4))
        console.print()
    if inspection.plan.sources:
        _show_plan(console, inspection.plan)
    if inspection.work:
        console.print(_text("Time", "bold"), _text(str(inspection.estimate or NO_ESTIMATE)), end="\n\n")
    for problem in sorted(inspection.problems, key=lambda problem: problem.level == "error"):
        label = _text(f"{problem.level.capitalize()}:", "bold red" if problem.level == "error" else "bold yellow")
        console.print(label, _text(str(problem)), soft_wrap=True)
    if not inspection.problems:
        console.print("No problems found.", style="green")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _indented(content: RenderableType, by: int = 2) -> Padding:
    return Padding(content, (0, 0, 0, by), expand=False)


def _headline(source: SourceReport) -> str:
    formats = " and ".join(
        f"{name} ({rows:,})" if len(source.formats) > 1 else name for name, rows in source.formats.items()
    )
    parts = [formats, counted(source.files, "file"), decimal(source.stored_bytes)]
    if source.sampled:
        whole = source.estimated_rows == source.rows_read
        parts.append("streamed" if whole else f"streamed, about {counted(source.estimated_rows)}; sampled here")
    return ", ".join(filter(None, parts))


def _facts(source: SourceReport) -> Table:
    rows = [f"{source.rows_read:,} read", f"{source.rows_kept:,} kept"]
    rows.append(
        f"{source.rows_held_out:,} held out"
        if source.eval_rows is None
        else f"{source.eval_rows:,} more to evaluate on"
    )
    over = source.overflow
    cuts = [
        f"{counted(over.rows_split)} split" * bool(over.rows_split),
        f"{counted(over.rows_cut)} cut by {counted(over.tokens_cut, 'token')} in all" * bool(over.rows_cut),
        f"{counted(over.answers_cut, 'answer')} left unfinished" * bool(over.answers_cut),
    ]
    facts = {
        "Documents": _documents(source),
        "Synthesis": _synthesis(source),
        "Rows": ", ".join([*rows, counted(source.duplicates, "duplicate")]) * (source.synthesis is None),
        "Alike": _alike(source),
        "Sensitive": ", ".join(f"{kind} in {counted(rows)}" for kind, rows in source.sensitive.items()),
        "Left out": ", ".join(f"{source.skipped[key]:,} by {key}" for key in CHOSEN_AWAY if key in source.skipped),
        "Objective": _objective(source),
        "Metrics": ", ".join(source.metrics) + f", over {counted(len(source.labels), 'label')}" * bool(source.labels),
        "Repeats": f"{counted(source.repeated_rows, 'held-out row')}, of trained ones" * bool(source.repeated_rows),
        "Unused": ", ".join(source.unused),
        "Skipped": ", ".join(
            f"{count:,} {reason}" for reason, count in source.skipped.items() if reason not in CHOSEN_AWAY
        ),
        "Tokens": f"{source.tokens:,} in {counted(source.examples, 'example')}, {source.loss_tokens:,} of them trained",
        "Too long": ", ".join(filter(None, cuts)),
        "Row length": _histogram(source),
    }
    if source.synthesis or not source.rows_kept:
        del facts["Objective"], facts["Tokens"], facts["Too long"], facts["Row length"]
    table = Table.grid(padding=(0, 2))
    for label, value in facts.items():
        if value:
            table.add_row(_text(label, "dim"), _text(value))
    return table


def _documents(source: SourceReport) -> str:
    def line(document: DocumentReport) -> str:
        size = [counted(document.pages, "page")] if document.pages else []
        about = "not read" if document.fault else ", ".join([*size, counted(document.characters, "character")])
        return f"{document.file}: {about}"

    more = ["..."] * (len(source.documents) > _DOCUMENTS_SHOWN)
    return "\n".join([*map(line, source.documents[:_DOCUMENTS_SHOWN]), *more])


def _synthesis(source: SourceReport) -> str:
    if (synthesis := source.synthesis) is None:
        return ""
    parts = {"passage": synthesis.passages, "prompt": synthesis.prompts}
    material = " and ".join(counted(count, noun) for noun, count in parts.items() if count)
    model = "the base model" if synthesis.model == BASE else synthesis.model
    return (
        f"{model} will write from {material}: up to {counted(source.rows_read)}, which the run's figures assume.\n"
        "`mixtune synthesize` writes them, to be read before training."
    )


def _alike(source: SourceReport) -> str:
    near, other = source.near_duplicates or 0, source.other_answers or 0
    parts = [counted(near, "near duplicate") * bool(near), f"{other:,} with another answer to a prompt" * bool(other)]
    return ", ".join(filter(None, parts))


def _objective(source: SourceReport) -> str:
    if (answers := source.preference) is None:
        return source.objective
    good, bad = ("chosen", "rejected") if source.objective == "dpo" else ("good", "bad")
    counts = f"{answers.good:,} {good} and {answers.bad:,} {bad} answers"
    lengths = (
        f", of {answers.good_tokens:,.0f} and {answers.bad_tokens:,.0f} tokens on average; "
        f"the {good} one is the longer in {answers.longer_wins:.0%}"
    )
    return f"{source.objective}: {counts}{lengths * bool(answers.good and answers.bad)}"


def _histogram(source: SourceReport) -> str:
    most = max((length.rows for length in source.lengths), default=1)
    ranges = [f"{length.up_to // 2 + 1:,}-{length.up_to:,}" for length in source.lengths]
    return "\n".join(
        f"{span:>{len(ranges[-1])}} {'▇' * max(1, _BAR_WIDTH * length.rows // most)} {length.rows:,}"
        for span, length in zip(ranges, source.lengths, strict=True)
    )


def _rendered(segments: list[Segment], in_colour: bool) -> Text:
    text, half = Text(), _SEGMENT_CHARACTERS // 2
    for segment in segments:
        parts = [_text(segment.text)]
        if (hidden := len(segment.text) - 2 * half) > 100:
            gap = _text(f" [{hidden:,} more characters] ", "dim italic")
            parts = [_text(segment.text[:half]), gap, _text(segment.text[-half:])]
        if segment.trained and not in_colour:
            parts = [Text("⟦"), *parts, Text("⟧")]
        text.append(Text.assemble(*parts, style="green" if segment.trained else ""))
    text.rstrip()
    return text


def _show_plan(console: Console, plan: PlanReport) -> None:
    step = f"up to {plan.batch_tokens:,} tokens" if plan.batch_tokens else counted(plan.batch_examples or 0, "example")
    about = "" if plan.limit == "steps" else "about "
    length = f"{about}{counted(plan.steps, 'step')} of {step}, {plan.tokens or 0:,} tokens in all"
    console.print(_text("Run", "bold"), f"{length}; train.{plan.limit} ends it")
    console.print(_indented(_text(f"train.max_length is {plan.max_length:,}")))
    if plan.self_replay:
        console.print(_indented(_text(plan.self_replay)))
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("Source")
    units = ("examples", "tokens", "loss_tokens")
    for unit in units:
        table.add_column(unit.replace("_", " ").capitalize() + " (weighted)" * (unit == plan.unit), justify="right")
    table.add_column("Passes", justify="right")
    for name, part in plan.sources.items():
        table.add_row(_text(name), *(f"{part.shares[unit]:.1%}" for unit in units), f"{part.passes:.3g}")
    console.print(_indented(table), "")
    if plan.compute:
        console.print(_text("Compute", "bold"), _text(f"on {plan.compute.hardware}: {plan.compute.description}"))
        console.print(_indented(_text(_memory(plan.compute))), "")


def _memory(compute: Compute) -> str:
    gibibyte = 1 << 30
    host = f", and {compute.host_memory_bytes / gibibyte:,.1f} GiB of main memory" * bool(compute.host_memory_bytes)
    needed, there = compute.memory_bytes / gibibyte, compute.device_memory_bytes / gibibyte
    return (
        f"{compute.trainable_parameters:,} parameters train, {compute.frozen_parameters:,} are frozen\n"
        f"A worker needs about {needed:,.1f} of {there:,.0f} GiB{host}"
    )
