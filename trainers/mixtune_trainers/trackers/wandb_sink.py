"""A run in Weights & Biases, under the account and project that the `WANDB_` variables name."""

import os
from collections.abc import Sequence

import wandb

from mixtune_trainers.trackers.points import Ending, MetricPoint, TrackedRun


class WandbSink:
    def __init__(self, run: TrackedRun) -> None:
        # This process's machine, code and output say nothing about the training.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            init_timeout=20,
        )
        self._run = wandb.init(
            id=run.id,
            name=run.name,
            dir=os.environ.get("WANDB_DIR") or run.folder.location.local,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            settings=settings,
        )
        # Its own step may only rise, and a resumed run can begin with the evaluation of a step that it already has.
        self._run.define_metric("*", step_metric="step")

    def write(self, points: Sequence[MetricPoint]) -> None:
        for point in points:
            self._run.log({"step": point.step, **point.values})

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))
