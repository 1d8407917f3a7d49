"""The time to find duplicates and secrets as the rows grow, or all that is found in a folder's files.

python -m benchmarks.cleaning [FOLDER]
"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.pile import MODEL
from mixtune.spec import ModelSpec, SourceSpec
from mixtune_data.examples.encoder import Recipe
from mixtune_data.examples.table import ENTRY, ExampleTable, pack
from mixtune_data.files.listing import list_files
from mixtune_data.rows.windows import Reading
from mixtune_data.sensitive.patterns import findings
from mixtune_data.survey.duplicates import find_duplicates
from mixtune_data.tokenizer import encoder_of, load_tokenizer

WORDS, ANSWER_WORDS = 24, 8
EVERY = 100


def made_up(rows):
    """Tokens by Zipf's law. Every hundredth row is an earlier one with another first word."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(20, 20_020)
    ids = rng.choice(20_000, (rows, WORDS), p=weights / weights.sum()).astype(np.int32) + 1000
    ids[EVERY - 1 :: EVERY, 1:] = ids[: rows // EVERY * EVERY // 2 : EVERY // 2, 1:]
    entries = np.zeros(rows, ENTRY)
    entries["content"], entries["start"] = np.arange(rows), WORDS * np.arange(rows)
    entries["tokens"], entries["loss_tokens"] = WORDS, ANSWER_WORDS
    trained = np.tile(np.arange(WORDS) >= WORDS - ANSWER_WORDS, rows)
    return ids, ExampleTable(pack(ids.ravel(), trained), entries)


def scale(codec):
    print("| Rows | Duplicates | Near ones found | Secrets | Found |\n|---|---|---|---|---|")
    for rows in (10_000, 100_000, 1_000_000):
        ids, table = made_up(rows)
        started = time.process_time()
        near = np.flatnonzero(find_duplicates(table, codec).near >= 0)
        seconds = time.process_time() - started
        assert (near % EVERY == EVERY - 1).all()
        texts = codec.words(ids[:10_000].tolist()) * (rows // 10_000)
        texts[::EVERY] = [f"{text} 4111 1111 1111 1111" for text in texts[::EVERY]]
        started = time.process_time()
        secrets = sum(len(findings(text)) for text in texts)
        planted, searched = rows // EVERY, time.process_time() - started
        print(
            f"| {rows:,} | {seconds:.1f} s | {len(near):,} of {planted:,} | {searched:.1f} s | {secrets:,} |",
            flush=True,
        )


def alarms(encoder, folder):
    """Each is printed, for a reader to judge."""
    for path in sorted(path for path in folder.iterdir() if path.suffix != ".md"):
        source = SourceSpec(path=str(path), redact=False, objective="sft")
        rows = [row for window in Reading(list_files(str(path), source).files, source).windows() for row in window.rows]
        table = encoder.encode(rows, Recipe(source, 10**6, 10**6)).table
        texts = encoder.codec.words([one.input_ids.tolist() for one in table.examples(range(len(table)), "", [""])])
        found = find_duplicates(table, encoder.codec)
        print(
            f"{path.name}: {len(texts):,} rows", {kind: int((one >= 0).sum()) for kind, one in found._asdict().items()}
        )
        for later in np.flatnonzero(found.near >= 0)[:20]:
            print(f"  near: {texts[found.near[later]][-110:]!r}\n        {texts[later][-110:]!r}")
        for text in texts:
            for start, end, kind in findings(text):
                print(f"  {kind}: {text[max(start - 25, 0) : start]!r} {text[start:end][:50]!r}")


if __name__ == "__main__":
    model = ModelSpec(path=MODEL)
    encoder = encoder_of(load_tokenizer(model), model)
    alarms(encoder, Path(sys.argv[1])) if sys.argv[1:] else scale(encoder.codec)
