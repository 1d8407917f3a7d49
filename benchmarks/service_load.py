"""Does the service slow down as it fills, and does an upload cost memory?

Runs two real `mixtune serve` processes on SQLite, one nearly empty and one full, and alternates requests between them.
The full one also holds open event streams on jobs whose drivers, played by this script, report once a second.

    python benchmarks/service_load.py
"""

import argparse
import http.client
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import httpx2
import psutil
from sqlalchemy import insert

from mixtune.runs.events import SourceStep, StepEvent
from mixtune_service.settings import ServiceSettings
from mixtune_service.store import tables
from mixtune_service.store.records import JobRecord, hash_secret
from mixtune_service.store.store import open_store

RUNNING_JOBS = 10
JOB_PAGE, EVENT_PAGE = 20, 100
TOKEN = "the-benchmarks-driver"
SPEC = {"model": {"path": "owner/model"}, "sources": [{"name": "client", "path": "file-0b7d2f6a9c1e4853"}]}
STEP = StepEvent(
    step=1,
    loss=1.2345678,
    grad_norm=0.4567891,
    learning_rate=1e-4,
    seconds=3.1234567,
    tokens=1808,
    loss_tokens=1049,
    batch_digest="0" * 16,
    sources={name: SourceStep(examples=4, tokens=900, loss_tokens=472, loss=1.1234567) for name in ("client", "pile")},
)


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    headers: dict[str, str]
    jobs: int
    events_a_job: int


def fill(home: Path, jobs: int, events_a_job: int) -> str:
    """The first `RUNNING_JOBS` jobs are running, the rest have succeeded. Returns a key."""
    store = open_store(ServiceSettings(home=home))
    template = STEP.model_dump_json().replace('"seq":0', '"seq":%d')
    bodies = [template % seq for seq in range(1, events_a_job + 1)]
    with store.database.write() as connection:
        for number in range(1, jobs + 1):
            status = "running" if number <= RUNNING_JOBS else "succeeded"
            job = JobRecord(f"job-{number}", "team", SPEC, number, status=status, last_seq=events_a_job)
            connection.execute(insert(tables.jobs), asdict(job) | {"token_hash": hash_secret(TOKEN), "submitted": True})
            rows = [(number, seq, "step", body) for seq, body in enumerate(bodies, 1)]
            connection.exec_driver_sql("INSERT INTO events (job, seq, type, body) VALUES (?, ?, ?, ?)", rows)
    _, key = store.keys.create("team")
    store.database.close()
    return key


@contextmanager
def serving(jobs: int, events_a_job: int) -> Iterator[Server]:
    # Ray's address is a port of ours on which nothing listens; with no answer from Ray, running jobs stay as they are.
    with tempfile.TemporaryDirectory() as home, socket.socket() as no_ray:
        key = fill(Path(home), jobs, events_a_job)
        no_ray.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process = psutil.Popen(
            [sys.executable, "-m", "mixtune", "serve", "--port", str(port), "--home", home],
            env={**os.environ, "MIXTUNE_RAY_URL": f"http://127.0.0.1:{no_ray.getsockname()[1]}"},
            stderr=subprocess.DEVNULL,
        )
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    raise SystemExit("mixtune serve did not start.")
                time.sleep(0.2)
            yield Server(port, process, {"Authorization": f"Bearer {key}"}, jobs, events_a_job)
        finally:
            process.terminate()
            process.wait()


def is_ready(port: int) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/readyz").is_success
    return False


def open_stream(server: Server, job: int) -> socket.socket:
    """What it is sent waits in the kernel until the end, so reading it costs the timed client nothing."""
    stream = socket.create_connection(("127.0.0.1", server.port))
    stream.sendall(
        f"GET /v1/jobs/job-{job}/events?after={server.events_a_job} HTTP/1.1\r\nHost: localhost\r\n"
        f"Accept: text/event-stream\r\nAuthorization: {server.headers['Authorization']}\r\n\r\n".encode()
    )
    if not stream.recv(4096).startswith(b"HTTP/1.1 200"):
        raise SystemExit("A stream was refused.")
    return stream


