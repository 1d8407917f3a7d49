"""Kills parts of running jobs on a Ray of several nodes, and checks that each ends as the uninterrupted run does.

python -m benchmarks.chaos [--seed 0] [--faults 20] [--runs 2]
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mixtune.runs.checkpoints import checkpoint_steps, read_manifest
from tests.support.cluster import Cluster
from tests.support.models import save_tiny_model
from tests.support.runs import Training, mixed_spec, train

KINDS = ("worker", "feeder", "driver", "node")
STEPS_A_FAULT = 125
LOSS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    during_save: bool
    seconds: float
    """From the kill to the next finished step."""


class Victim:
    """One run, and the ways to hurt it."""

    def __init__(self, cluster: Cluster, spec: Path, output: Path, chance: random.Random) -> None:
        self._cluster, self._chance = cluster, chance
        self._start: Callable[[], Training] = lambda: Training(cluster, spec, output, "compute.workers=[1, 2]")
        self.training = self._start()
        self.training.wait_for("step")

    def suffer(self, kind: str, *, during_save: bool) -> Fault:
        time.sleep(self._chance.uniform(0, 0.7))
        kill = self._aim(kind)
        unfinished = self._await_save() if during_save else None
        killed = time.time()
        kill()
        if kind == "driver":
            self.training.process.wait()
            self.training = self._start()
        # Whether the kill really fell inside a save shows in the manifest that was never written.
        time.sleep(0.5)
        cut_short = unfinished is not None and read_manifest(self.training.folder.checkpoint(unfinished)) is None
        running = self.training.wait_for("status", status="running", time=lambda when: when > killed)
        recovered = self.training.wait_for("step", after=running.seq)
        last = max(event.step for event in self.training.events("step") if event.time <= killed)
        return Fault(kind, last, cut_short, recovered.time - killed)

    def _aim(self, kind: str) -> Callable[[], None]:
        if kind == "driver":
            return self.training.process.kill
        if kind == "node":
            node = self._chance.choice([node for node in self._cluster.nodes if node.processes("RayTrainWorker")])

            def replace() -> None:
                self._cluster.remove_node(node)
                self._cluster.add_node()

            return replace
        return self._chance.choice(self._cluster.processes("RayTrainWorker" if kind == "worker" else "_Feed")).kill

    def _await_save(self) -> int:
        """Returns the moment that a new checkpoint's folder appears."""
        newest = max(checkpoint_steps(self.training.folder), default=0)
        while (step := max(checkpoint_steps(self.training.folder), default=0)) == newest:
            assert self.training.process.poll() is None, self.training.output
            time.sleep(0.001)
        return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    kinds = [KINDS[index % len(KINDS)] for index in range(options.faults)]
    chance.shuffle(kinds)
    faults: list[Fault] = []
    agreed = True
    with tempfile.TemporaryDirectory() as name, Cluster(2, env={"MIXTUNE_THREADS": "1"}) as cluster:
        scratch = Path(name)
        save_tiny_model(scratch / "model")
        schedule = {"steps": STEPS_A_FAULT * (options.faults // options.runs + 1), "learning_rate": 1e-4}
        saving = {"checkpoints": {"every": 10}, "compute": {"max_restarts": 20}}
        spec = mixed_spec(scratch, scratch / "model", train=schedule, **saving)
        whole = train(cluster, spec, scratch / "whole")
        for run in range(options.runs):
            victim = Victim(cluster, spec, scratch / f"run-{run}", chance)
            try:
                for index, kind in enumerate(kinds[run :: options.runs]):
                    faults.append(victim.suffer(kind, during_save=index % 2 == 1))
                    print(faults[-1], flush=True)
                hurt = victim.training.finish()
            finally:
                victim.training.process.kill()
            same, gap = hurt.digests == whole.digests, abs(hurt.steps[-1].loss - whole.steps[-1].loss)
            agreed &= same and gap < LOSS_TOLERANCE
            print(f"Run {run + 1}: {len(hurt.steps)} steps, digests equal: {same}, final loss differs by {gap:.1e}")
    _print_table(faults)
    sys.exit(0 if agreed else 1)


def _print_table(faults: list[Fault]) -> None:
    print("\n| Killed | Times | During a save | Median seconds to the next step | Longest |\n|---|---|---|---|---|")
    for kind in KINDS:
        if seconds := [fault.seconds for fault in faults if fault.kind == kind]:
            saves = sum(fault.during_save for fault in faults if fault.kind == kind)
            print(f"| {kind} | {len(seconds)} | {saves} | {statistics.median(seconds):.0f} | {max(seconds):.0f} |")


if __name__ == "__main__":
    main()
