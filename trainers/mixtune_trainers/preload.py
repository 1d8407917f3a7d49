"""What the fork server imports for the drivers and workers of an embedded Ray, and what a copy must not share."""

import importlib
import os
import sys

READ_AGAIN = ("HF_TOKEN_PATH", "OMP_NUM_THREADS")

_WITHOUT_TORCH = (
    "ray._private.workers.default_worker",
    "ray.dashboard.modules.job.job_supervisor",
    "mixtune.cli.app",
    "mixtune_trainers.driver.run",
    "mixtune_trainers.driver.ray_train",
)
_WITH_TORCH = (
    "mixtune_trainers.driver.deliver",
    "mixtune_trainers.driver.speed",
    "mixtune_trainers.driver.rendezvous",
    "mixtune_trainers.export.export",
    "mixtune_trainers.sizing.choose",
    "mixtune_trainers.training.trainer",
)


def preload() -> None:
    """transformers and DeepSpeed open a GPU's driver as they are imported, and a copy could not use it then."""
    from mixtune.cluster.gpus import may_have_gpus

    for name in _WITHOUT_TORCH if may_have_gpus() else (*_WITHOUT_TORCH, *_WITH_TORCH):
        importlib.import_module(name)


def after_fork() -> None:
    import numpy as np

    np.random.seed()
    if (torch := sys.modules.get("torch")) and (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        torch.set_num_threads(max(int(threads), 1))
    # A team's job must not find the operator's Hub token, whose place was read on import.
    if constants := sys.modules.get("huggingface_hub.constants"):
        token = os.environ.get("HF_TOKEN_PATH", os.path.join(constants.HF_HOME, "token"))
        token = os.path.expandvars(os.path.expanduser(token))
        stored = os.path.join(os.path.dirname(token), "stored_tokens")
        vars(constants).update(HF_TOKEN_PATH=token, HF_STORED_TOKENS_PATH=stored)
