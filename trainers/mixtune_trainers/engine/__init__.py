"""Internal: one optimizer step over all workers, through DeepSpeed."""

import os

import torch

from mixtune_trainers.imports import hidden

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Left to find this out, DeepSpeed warns as it is imported.

with hidden("mlflow"):  # DeepSpeed's autotuner, which is not used, would spend a second on importing it.
    import deepspeed  # noqa: F401
