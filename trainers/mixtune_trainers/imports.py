"""Keeps our dependencies from importing what a run does not need."""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Inside, an optional module that has not been imported yet looks as if it were not installed."""
    absent = module not in sys.modules
    if absent:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if absent:
            del sys.modules[module]


@functools.cache
def bitsandbytes() -> Any:
    """On a CPU with bf16 instructions its import would fetch and run a kernel from the Hub, which we never call."""
    with mock.patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
        return importlib.import_module("bitsandbytes")


def peft_without_bitsandbytes() -> AbstractContextManager[object]:
    """For adapting layers that are not quantised. Where it is installed, PEFT would import it, which takes seconds."""
    return mock.patch.multiple(
        "peft.tuners.lora.model", is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False
    )
