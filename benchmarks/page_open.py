"""How long does the page of a very long job take to open, and does a spike of one step survive the thinning?

Fills a store with one job of two sources, and opens it in Chromium through a real `mixtune serve`. The clock is the
browser's, from the start of the navigation until all seven charts are drawn.

    python -m benchmarks.page_open
"""

import argparse
import os
import random
import socket
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from mixtune.runs.events import EvalEvent, Event, SourceEval, SourceStep, StatusEvent, StepEvent
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import open_store
from tests.support.browser import chromium
from tests.support.service import ServiceProcess

JOB = "job-long"
NAMES = ("client", "general")
SPIKE = 50.0
DRAWN = """() => new Promise((resolve) => {
  const look = () => document.querySelectorAll(".plot .trace").length && document.querySelector("#memory .trace")
    ? resolve(performance.now() / 1000) : requestAnimationFrame(look);
  look();
})"""


def events_of(steps: int) -> list[Event]:
    noise = random.Random(0)
    events: list[Event] = [StatusEvent(status="running", step=0, total_steps=steps)]
    for step in range(1, steps + 1):
        losses = {name: SPIKE if step == spike_step(steps) else 1 + step**-0.2 + noise.random() / 5 for name in NAMES}
        sources = {n: SourceStep(examples=4, tokens=900, loss_tokens=472, loss=losses[n], weight=0.5) for n in NAMES}
        figures = {name: 1 + noise.random() for name in ("loss", "grad_norm", "learning_rate", "seconds", "epochs")}
        fixed = {"tokens": 1800, "loss_tokens": 944, "batch_digest": "0" * 16, "peak_memory_bytes": 2 * 10**9}
        events.append(StepEvent.model_validate({"step": step, "sources": sources, **figures, **fixed}))
        if step % 500 == 0:
            events.append(EvalEvent(step=step, sources={n: SourceEval(loss=losses[n], loss_tokens=9) for n in NAMES}))
    for seq, event in enumerate(events, 1):
        event.seq, event.time = seq, 1.8e9 + seq * 1.2345
    return events


def spike_step(steps: int) -> int:
    return steps * 5 // 8 + 1


def fill(home: Path, steps: int) -> None:
    store = open_store(ServiceSettings(home=home))
    spec = {"model": {"path": "owner/model"}, "sources": [{"name": n, "path": f"hf://datasets/a/{n}"} for n in NAMES]}
    store.jobs.create(JobRecord(JOB, "default", spec, status="paused", desired_state="pause", step=steps, progress=1.0))
    store.events.append(JOB, events_of(steps))
    store.database.close()


def seconds_to_open(page: Any, url: str, steps: int) -> float:
    page.goto(f"{url}/jobs/{JOB}", wait_until="commit")
    seconds: float = page.evaluate(DRAWN)
    curve = page.locator("#loss .plot").evaluate("plot => ({x: plot.data[0].x, y: plot.data[0].y})")
    if curve["x"][-1] != steps or (spike_step(steps), SPIKE) not in zip(curve["x"], curve["y"], strict=True):
        raise SystemExit("The chart lacks the spike or the last step.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    times: dict[str, list[float]] = defaultdict(list)
    # Ray's address is a port of ours on which nothing listens.
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as no_ray, chromium() as browser:
        no_ray.bind(("127.0.0.1", 0))
        home = Path(scratch) / "home"
        fill(home, options.steps)
        service = ServiceProcess(home, ray_url=f"http://127.0.0.1:{no_ray.getsockname()[1]}")

        def measure(case: str, page: Any) -> None:
            times[case].append(seconds_to_open(page, service.url, options.steps))
            page.goto(f"{service.url}/static/icon.svg")  # The job's page would go on asking for news.

        for _ in range(options.repeats):
            with browser.new_page() as first, browser.new_page() as page:
                with service:
                    measure("First visit, service just started", first)
                    measure("First visit", page)
                    measure("Opened again", page)
                with service:
                    measure("Opened again, service just started", page)
    print(f"{options.steps:,} steps, {os.cpu_count()} cores; the spike is drawn. Seconds until all charts are:")
    for case, seconds in times.items():
        print(f"  {case}: median {statistics.median(seconds):.2f}, slowest {max(seconds):.2f}")


if __name__ == "__main__":
    main()
