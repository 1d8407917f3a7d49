"""`mixtune inspect`."""

import functools
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixtune.errors import UserError
from mixtune.spec import JobSpec, load_spec

if TYPE_CHECKING:
    from torch import nn

    from mixtune_data.inspection import Compute, InspectionReport
    from mixtune_data.plan import DataPlan
    from mixtune_trainers.sizing.layout import Devices


def inspect(
    spec: Annotated[str, typer.Argument(help="The job spec: a YAML or JSON file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    samples: Annotated[int, typer.Option(min=0, help="How many rows of each source to show.")] = 2,
    hardware: Annotated[
        str | None, typer.Option(metavar="16x80GB", help="Size the job for these GPUs instead of this machine.")
    ] = None,
    save_text: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also save the text of each document there, as Markdown.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.epochs=3.")
    ] = None,
) -> None:
    """Show what would be trained, and what is wrong. It needs no cluster and no weights."""
    from mixtune.cli.inspect_view import show_inspection
    from mixtune_data.inspection import InspectionReport, as_problem

    try:
        job = load_spec(spec, overrides or [])
        if save_text:
            from mixtune_data.documents.saving import save_texts

            save_texts(job, save_text)
        inspection = _inspected(job, samples, hardware, as_json=as_json)
    except UserError as error:
        if not as_json:
            raise
        inspection = InspectionReport(problems=[as_problem(error)])
    if as_json:
        print(inspection.model_dump_json(ensure_ascii=True))
    else:
        show_inspection(inspection)
    if inspection.failed:
        raise typer.Exit(2)


def _inspected(spec: JobSpec, samples: int, hardware: str | None, *, as_json: bool) -> "InspectionReport":
    from mixtune.imports import heavy_imports

    with heavy_imports():
        from mixtune.cli.inspect_view import reading_progress
        from mixtune_data.inspection import as_problem, inspect_data
        from mixtune_data.plan import Problem
        from mixtune_trainers.estimate.history import estimate_here
        from mixtune_trainers.estimate.runs import inspect_runs
        from mixtune_trainers.export.export import check_export
        from mixtune_trainers.sizing.devices import described

    devices = described(hardware) if hardware else None
    with reading_progress() as on_progress:
        read = functools.partial(
            inspect_data, on_progress=on_progress, longest_fit=functools.partial(_longest_fit, devices)
        )
        inspection, first = inspect_runs(spec, samples, read, devices)
    if first is not None:
        plan, model = first
        try:
            check_export(plan.spec)
            inspection.plan.compute = _compute(plan, model, devices)
            inspection.estimate = estimate_here(inspection.work, _hardware(plan.spec, devices)[0])
        except UserError as error:
            if devices or (error.param or "").startswith(("model", "tune", "export")):
                inspection.problems.insert(0, as_problem(error))
            else:  # the job may well be meant for a cluster
                advice = "" if as_json else " To size the job for other hardware, describe it: --hardware 8x80GB."
                inspection.problems.append(Problem(message=f"On this machine: {error}{advice}", param=error.param))
    return inspection


def _longest_fit(described: "Devices | None", spec: JobSpec, tokens: int) -> int:
    from mixtune_trainers.sizing.choose import SURELY_SHORT, longest_example

    try:
        return tokens if tokens <= SURELY_SHORT else longest_example(spec, *_hardware(spec, described), tokens)
    except UserError:  # sizing the job reports it, after the data
        return tokens


def _compute(plan: "DataPlan", model: "nn.Module", described: "Devices | None") -> "Compute":
    from mixtune_data.inspection import Compute
    from mixtune_trainers.sizing.choose import choose_layout
    from mixtune_trainers.sizing.reference import reference_for

    devices, workers = _hardware(plan.spec, described)
    sizing = choose_layout(
        plan.spec,
        devices,
        workers,
        longest=plan.longest,
        model=model,
        reference=reference_for(plan),
        begin_alike=plan.begin_alike,
    )
    return Compute(
        hardware=f"{devices.count} x {devices.name}",
        description=sizing.layout.describe(),
        settings=asdict(sizing.layout),
        memory_bytes=sizing.memory_bytes,
        device_memory_bytes=devices.memory_bytes,
        host_memory_bytes=sizing.host_memory_bytes,
        trainable_parameters=sizing.trainable_parameters,
        frozen_parameters=sizing.frozen_parameters,
    )


def _hardware(spec: JobSpec, described: "Devices | None") -> tuple["Devices", int]:
    """The devices, and the number of workers."""
    return (described, described.count) if described else (_own_devices(spec), spec.compute.max_workers)


def _own_devices(spec: JobSpec) -> "Devices":
    """The accelerators that the spec names, or else what this machine has."""
    from mixtune_trainers.sizing.devices import local_devices, of_accelerator, torch_device

    compute = spec.compute
    if compute.accelerator and (named := of_accelerator(compute.accelerator, compute.max_workers)):
        return named
    on_gpu = compute.accelerator or torch_device(compute.device).type == "cuda"
    return local_devices("gpu" if on_gpu else "cpu")
