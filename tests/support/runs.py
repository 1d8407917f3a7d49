"""Runs the real `mixtune train` on the shared Ray, and reads what it left."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from tests.support.programs import wait_until

# A tiny model's step takes 5 ms, and the first is stored only after a second. The run must not be over by then.
STEPS_TO_HOLD = 800


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_spec(file, **spec):
    file.write_text(json.dumps(spec, default=str))
    return file


def mixed_spec(folder, model, *, general_rows=60, **sections):
    """45% short questions and 55% streamed documents that are ten times as long, in small steps."""
    words = ["river", "stone", "lamp", "seven", "under", "bright", "carry", "north", "paper", "slow", "tree"]
    questions = [{"question": f"What is {n} + {n % 7}?", "answer": f"It is {n + n % 7}."} for n in range(40)]
    documents = [
        {"text": f"{n}: " + " ".join(words[(n + i * i) % 11] for i in range(25 + n % 9))} for n in range(general_rows)
    ]
    client = {"name": "client", "path": write_rows(folder / "client.jsonl", questions), "weight": 0.45, "holdout": 5}
    general = {"name": "general", "path": write_rows(folder / "general.jsonl", documents), "weight": 0.55, "holdout": 3}
    spec = {
        "model": model,
        "sources": [client, {**general, "replay": True}],
        "train": {"steps": 12, "batch_tokens": 400, "max_length": 128, "learning_rate": 3e-3},
        "compute": {"precision": "fp32"},
    }
    for name, section in sections.items():
        spec[name] = {**spec.get(name, {}), **section}
    return write_spec(folder / "job.json", **spec)


@contextmanager
def held_in_training(folder, alive, find_worker):
    """Once a run of `STEPS_TO_HOLD` steps trains, keeps it from ending until it has been asked to stop."""

    def has(test):
        assert alive()
        return any(map(test, read_events(folder)))

    wait_until(lambda: has(lambda event: event.type == "step"), 800, "the first step", pause=0.3)
    worker = find_worker()
    worker.suspend()
    try:
        yield
        wait_until(lambda: has(lambda event: event.type == "notice" and "Saving" in event.message), what="a stop")
    finally:
        worker.resume()


class RunRecord:
    """What the run in `self.folder` has left."""

    def events(self, type=None):
        return [event for event in read_events(self.folder) if type in (None, event.type)]

    @property
    def steps(self):
        """The step events in order, a redone step's later event replacing the earlier."""
        return [event for _, event in sorted({event.step: event for event in self.events("step")}.items())]

    @property
    def digests(self):
        return [event.batch_digest for event in self.steps]

    @property
    def summary(self):
        return self.folder.read_summary()


class Training(RunRecord):
    """One `mixtune train` command, started at once. `cluster` has an `env`, or is None for an embedded Ray."""

    def __init__(self, cluster, spec, output, *settings, flags=(), env=None, cwd=None, prefix=()):
        self.folder = RunFolder(Location(output))
        self._first_event = len(self.events())
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*prefix, sys.executable, "-P", "-m", "mixtune", "train", str(spec), "--output", str(output), *flags]
        self.process = subprocess.Popen(
            [*command, *(f"--set={setting}" for setting in settings)],
            env={**os.environ, **(cluster.env if cluster else {"RAY_ADDRESS": "local"}), **(env or {})},
            stdout=self._log,
            stderr=self._log,
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def finish(self, code=0):
        with self:
            self.process.wait(600)
        assert self.process.returncode == code, self.output
        return self

    def wait_for(self, type, after=0, **fields):
        """This command's first event after `seq` `after` with these fields. A field may be a test of the value."""

        seen = max(after, self._first_event)

        def found():
            nonlocal seen
            running = self.process.poll() is None
            for event in read_events(self.folder, seen):
                seen = event.seq
                values = ((getattr(event, key, None), wanted) for key, wanted in fields.items())
                if event.type == type and all(w(v) if callable(w) else v == w for v, w in values):
                    return event
            assert running, self.output
            return None

        return wait_until(found, 300, f"a {type} event with {fields}", pause=0.4)


def train(cluster, spec, output, *settings, code=0, **options):
    """Runs to the end, and checks the exit code. `settings` are like `train.steps=5`."""
    return Training(cluster, spec, output, *settings, **options).finish(code)
