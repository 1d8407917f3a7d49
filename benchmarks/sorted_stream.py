"""Streams 1 GB of rows that are sorted by label: how soon it starts, in what memory, and how well it is mixed.

python -m benchmarks.sorted_stream [FILE_NAME ...]
"""

import itertools
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import zstandard
from isal import igzip

from benchmarks.pile import made_up_documents, prepared
from benchmarks.ray_env import set_ray_env
from benchmarks.stream import cluster_memory
from mixtune.cluster.embedded import EmbeddedRay
from mixtune_data.batches import local_batches
from mixtune_data.store import load_held_out

NAMES = ("unshuffled.jsonl", "rows.jsonl", "rows.jsonl.gz", "rows.jsonl.zst", "rows.csv", "rows.parquet")
TEXT_BYTES = 10**9
SHARES = np.array([30, 20, 12, 10, 8, 6, 5, 4, 3, 2]) / 100
EXAMPLES = 2000


def questions_by_label():
    """Each label has rows of another length, so that a share of the bytes is not a share of the rows."""
    text = " ".join(made_up_documents(8_000_000)).replace("\n", " ")
    lengths = [300 + 100 * label for label in range(len(SHARES))]
    rows = TEXT_BYTES / (SHARES @ lengths + 40)
    counts = (SHARES * rows).round().astype(int)

    def batches():
        for label, (count, length) in enumerate(zip(counts, lengths, strict=True)):
            for first in range(0, count, 50_000):
                starts = (n * length % (len(text) - length) for n in range(first, min(first + 50_000, count)))
                yield f"label {label}", [f"{first + n}, {text[at : at + length]}" for n, at in enumerate(starts)]

    return batches, np.cumsum(counts)


def write(path, batches):
    if path.suffix in (".csv", ".parquet"):
        schema = pyarrow.schema({"question": pyarrow.string(), "answer": pyarrow.string()})
        with (pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter)(path, schema) as file:
            for label, questions in batches():
                file.write(pyarrow.table([questions, [label] * len(questions)], schema=schema))
        return
    with {".gz": igzip.open, ".zst": zstandard.open}.get(path.suffix, open)(path, "wb") as file:
        for label, questions in batches():
            file.write("".join(f'{{"question": "{text}", "answer": "{label}"}}\n' for text in questions).encode())


def worst_error(examples, last_lines):
    """The largest difference between a label's share of these examples and of the file, in points."""
    lines = [int(example.origin.partition(":")[2]) for example in examples]
    labels = np.minimum(np.searchsorted(last_lines, lines), len(SHARES) - 1)
    return 100 * np.abs(np.bincount(labels, minlength=len(SHARES)) / len(lines) - SHARES).max()


def cpu_seconds(cluster):
    total = 0
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def through_the_feeder(plan, folder):
    """As in `benchmarks.stream`: on a Ray of its own, so that every process starts cold."""
    import ray

    from mixtune_data.feeder import Feeder

    with EmbeddedRay(jobs_api=False) as cluster:
        ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
        time.sleep(2)
        idle, cpu, start = cluster_memory(cluster), cpu_seconds(cluster), time.perf_counter()
        batches = Feeder.start(plan, folder, None, 1, 16_384).batches(0)
        next(batches)
        seconds, cpu, peak = time.perf_counter() - start, cpu_seconds(cluster) - cpu, 0
        for _ in range(6):  # past the first group, and until the tasks have started
            list(itertools.islice(batches, 7))
            peak = max(peak, cluster_memory(cluster))
        ray.shutdown()
    return seconds, cpu, peak - idle


def main(names):
    set_ray_env()
    batches, last_lines = questions_by_label()
    columns = [
        "File",
        "Survey (CPU)",
        "First batch (CPU)",
        "Memory above idle",
        "Worst label",
        "Held out",
        "Size estimate",
    ]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, name), batches)
            sources = [
                {"name": "rows", "path": f"{scratch}/{name}", "stream": True, "shuffle": "unshuffled" not in name}
            ]
            start, cpu = time.perf_counter(), time.process_time()
            plan, folder = prepared(f"{scratch}/run", sources, batch_tokens=65_536)
            survey = f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f})"
            examples = (example for batch in local_batches(plan, folder) for example in batch.examples)
            trained = worst_error(itertools.islice(examples, EXAMPLES), last_lines)
            held_out = worst_error(load_held_out(folder)["rows"], last_lines)
            size = plan.sources[0].train.examples / last_lines[-1] - 1
            seconds, cpu, memory = through_the_feeder(plan, folder)
            print(
                f"| `{name}` | {survey} | {seconds:.1f} s ({cpu:.1f}) | {memory / 1e9:.2f} GB "
                f"| {trained:.1f} points | {held_out:.1f} points | {size:+.1%} |",
                flush=True,
            )
    rng = np.random.default_rng(0)
    chance = np.mean([np.abs(rng.multinomial(EXAMPLES, SHARES) / EXAMPLES - SHARES).max() for _ in range(100)])
    print(f"A perfect shuffle's worst label is {100 * chance:.1f} points off on average.")


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
