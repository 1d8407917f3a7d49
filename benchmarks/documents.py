"""Extracts PDFs of 20 pages in two columns, as a run does on one machine and on a cluster, beside the bare library.

python -m benchmarks.documents [FEW_PAGES MANY_PAGES]
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.ray_env import set_ray_env
from mixtune.cluster.embedded import EmbeddedRay
from mixtune.spec import SourceSpec
from mixtune_data.documents import extraction
from mixtune_data.files.listing import list_files
from tests.data.made_documents import manual_pdf

PAGES = 20


def write_documents(folder, pages):
    """A comment after its end makes each a new file to the cache."""
    folder.mkdir()
    content = manual_pdf(count=2080)
    for number in range(pages // PAGES):
        (folder / f"{number}.pdf").write_bytes(content + f"\n%{folder.name} {number}\n".encode())
    return list_files(str(folder), SourceSpec(path=str(folder))).files


def bare(path):
    import pdf_inspector

    return len(pdf_inspector.extract_pages_markdown(path).pages)


def memory():
    """Resident and not shared, of this process and all below it."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += (used := process.memory_info()).rss - used.shared
    return total


def measured(files):
    idle, samples, done = memory(), [], threading.Event()

    def watch():
        while not done.wait(1):
            samples.append(memory())

    (watcher := threading.Thread(target=watch)).start()
    started = time.perf_counter()
    extraction.extract_all(files, "utf-8-sig", on_ray=True)
    speed = len(files) * PAGES / (time.perf_counter() - started)
    done.set()
    watcher.join()
    return speed, max(samples, default=idle) - idle


def library_speed(files, cores):
    started = time.perf_counter()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        pages = sum(pool.map(bare, [file.url for file in files]))
    assert pages == len(files) * PAGES
    return pages / (time.perf_counter() - started)


def main(few=2000, many=20_000):
    set_ray_env()
    os.environ["RAYON_NUM_THREADS"] = "1"
    import ray

    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, EmbeddedRay(jobs_api=False) as cluster:
        os.environ["HF_HOME"] = f"{scratch}/cache"
        ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
        time.sleep(3)
        turns = [write_documents(Path(scratch, f"turn-{number}"), few) for number in range(5)]
        results = [(library_speed(files, cores), *measured(files)) for files in turns]
        own, *ours = map(statistics.median, zip(*results, strict=True))
        print("| | Pages | Pages a second | Of the library | Memory above idle |\n|---|---|---|---|---|")
        print(f"| The library | {few:,} | {own:,.0f} | | |")

        def show(name, pages, speed, peak):
            print(f"| {name} | {pages:,} | {speed:,.0f} | {speed / own:.0%} | {peak / 1e6:,.0f} MB |", flush=True)

        show("A run on one machine", few, *ours)
        show("A run on one machine", many, *measured(files := write_documents(Path(scratch, "many"), many)))
        show("Again, from the cache", many, *measured(files))
        with patch("mixtune_data.documents.ray_extraction.tasks_for", return_value=cores):
            show("Through Ray Data, as on a cluster", many, *measured(write_documents(Path(scratch, "cluster"), many)))
        ray.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
