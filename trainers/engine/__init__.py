"""Internal: one optimizer step over all workers, through DeepSpeed."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Left to find this out, DeepSpeed warns as it is imported.
