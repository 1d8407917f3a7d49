"""`mixtune eval`: several models on the same rows."""

import os
import re
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from mixtune.cli.eval_view import show_evaluation
from mixtune.cli.progress import ProgressDisplay
from mixtune.cli.submit import follow_job
from mixtune.cli.tables import AsJson, print_json
from mixtune.client import Client
from mixtune.errors import RunError, UserError
from mixtune.runs.evaluation import AnsweredRow, EvaluationResult
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec, parse_evaluation
from mixtune.spec.keys import with_values
from mixtune.spec.load import parse_override


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Runs, RUN@STEP, folders or Hub ids. Each is compared with the first."),
    ],
    data: Annotated[str, typer.Option(help="Questions with their answers, in any form that a source may have.")],
    metrics: Annotated[
        list[str] | None, typer.Option("--metric", help="One, or repeat it.", show_default="from the answers' shape")
    ] = None,
    rows: Annotated[int | None, typer.Option(help="Score a seeded sample of this size.", show_default="all")] = None,
    shots: Annotated[int, typer.Option(help="Also score untuned models with so many solved rows in the prompt.")] = 0,
    shots_from: Annotated[
        str | None, typer.Option(help="Where those come from.", show_default="taken out of --data")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest answer.", show_default="from the references")
    ] = None,
    predictions: Annotated[str | None, typer.Option(help="A new file for all answers, as JSON Lines.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as data.split=test.")
    ] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run it on the service, where job:ID is a model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score models on the same rows, side by side."""
    settings = {"models": [*map(_model, models)], "data": {"path": data}}
    flags = {"data.metrics": metrics, "rows": rows, "shots": shots, "shots_from": shots_from, "max_tokens": max_tokens}
    given = {key: value for key, value in flags.items() if value is not None}
    spec = parse_evaluation(with_values(settings, given | dict(map(parse_override, overrides or []))))
    file = Location(predictions) if predictions else None
    if file and file.exists():
        raise UserError(f"--predictions {predictions} exists. Name a new file, or remove that one.")
    result, answered = _on_service(spec, with_answers=bool(file)) if submit else _here(spec)
    if as_json:
        print_json(result)
    else:
        show_evaluation(result)
    try:
        if file:
            file.write_bytes(AnsweredRow.lines(answered))
    except OSError as error:
        raise RunError(f"Cannot write {predictions}: {error}") from None


def _model(text: str) -> dict[str, Any]:
    """`RUN@STEP`, or a Hub id with `@REVISION`."""
    path, _, which = text.rpartition("@")
    if not path or os.path.exists(text) or not re.fullmatch(r"[\w.-]+", which):
        return {"path": text}
    return {"path": path, **({"step": int(which)} if re.fullmatch(r"[0-9]{1,9}", which) else {"revision": which})}


def _here(spec: EvaluationSpec) -> tuple[EvaluationResult, Iterable[AnsweredRow]]:
    from mixtune_trainers.compare.evaluate import evaluate_here

    sys.path.append(os.getcwd())  # For a factory's module.
    with ProgressDisplay() as display:
        return evaluate_here(spec, display.activity)


def _on_service(spec: EvaluationSpec, *, with_answers: bool) -> tuple[EvaluationResult, Iterable[AnsweredRow]]:
    with Client() as client:
        job = client.evaluate(spec)
        print(f"Job {job.id}", file=sys.stderr)
        follow_job(client, job.id, as_json=False)
        return client.evaluation_result(job.id), list(client.evaluation_predictions(job.id)) if with_answers else []


def evaluate_on_cluster(
    spec: str,
    output: Annotated[str, typer.Option()],
    report_to: Annotated[str, typer.Option()],
    token_file: Annotated[str, typer.Option()],
) -> None:
    """What the service hands to Ray for an evaluation."""
    from mixtune_trainers.compare.job import run_job

    run_job(EvaluationSpec.model_validate_json(Location(spec).read_bytes()), Location(output), report_to, token_file)
