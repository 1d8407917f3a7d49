"""`mixtune export`: a model from any checkpoint that a run kept."""

import os
import sys
from typing import Annotated

import typer

from mixtune.errors import UserError


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or storage URL.")],
    output: Annotated[str, typer.Option(help="A new or empty folder, or a storage URL.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into the base's weights.")] = False,
    step: Annotated[
        int | None, typer.Option(min=0, help="A kept step.", show_default="the delivered one, or the latest")
    ] = None,
) -> None:
    """Write a run's checkpoint as a model that transformers or peft loads."""
    from mixtune.runs.checkpoints import list_checkpoints
    from mixtune.runs.folder import RunFolder
    from mixtune.runs.storage import Location

    folder, target = RunFolder(Location(run)), Location(output)
    if not folder.holds_run():
        raise UserError(f"{run} is no run folder: it has no spec.json. Give the --output of `mixtune train`.")
    if target.is_file() or target.children():
        raise UserError(f"{output} is not empty. Give a new folder as --output.")
    summary = folder.read_summary()
    if step is None and summary is not None:
        step = summary.selected_step
    if step is None:
        if not (kept := list_checkpoints(folder)):
            raise UserError(f"{run} has no checkpoint yet.")
        step = kept[-1].step

    from mixtune.runs.base_model import fingerprint
    from mixtune_trainers.driver.resume import read_origin
    from mixtune_trainers.export.export import export_run, kept_manifest

    model, origin = folder.read_spec().model, read_origin(folder)
    if origin is not None and origin.model_fingerprint != fingerprint(model):
        raise UserError(f"{model.weights or model.path} is no longer the model that was trained. Put that one back.")
    if model.factory:
        sys.path.append(os.getcwd())
    kept_manifest(folder, step, checksums=True)
    export_run(folder, step, target, merge=merge, summary=summary)
    print(f"Exported step {step}.", file=sys.stderr)
    print(target)
