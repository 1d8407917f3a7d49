"""Streams a Pile-shaped source from a loopback web server, beside the bare tokenizer and `datasets`.

python -m benchmarks.stream [SECONDS]
"""

import functools
import itertools
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.pile import MODEL, SHARDS, made_up_documents, prepared, write_client, write_shards
from benchmarks.ray_env import set_ray_env
from mixtune.cluster.embedded import EmbeddedRay
from mixtune.spec import ModelSpec
from mixtune_data.tokenizer import load_tokenizer
from tests.data.file_server import FileServer

SMALL_BYTES = 500_000_000
WARM_UP_SECONDS = 4
TURNS = 3


def rate(token_counts, seconds, warm_up=WARM_UP_SECONDS):
    """Tokens a second, after a warm-up in which whatever was read ahead is used up."""
    warm = time.perf_counter() + warm_up
    while time.perf_counter() < warm:
        next(token_counts)
    start, tokens = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        tokens += next(token_counts)
    return tokens / (time.perf_counter() - start)


def cluster_memory(cluster):
    """Proportional set sizes, which count shared libraries and the object store once."""
    total = 0
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def through_the_feeder(plan, folder, seconds, bare):
    """On a Ray of its own, so that every process starts cold. It takes turns with `bare`, since machines drift."""
    import ray

    from mixtune_data.feeder import Feeder

    with EmbeddedRay(jobs_api=False) as cluster:
        ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
        time.sleep(2)
        idle, start = cluster_memory(cluster), time.perf_counter()
        feeder = Feeder.start(plan, folder, None, 1, 16_384)
        counts = (part.info.total.tokens for part in feeder.batches(0))
        next(counts)
        first = time.perf_counter() - start
        for _ in range(40):  # until the tasks have started and the rounds have grown
            next(counts)
        speed = bare_speed = peak = 0
        for _ in range(TURNS):
            speed += rate(counts, seconds / TURNS) / TURNS
            peak = max(peak, cluster_memory(cluster))
            time.sleep(4)  # nothing is consumed now, so the read-ahead fills up and the stream comes to rest
            peak = max(peak, cluster_memory(cluster))
            bare_speed += bare(seconds / TURNS / 3) / TURNS
        ray.shutdown()
    return first, speed, bare_speed, peak - idle


def bare_tokenizer(tokenizer, documents, seconds):
    """Its fastest call, on all cores, on text that is in memory already."""
    batches = itertools.cycle([documents[at : at + 256] for at in range(0, len(documents), 256)])
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    return rate((sum(map(len, encode(batch))) for batch in batches), seconds, warm_up=0.5)


def through_datasets(tokenizer, urls, client, seconds):
    from datasets import interleave_datasets, load_dataset

    start = time.perf_counter()
    pile = load_dataset("json", data_files=urls, split="train", streaming=True).select_columns("text")
    own = load_dataset("json", data_files=client, split="train", streaming=True)
    own = own.map(
        lambda row: {"text": row["question"] + row["answer"]},
        features=pile.features,
        remove_columns=["question", "answer"],
    )
    mixed = interleave_datasets([own.repeat(None), pile], [0.5, 0.5], seed=0)
    counts = (sum(map(len, tokenizer(batch["text"])["input_ids"])) for batch in mixed.iter(256))
    next(counts)
    return time.perf_counter() - start, rate(counts, seconds)


def main(seconds):
    set_ray_env()
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load to a server
    tokenizer, documents = load_tokenizer(ModelSpec(path=MODEL)), made_up_documents(SMALL_BYTES // SHARDS)
    bare = functools.partial(bare_tokenizer, tokenizer, documents)
    print(
        "| Reader | Text | First batch | Tokens a second | Of the tokenizer | Memory above idle |\n" + "|---" * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch, FileServer(scratch) as server:
        client = write_client(scratch)
        for repeats in (1, 10):
            write_shards(Path(scratch, f"pile-{repeats}", "train"), documents, repeats)
            pile = {"name": "pile", "path": f"{server.url}/pile-{repeats}/train/", "weight": 0.99, "replay": True}
            sources = [{"name": "client", "path": client, "weight": 0.01}, pile]
            first, speed, bare_speed, memory = through_the_feeder(
                *prepared(f"{scratch}/run-{repeats}", sources, batch_tokens=65_536), seconds, bare
            )
            share = speed / bare_speed
            size = f"{SMALL_BYTES * repeats / 1e9:g} GB"
            print(
                f"| mixtune | {size} | {first:.1f} s | {speed:,.0f} | {share:.0%} | {memory / 1e9:.2f} GB |",
                flush=True,
            )
        urls = [f"{server.url}/pile-10/train/{shard:02}.jsonl.zst" for shard in range(SHARDS)]
        first, speed = through_datasets(tokenizer, urls, client, seconds / 6)
        print(
            f"| `datasets`, interleaved | {size} | {first:.1f} s | {speed:,.0f} | {speed / bare(seconds / 9):.0%} | |"
        )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 36)
