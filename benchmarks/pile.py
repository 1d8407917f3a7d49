"""A made-up corpus in the Pile's layout, and a prepared run that mixes it in."""

import json
import os
from pathlib import Path

import numpy as np
import zstandard

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec, parse_spec
from mixtune_data.prepare import prepare
from mixtune_data.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDS = 30


def made_up_documents(text_bytes):
    """The tokenizer's own words with Zipf's frequencies, in documents of 6 kB on average, like the Pile's."""
    vocabulary = load_tokenizer(ModelSpec(path=MODEL)).get_vocab()
    words = [word[1:] for word in sorted(vocabulary, key=vocabulary.get) if word[0] == "Ġ" and word[1:].isalpha()]
    words = np.array([word for word in words if word.isascii()], dtype=object)
    odds = np.cumsum(1 / np.arange(1, len(words) + 1))
    rng, documents, size = np.random.default_rng(0), [], 0
    while size < text_bytes:
        picks = np.searchsorted(odds, rng.random(int(rng.lognormal(6.5, 1.1)) + 5) * odds[-1])
        documents.append(".\n".join(" ".join(words[picks[at : at + 20]]) for at in range(0, len(picks), 20)))
        size += len(documents[-1])
    return documents


def write_shards(folder, documents, repeats, shards=SHARDS):
    """Each shard holds the documents `repeats` times. The shards are links to one file, to spare the disk."""
    folder.mkdir(parents=True)
    rows = "".join(json.dumps({"text": text, "meta": {"pile_set_name": "Made up"}}) + "\n" for text in documents)
    (folder / "00.jsonl.zst").write_bytes(zstandard.compress(rows.encode()) * repeats)
    for shard in range(1, shards):
        os.link(folder / "00.jsonl.zst", folder / f"{shard:02}.jsonl.zst")


def write_client(folder):
    rows = [{"question": f"What is {n} times 7?", "answer": f"{n} times 7 is {7 * n}."} for n in range(1000)]
    file = Path(folder, "client.jsonl")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def prepared(folder, sources, **train):
    run = RunFolder(Location(folder))
    spec = parse_spec({"model": MODEL, "sources": sources, "train": {"steps": 10**9, **train}})
    return prepare(spec, run, lambda message: None), run
