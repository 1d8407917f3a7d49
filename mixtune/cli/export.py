"""`mixtune export` and `mixtune push`: a model from any checkpoint that a run kept."""

import os
import re
import sys
from typing import Annotated, Literal

import typer
from pydantic import ValidationError
from rich.filesize import decimal

from mixtune.cli.tables import AsJson, print_json
from mixtune.client import Client
from mixtune.errors import RunError, UserError
from mixtune.runs.checkpoints import list_checkpoints
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import HubSpec
from mixtune.spec.export import DEFAULT_QUANTIZE, Quantize
from mixtune.spec.messages import explain
from mixtune.terminal import printable

Step = Annotated[int | None, typer.Option(min=0, help="A kept step.", show_default="the delivered one, or the latest")]
Format = Annotated[
    Literal["safetensors", "gguf"] | None,
    typer.Option(case_sensitive=False, help="gguf is one file for llama.cpp and Ollama.", show_default="safetensors"),
]
Quantized = Annotated[
    Quantize | None, typer.Option(case_sensitive=False, help="The GGUF file's type.", show_default=DEFAULT_QUANTIZE)
]


def gguf_type(format: str | None, quantize: Quantize | None) -> Quantize | None:
    if quantize and format == "safetensors":
        raise UserError("--quantize works only with --format gguf.")
    return quantize or (DEFAULT_QUANTIZE if format == "gguf" else None)


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or storage URL.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A new or empty folder, or a storage URL.", show_default="./RUN-FORMAT"),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into the base's weights.")] = False,
    with_base: Annotated[
        bool | None,
        typer.Option("--with-base/--without-base", help="Copy the base beside an adapter.", show_default="if needed"),
    ] = None,
    step: Step = None,
    format: Format = None,
    quantize: Quantized = None,
) -> None:
    """Write a run's checkpoint as a model for transformers and peft, or for llama.cpp and Ollama."""
    quantize = gguf_type(format, quantize)
    target = Location(output or f"{Location(run).name}-{quantize or ('merged' if merge else 'model')}")
    try:
        folder, step = _checkpoint(run, step)
        from mixtune_trainers.export.export import clear_for_export, export_gguf, export_run

        clear_for_export(target)
        _check(folder, step)
        if quantize:
            gguf = export_gguf(folder, step, target, quantize, summary=folder.read_summary())
            _say(f"{gguf.file} has {decimal(gguf.bytes)}. {gguf.cost}", *(f"Warning: {one}" for one in gguf.warnings))
        else:
            export_run(folder, step, target, merge=merge, with_base=with_base, summary=folder.read_summary())
    except OSError as error:
        advice = "Mend that or choose another --output, and run it again."
        raise RunError(f"The export to {output or target} failed. {_cause(error)}. {advice}") from None
    _say(f"Exported step {step}.")
    print(printable(str(target)))


def push(
    run: Annotated[str, typer.Argument(help="The run's folder or storage URL, or the id of a job on the service.")],
    repo: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The repository on the Hugging Face Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see the model.")] = False,
    with_system_prompt: Annotated[
        bool, typer.Option("--with-system-prompt", help="The system prompt of the rows goes up too.")
    ] = False,
    merge: Annotated[
        bool | None,
        typer.Option("--merge/--no-merge", help="Whole weights.", show_default="export.merge, or if needed"),
    ] = None,
    gguf: Annotated[
        Quantize | None, typer.Option(case_sensitive=False, help="Add a GGUF file.", show_default="export.gguf")
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Put a run's model on the Hugging Face Hub, privately unless told otherwise, and print its address."""
    try:
        hub = HubSpec(repo=repo, public=public, with_system_prompt=with_system_prompt)
    except ValidationError as error:
        raise explain(error, HubSpec) from None
    if re.fullmatch(r"job-[0-9a-f]{16}", run) and not RunFolder(Location(run)).holds_run():
        with Client() as client:
            pushed = client.push(run, hub, merged=merge, gguf=gguf, step=step, on_wait=_say)
    else:
        try:
            folder, step = _checkpoint(run, step)
            from mixtune_trainers.export.hub import push_run

            _check(folder, step)
            asked = folder.read_spec().export
            merge = asked.merge if merge is None else merge
            pushed = push_run(
                folder, step, hub, merge=merge, quantize=gguf or asked.gguf, summary=folder.read_summary()
            )
        except (OSError, RunError) as error:
            raise RunError(f"{_cause(error)}. Nothing is lost: the same command tries again.") from None
    _say(
        *(f"Warning: {one}" for one in pushed.warnings),
        f"The repository is {'private' if pushed.private else 'public'}.",
    )
    if as_json:
        print_json(pushed)
    else:
        print(printable(pushed.url))


def _checkpoint(run: str, step: int | None) -> tuple[RunFolder, int]:
    folder = RunFolder(Location(run))
    if not folder.holds_run():
        raise UserError(
            f"{run} is no run folder: it has no spec.json that a run wrote. Give the --output of `mixtune train`."
        )
    if step is None and (summary := folder.read_summary()):
        step = summary.selected_step
    if step is None:
        if not (kept := list_checkpoints(folder)):
            raise UserError(f"{run} has no checkpoint yet.")
        step = kept[-1].step
    return folder, step


def _check(folder: RunFolder, step: int) -> None:
    from mixtune.runs.base_model import fingerprint
    from mixtune_trainers.driver.resume import read_origin
    from mixtune_trainers.export.export import kept_manifest

    model, origin = folder.read_spec().model, read_origin(folder)
    if origin is not None and origin.model_fingerprint != fingerprint(model):
        raise UserError(f"{model.weights or model.path} is no longer the model that was trained. Put that one back.")
    if model.factory:
        sys.path.append(os.getcwd())
    kept_manifest(folder, step, checksums=True)


def _cause(error: Exception) -> str:
    """The storage's own advice for a full disk is for a run that trains."""
    return "The disk is full" if "disk is full" in str(error) else str(error).rstrip(".")


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), file=sys.stderr)
