"""`mixtune export`: a model from any checkpoint that a run kept."""

import os
import sys
from typing import Annotated

import typer

from mixtune.errors import RunError, UserError
from mixtune.terminal import printable


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or storage URL.")],
    output: Annotated[str, typer.Option(help="A new or empty folder, or a storage URL.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into the base's weights.")] = False,
    with_base: Annotated[
        bool | None,
        typer.Option("--with-base/--without-base", help="Copy the base beside an adapter.", show_default="if needed"),
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="A kept step.", show_default="the delivered one, or the latest")
    ] = None,
) -> None:
    """Write a run's checkpoint as a model that transformers or peft loads."""
    try:
        _export(run, output, merge=merge, with_base=with_base, step=step)
    except OSError as error:
        # The storage's own advice for a full disk is for a run that trains.
        cause = "The disk is full" if "disk is full" in str(error) else str(error).rstrip(".")
        raise RunError(
            f"The export to {output} failed. {cause}. Mend that or choose another --output, and run it again."
        ) from None


def _export(run: str, output: str, *, merge: bool, with_base: bool | None, step: int | None) -> None:
    from mixtune.runs.checkpoints import list_checkpoints
    from mixtune.runs.folder import RunFolder
    from mixtune.runs.storage import Location

    folder, target = RunFolder(Location(run)), Location(output)
    if not folder.holds_run():
        raise UserError(
            f"{run} is no run folder: it has no spec.json that a run wrote. Give the --output of `mixtune train`."
        )
    summary = folder.read_summary()
    if step is None and summary is not None:
        step = summary.selected_step
    if step is None:
        if not (kept := list_checkpoints(folder)):
            raise UserError(f"{run} has no checkpoint yet.")
        step = kept[-1].step

    from mixtune.runs.base_model import fingerprint
    from mixtune_trainers.driver.resume import read_origin
    from mixtune_trainers.export.export import clear_for_export, export_run, kept_manifest

    clear_for_export(target)
    model, origin = folder.read_spec().model, read_origin(folder)
    if origin is not None and origin.model_fingerprint != fingerprint(model):
        raise UserError(f"{model.weights or model.path} is no longer the model that was trained. Put that one back.")
    if model.factory:
        sys.path.append(os.getcwd())
    kept_manifest(folder, step, checksums=True)
    export_run(folder, step, target, merge=merge, with_base=with_base, summary=summary)
    print(f"Exported step {step}.", file=sys.stderr)
    print(printable(str(target)))
