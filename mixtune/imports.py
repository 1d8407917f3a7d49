"""Makes large imports quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """What is imported stays for good, and the collector would scan it again and again, during steps too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
