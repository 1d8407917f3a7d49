"""The run folder's `data/`, format versions 1 and 2, which have the same files.

plan.json                       written last: with it, the rest is whole
tokenizer/                      as transformers saves it, with the training template
sources/N/train.{tokens,index}  a counted source's examples, in the layouts of `examples.table`
sources/N/eval.{tokens,index}   any source's held-out examples
sources/N/repeats.*             those of a test file that repeat a trained row, if there are any
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from mixtune.errors import RunError, UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location, retried
from mixtune_data.batch import Counts, Example
from mixtune_data.examples.encoder import Encoder
from mixtune_data.examples.table import ENTRY, TOKEN, ExampleTable
from mixtune_data.plan import DataPlan, SourcePlan

Part = Literal["train", "eval", "repeats"]


def _plan_file(folder: RunFolder) -> Location:
    return folder.data / "plan.json"


def is_prepared(folder: RunFolder) -> bool:
    return _plan_file(folder).exists()


def save_plan(plan: DataPlan, folder: RunFolder) -> None:
    _plan_file(folder).write_bytes(plan.model_dump_json(indent=1).encode() + b"\n")


def load_plan(folder: RunFolder) -> DataPlan:
    file = _plan_file(folder)
    try:
        stored = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise _unreachable(file) from None
    if stored["format_version"] > 2:
        raise UserError(f"{file} was written by a newer mixtune. Upgrade it.")
    return DataPlan.model_validate(stored)


def load_encoder(plan: DataPlan, folder: RunFolder) -> Encoder:
    file = folder.data / "tokenizer" / "tokenizer.json"
    try:
        return Encoder(file.read_bytes(), plan.tokenizer)
    except FileNotFoundError:
        raise _unreachable(file) from None


def save_table(folder: RunFolder, source: int, part: Part, tokens: Path, index: Path) -> None:
    Location(tokens).copy_to(folder.data / f"sources/{source}/{part}.tokens")
    Location(index).copy_to(folder.data / f"sources/{source}/{part}.index")


def load_table(folder: RunFolder, source: SourcePlan, part: Part) -> ExampleTable:
    """Mapped, not read: a pass touches each example once."""
    stem = f"sources/{source.index}/{part}"
    table = ExampleTable(_mapped(folder.data / f"{stem}.tokens", TOKEN), _mapped(folder.data / f"{stem}.index", ENTRY))
    expected = _counts(source, part)
    if len(table) != expected.examples or (table.entries["start"] + table.entries["tokens"]).max() > len(table.tokens):
        raise RunError(f"{folder.data / stem}.* is cut short. Copy the run folder again, or train into another.")
    return table


def load_held_out(folder: RunFolder) -> dict[str, list[Example]]:
    """The examples to evaluate on, for each source that has any."""
    return _examples(folder, "eval")


def load_repeats(folder: RunFolder) -> dict[str, list[Example]]:
    """What a test file holds besides: examples that repeat a trained row, and so must steer nothing."""
    return _examples(folder, "repeats")


def examples_at(table: ExampleTable, source: SourcePlan, part: Part, rows: Sequence[int]) -> list[Example]:
    """Of the table that `load_table` gave for that part."""
    eval_names = [] if part == "train" else [file.name for file in source.eval_files]
    return table.examples(rows, source.name, eval_names or source.file_names)


def load_sample(folder: RunFolder, source: SourcePlan, part: Part, most: int | None = None) -> list[Example]:
    """All of a part's examples, or `most` of them, spread evenly."""
    if not (count := _counts(source, part).examples):
        return []
    rows = range(0, count, -(-count // (most or count)))
    return examples_at(load_table(folder, source, part), source, part, rows)


def _examples(folder: RunFolder, part: Part) -> dict[str, list[Example]]:
    return {source.name: own for source in load_plan(folder).sources if (own := load_sample(folder, source, part))}


def _counts(source: SourcePlan, part: Part) -> Counts:
    return {"train": source.train, "eval": source.held_out, "repeats": source.repeats}[part]


def _mapped(file: Location, layout: np.dtype[Any]) -> NDArray[Any]:
    try:
        with file.open_read() if file.local else _downloaded(file) as opened:
            length = opened.seek(0, 2) // layout.itemsize
            return np.asarray(np.memmap(opened, layout, "r", shape=length)) if length else np.empty(0, layout)
    except FileNotFoundError:
        raise _unreachable(file) from None


@retried
def _downloaded(file: Location) -> BinaryIO:
    """A copy without a name, so that it goes with the process however that ends."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with file.open_read() as original:
        shutil.copyfileobj(original, copy, 8 << 20)
    copy.flush()
    return copy


def _unreachable(file: Location) -> UserError:
    return UserError(f"{file} is missing on this node. The run folder must be on storage that every node reaches.")
