"""Extracts PDFs of 20 pages in two columns, on Ray Data and as `inspect` does, beside the bare library.

python -m benchmarks.documents [PAGES ...]
"""

import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from mixtune.cluster.embedded import LOOPBACK_ENV, EmbeddedRay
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
    """Proportional set sizes of this process and all below it."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measured(files, *, on_ray):
    idle, samples, done = memory(), [], threading.Event()

    def watch():
        while not done.wait(2):
            samples.append(memory())

    (watcher := threading.Thread(target=watch)).start()
    started = time.perf_counter()
    extraction.extract_all(files, "utf-8-sig", on_ray=on_ray)
    speed = len(files) * PAGES / (time.perf_counter() - started)
    done.set()
    watcher.join()
    return speed, max(samples, default=idle) - idle


def main(sizes):
    os.environ.update(LOOPBACK_ENV, RAYON_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HOME"] = f"{scratch}/cache"
        files = write_documents(Path(scratch, "here"), sizes[0])
        started = time.perf_counter()
        with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            assert sum(pool.map(bare, [file.url for file in files])) == sizes[0]
        own = sizes[0] / (time.perf_counter() - started)
        print("| | Pages | Pages a second | Of the library | Memory above idle |\n|---|---|---|---|---|")
        print(f"| The library | {sizes[0]:,} | {own:,.0f} | | |")

        def show(name, pages, speed, peak):
            print(f"| {name} | {pages:,} | {speed:,.0f} | {speed / own:.0%} | {peak / 1e6:,.0f} MB |", flush=True)

        show("On this machine's cores", sizes[0], *measured(files, on_ray=False))
        show("Again, from the cache", sizes[0], *measured(files, on_ray=False))
        import ray

        extraction._SMALL_BYTES = 0  # or the smaller size would not wait for Ray

        for pages in sizes:
            files = write_documents(Path(scratch, f"{pages}"), pages)
            with EmbeddedRay(jobs_api=False) as cluster:
                ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
                time.sleep(3)
                show("On Ray Data", pages, *measured(files, on_ray=True))
                ray.shutdown()


if __name__ == "__main__":
    main([int(pages) for pages in sys.argv[1:]] or [2000, 20_000])
