"""The tokens a second of two runs of W1 on one machine, beside those of one alone.

python -m benchmarks.two_jobs [--data FOLDER]

Each is a `mixtune train` with its own Ray and every core. Only the time in which both are training counts.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.peer import run_python, step_events
from benchmarks.peer_workloads import MODEL, WORKLOADS, add_data_option, job_spec
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location

TURNS = 5


def tokens_a_second(spec, outputs):
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_python, (["-m", "mixtune", "train", str(spec), "--output", str(one)] for one in outputs)))
    runs = [step_events(RunFolder(Location(output))) for output in outputs]
    window = max(steps[0].time for steps in runs), min(steps[-1].time for steps in runs)
    done = (
        np.interp(window, [one.time for one in steps], [*accumulate(one.tokens for one in steps)]) for steps in runs
    )
    return sum(last - first for first, last in done) / (window[1] - window[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    add_data_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        spec = Path(name, "job.json")
        spec.write_text(json.dumps(job_spec(WORKLOADS["W1"], MODEL, options.steps, options.data, Path(name))))
        turns = [
            [tokens_a_second(spec, [Path(name, f"{run}{turn}") for run in runs]) for runs in ("a", "bc")]
            for turn in range(TURNS)
        ]
    print("Each turn:", ", ".join(f"{two / one:.2f}" for one, two in turns))
    one, two = np.median(turns, axis=0)
    print(f"Medians of {TURNS}: {one:.0f} tokens a second alone, {two:.0f} for two together: {two / one:.2f} times.")


if __name__ == "__main__":
    main()
