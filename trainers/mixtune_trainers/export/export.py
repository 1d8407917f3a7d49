"""From a checkpoint to a model folder: whole, or not at all."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from mixtune.errors import UserError
from mixtune.runs import base_model, written
from mixtune.runs.checkpoints import Manifest, file_damage, list_checkpoints, read_manifest
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.summary import GgufSummary, Summary
from mixtune.spec import JobSpec
from mixtune.spec.export import Quantize
from mixtune_data.store import load_plan
from mixtune_trainers.checkpoints.shards import ShardReader
from mixtune_trainers.export.card import CARD, Card
from mixtune_trainers.export.contents import Trained, adapter_contents, whole_contents
from mixtune_trainers.export.gguf.convert import check_convertible, converted
from mixtune_trainers.export.tokenizer import read_tokenizer
from mixtune_trainers.export.weights import SHARD_BYTES, Files, write_files
from mixtune_trainers.models.base import empty_module
from mixtune_trainers.models.selection import select
from mixtune_trainers.models.stored import Stored
from mixtune_trainers.models.tuned import Tuning, check_mergeable, plain_name

_UNFINISHED = "unfinished-export.json"


def check_export(spec: JobSpec) -> None:
    """Refuses, before any training, a merge or a conversion that could not be done after it."""
    export = spec.export
    merges = {"merge": export.merge, "gguf": export.gguf, "hub": export.hub and not base_model.on_hub(spec.model)}
    if spec.tune.method == "lora" and (key := next(filter(merges.get, merges), None)):
        module = empty_module(spec.model, torch.float32, buffers=False)
        check_mergeable(module, list(select(module, spec.tune).adapted), f"export.{key}")
    if export.gguf:
        check_convertible(spec.model)


def read_trained(folder: RunFolder, step: int, shard_bytes: int = SHARD_BYTES) -> Trained:
    spec, plan = folder.read_spec(), load_plan(folder)
    tokenizer = read_tokenizer(folder, plan)
    tuning = _tuning(folder.checkpoint(step), kept_manifest(folder, step), spec, tokenizer.new_ids)
    return Trained(folder, spec, plan, step, tuning, tokenizer, shard_bytes)


def export_run(
    folder: RunFolder,
    step: int,
    output: Location,
    *,
    merge: bool,
    with_base: bool | None = None,
    summary: Summary | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Card:
    """Writes an adapter for LoRA, unless `merge` is set or PEFT could not load its base; else whole weights.

    `output` is the run's own `model/` or `merged/`, or a folder that `clear_for_export` has passed.
    """
    trained = read_trained(folder, step, shard_bytes)
    spec = trained.spec
    if trained.tuning.adapted_layers and not (merge or spec.model.factory or base_model.adapter_base(spec.model)):
        contents = adapter_contents(trained, spec.export.with_base if with_base is None else with_base)
    else:
        contents = whole_contents(trained)
    card = Card(trained, contents, summary)
    _write(folder, output, {CARD: card.text().encode(), **trained.tokenizer.files, **contents.files})
    return card


def export_gguf(
    folder: RunFolder,
    step: int,
    output: Location,
    quantize: Quantize,
    *,
    summary: Summary | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> GgufSummary:
    """Writes the GGUF file, a Modelfile and a card. `output` is the run's own `gguf/`, or as for `export_run`."""
    trained = read_trained(folder, step)
    with converted(trained, quantize, on_progress) as (contents, gguf):
        card = Card(trained, contents, summary, gguf=gguf, gguf_alone=True)
        _write(folder, output, {CARD: card.text().encode(), **contents.files})
    return gguf


def clear_for_export(output: Location) -> None:
    """Requires a new or empty folder. What an export left there when it was killed is removed."""
    unfinished = written.FileList(output, output / _UNFINISHED)
    if output.is_file() or any(child.name not in unfinished.parts for child in output.children()):
        raise UserError(f"{output} is not empty. Give a new folder as --output.")
    unfinished.discard()


def _write(folder: RunFolder, output: Location, files: Files) -> None:
    with _writing(folder, output, list(files)):
        write_files(files, output)


@contextmanager
def _writing(folder: RunFolder, output: Location, names: list[str]) -> Iterator[None]:
    if output in (folder.model, folder.merged, folder.gguf):
        with written.replacing(folder, [glob.escape(f"{output.name}/{name}") for name in names]):
            yield
        return
    is_new, unfinished = not output.exists(), written.FileList(output, output / _UNFINISHED)
    try:
        with unfinished.replacing(map(glob.escape, names)):
            yield
        (output / _UNFINISHED).delete()
    except BaseException:
        with suppress(OSError):
            unfinished.discard()
            if is_new:
                written.tidy(output)
        raise


def kept_manifest(folder: RunFolder, step: int, *, checksums: bool = False) -> Manifest:
    manifest = read_manifest(folder.checkpoint(step))
    if manifest is None:
        kept = ", ".join(str(other.step) for other in list_checkpoints(folder)) or "none"
        raise UserError(f"{folder} has no checkpoint of step {step}. The steps that it kept: {kept}.", "step")
    for name, record in manifest.files.items():
        if damage := file_damage(folder.checkpoint(step) / name, record, checksum=checksums):
            raise UserError(f"The checkpoint of step {step} is damaged: {damage}. Export another step.", "step")
    return manifest


def _tuning(checkpoint: Location, manifest: Manifest, spec: JobSpec, token_ids: tuple[int, ...]) -> Tuning:
    reader = ShardReader(checkpoint, manifest)
    tensors = {
        plain_name(name): Stored(tuple(record.shape), torch.float32, partial(reader.whole, name))
        for name, record in manifest.parameters.items()
    }
    return Tuning(tensors, spec.tune.alpha / spec.tune.rank, token_ids)
