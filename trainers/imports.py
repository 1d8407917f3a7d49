"""Makes the import of torch and transformers quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Their objects stay for good, and the collector would scan them again and again, during steps too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