def play_drivers(port: int, seq: int) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while seq := seq + 1:
        report = json.dumps({"events": [STEP.model_dump() | {"seq": seq}]})
        for job in range(1, RUNNING_JOBS + 1):
            connection.request("POST", f"/v1/jobs/job-{job}/events", report, {"Authorization": f"Bearer {TOKEN}"})
            connection.getresponse().read()
            time.sleep(1 / RUNNING_JOBS)


def time_pages(servers: list[Server], requests: int) -> dict[tuple[str, int], list[float]]:
    """Milliseconds by kind of page and server. Each page is a random one, and full."""
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for server in servers]
    pick, times = random.Random(0), {}
    for _ in range(requests):
        for index, server in enumerate(servers):
            job = f"job-{pick.randint(JOB_PAGE + 1, server.jobs)}"
            pages = {"jobs": (f"/v1/jobs?after={job}", JOB_PAGE), "events": (f"/v1/jobs/{job}/events", EVENT_PAGE)}
            for kind, (path, size) in pages.items():
                started = time.perf_counter()
                connections[index].request("GET", path, headers=server.headers)
                body = connections[index].getresponse().read()
                times.setdefault((kind, index), []).append(1000 * (time.perf_counter() - started))
                if len(json.loads(body)["data"]) != size:
                    raise SystemExit(f"{path} gave no full page.")
    return times


def upload(server: Server, megabytes: int) -> tuple[float, float]:
    """Seconds, and the most that the service's resident memory grew by, in MB."""
    before = peak = server.process.memory_info().rss
    piece = random.Random(0).randbytes(10**6)

    def form() -> Iterator[bytes]:
        nonlocal peak
        yield b'--cut-here\r\nContent-Disposition: form-data; name="file"; filename="large.jsonl.zst"\r\n\r\n'
        for _ in range(megabytes):
            peak = max(peak, server.process.memory_info().rss)
            yield piece
        yield b"\r\n--cut-here--\r\n"

    headers, started = {**server.headers, "Content-Type": "multipart/form-data; boundary=cut-here"}, time.perf_counter()
    answer = httpx2.post(f"http://127.0.0.1:{server.port}/v1/files", content=form(), headers=headers, timeout=600)
    if answer.raise_for_status().json()["bytes"] != megabytes * 10**6:
        raise SystemExit("The upload is not whole.")
    return time.perf_counter() - started, (max(peak, server.process.memory_info().rss) - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"jobs": 10_000, "streams": 100, "requests": 1000, "upload-mb": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    with serving(JOB_PAGE + 1, EVENT_PAGE) as small, serving(options.jobs, EVENT_PAGE) as full, ExitStack() as stack:
        streams = [stack.enter_context(open_stream(full, 1 + n % RUNNING_JOBS)) for n in range(options.streams)]
        drivers = multiprocessing.Process(target=play_drivers, args=(full.port, full.events_a_job), daemon=True)
        drivers.start()
        time_pages([small, full], 50)
        times = time_pages([small, full], options.requests)
        drivers.terminate()
        fewest = min((stream.recv(1 << 20).count(b"\ndata: ") for stream in streams), default=0)

        print(f"Full: {full.jobs:,} jobs, {full.jobs * EVENT_PAGE:,} events, {len(streams)} open streams", end=" ")
        print(f"that each got {fewest} or more live events")
        print(f"{'ms':<22}{'near-empty':>12}{'full':>8}{'ratio':>8}")
        for kind in ("jobs", "events"):
            for percentile in (50, 99):
                few, many = (statistics.quantiles(times[kind, index], n=100)[percentile - 1] for index in (0, 1))
                print(f"{f'page of {kind}, p{percentile}':<22}{few:>12.2f}{many:>8.2f}{many / few:>8.2f}")
        seconds, growth = upload(small, options.upload_mb)
        print(f"An upload of {options.upload_mb:,} MB took {seconds:.1f} s and added {growth:.1f} MB of memory")


if __name__ == "__main__":
    main()
