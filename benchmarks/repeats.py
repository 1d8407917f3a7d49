"""The time that finding repeats takes, as both the trained and the held-out rows grow.

python -m benchmarks.repeats
"""

import json
import random
import string
import time

from mixtune.spec import SourceSpec
from mixtune_data.examples.encoder import Recipe
from mixtune_data.rows.windows import RawRow
from mixtune_data.survey.repeats import repeats
from mixtune_data.tokenizer import encoder_of
from tests.support.models import tiny_tokenizer


def main() -> None:
    rng, encoder = random.Random(0), encoder_of(tiny_tokenizer())
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    recipe = Recipe(SourceSpec(name="rows", path="rows"), 2048, 2048)

    def table(texts: list[str]):
        rows = ({"question": f"Name the topic of this message: {text}", "answer": "billing"} for text in texts)
        return encoder.encode([RawRow(0, n, json.dumps(row).encode()) for n, row in enumerate(rows, 1)], recipe).table

    for size in (5_000, 20_000, 80_000):
        texts = [" ".join(rng.choices(words, weights, k=20)) for _ in range(size + size // 10)]
        copies = [f"Hello, {text.upper()}!" for text in texts[:100]]
        started = time.process_time()
        trained, held_out = table(texts[:size]), table(copies + texts[size:])
        encoded = time.process_time()
        (found,) = repeats([held_out], [trained], encoder.codec)
        print(
            f"{size:,} trained and {len(held_out):,} held-out rows: {time.process_time() - encoded:.1f} s, after "
            f"{encoded - started:.1f} s of tokenising. {found[:100].sum()} of 100 copies, {found[100:].sum()} others."
        )


if __name__ == "__main__":
    main()
