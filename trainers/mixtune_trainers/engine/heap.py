"""Keep a CPU worker's memory near what it really holds, when its layout was chosen to save memory."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def return_large_blocks() -> None:
    """Give every freed block of 1 MiB or more back to the kernel, at the price of page faults.

    A small tensor tends to settle in the hole that a layer's weights or activations leave, and then the next layer's
    no longer fit there. Without this, the holes add up to all that was meant to be saved.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
