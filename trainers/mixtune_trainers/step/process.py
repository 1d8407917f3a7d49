"""Settings of the worker process that decide how fast a step runs on a CPU, and how much memory it keeps."""

import ctypes
import os
import platform

import torch

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_KEEP_BLOCKS_UP_TO = 96 << 20
# Ray Train's thread is not the main one, so glibc gives it heaps of this size. Unless it grows by a whole heap at a
# time, it gets no huge pages, and an empty heap goes back to the kernel whatever the threshold.
_THREAD_HEAP = 64 << 20
_NEVER = 2**31 - 1
# oneDNN generates code for each shape of a bf16 product, half a MiB of it, and would keep 1,024. Most shapes belong to
# one micro-batch, which has about 100, and 300 if every example is short and of another length.
_KEPT_SHAPES = "384"


def tune_process(threads: int) -> None:
    """Use `threads` cores, and keep freed activations for the next micro-batch.

    By default glibc hands every large block back to the kernel, and the next tensor pays a page fault for each 4 KiB.
    Larger blocks (weights, optimizer state) still go back, so that loading a model leaves nothing behind.
    """
    torch.set_num_threads(threads)
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # Read at the first product.
        os.environ.setdefault(cache, _KEPT_SHAPES)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEEP_BLOCKS_UP_TO)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP)


def return_large_blocks() -> None:
    """Give every freed block of 1 MiB or more back to the kernel, at the price of page faults.

    A small tensor tends to settle in the hole that a layer's weights or activations leave, and then the next layer's
    no longer fit there. Without this, the holes add up to all that was meant to be saved.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_M_TOP_PAD, 128 << 10)  # The default. A block that fits into the padding would not go back.
