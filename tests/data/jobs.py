"""Small jobs, prepared and read without Ray."""

import functools
import itertools
import json
import random
import uuid

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec, parse_spec
from mixtune_data.batches import local_batches
from mixtune_data.examples.encoder import Recipe
from mixtune_data.files.listing import list_files
from mixtune_data.prepare import prepare
from mixtune_data.rows.windows import RawRow, Reading
from mixtune_data.streams import local_stream
from mixtune_data.tokenizer import encoder_of
from tests.support.models import tiny_tokenizer

WORDS = ["the", "river", "runs", "past", "a", "mill", "and", "every", "stone", "in", "town", "knows", "its", "name"]


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def questions(count, seed=0):
    rng = random.Random(seed)
    return [{"question": f"Q{i} {words(rng, 3)}?", "answer": words(rng, rng.randint(2, 8))} for i in range(count)]


def documents(count, seed=1, length=(20, 120)):
    rng = random.Random(seed)
    return [{"text": f"D{seed}.{i} {words(rng, rng.randint(*length))}"} for i in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def source(folder, rows, name="rows", **settings):
    return {"name": name, "path": write_rows(folder / f"{name}.jsonl", rows), **settings}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(rows), encoding="utf-8")
    return str(path)


class Run:
    """A prepared run folder, as the driver leaves it before step 1."""

    def __init__(self, where, model, *sources, stream=local_stream, on_progress=print, **settings):
        self.folder = RunFolder(Location(where) / f"run-{uuid.uuid4().hex[:8]}")
        model = model if isinstance(model, dict) else str(model)
        if not {"epochs", "steps", "tokens"} & set(train := settings.get("train", {})):
            settings["train"] = {"epochs": 1, **train}  # A few chats would get more.
        self.plan = prepare(
            parse_spec({"model": model, "sources": sources, **settings}), self.folder, on_progress, stream
        )
        self.folder.write_spec(self.plan.spec)

    def prepare_again(self, changes):
        self.plan = prepare(self.plan.spec.changed(changes), self.folder, print, local_stream)

    def batches(self, position=None, limit=None):
        position = json.loads(json.dumps(position))
        return list(itertools.islice(local_batches(self.plan, self.folder, position), limit))

    def examples(self):
        return [example for batch in self.batches() for example in batch.examples]

    @property
    def warnings(self):
        return "\n".join(map(str, self.plan.problems))


@functools.cache
def tiny_encoder():
    return encoder_of(tiny_tokenizer())


class Result:
    """The examples that some rows or files give, decoded."""

    def __init__(self, blocks, encoder):
        blocks = list(blocks)
        self.tally = blocks[0].tally
        for block in blocks[1:]:
            self.tally.add(block.tally)
        tables = [block.table for block in blocks]
        self.examples = [one for table in tables for one in table.examples(range(len(table)), "s", ["f"] * 100)]
        self._decode = encoder.codec.decode

    @property
    def ids(self):
        return [example.input_ids.tolist() for example in self.examples]

    @property
    def lines(self):
        return [int(example.origin.partition(":")[2]) for example in self.examples]

    @property
    def texts(self):
        return [self._decode(ids) for ids in self.ids]

    @property
    def trained(self):
        """For each example, its runs of trained text."""
        return [
            [
                self._decode([token for token, _ in run])
                for is_trained, run in itertools.groupby(zip(e.input_ids, e.loss_mask, strict=True), lambda p: p[1])
                if is_trained
            ]
            for e in self.examples
        ]

    @property
    def answers(self):
        """For each example, each of its answers with its prompt, as text with the trained part in brackets."""
        return [[self._bracketed(sequence) for sequence in example.sequences()] for example in self.examples]

    def _bracketed(self, example):
        runs = itertools.groupby(zip(example.input_ids, example.loss_mask, strict=True), lambda pair: pair[1])
        return "".join(("[{}]" if trained else "{}").format(self._decode([t for t, _ in run])) for trained, run in runs)

    @property
    def skipped(self):
        return {reason: [case.line for case in self.tally.cases[reason]] for reason in self.tally.skipped}

    def detail(self, reason):
        return self.tally.cases[reason][0].detail


def encode(rows, encoder=None, max_length=4096, version=2, **settings):
    encoder = encoder or tiny_encoder()
    raw = [RawRow(0, line, json.dumps(row).encode()) for line, row in enumerate(rows, 1)]
    recipe = Recipe(SourceSpec(name="s", path="rows", **settings), max_length, max_length, version)
    return Result([encoder.encode(raw, recipe)], encoder)


def read(path, max_length=4096, **settings):
    source = SourceSpec(name="s", path=str(path), **settings)
    reading = Reading(list_files(source.path, source).files, source)
    return Result(local_stream(reading, tiny_encoder(), Recipe(source, max_length, max_length)), tiny_encoder())
