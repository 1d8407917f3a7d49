"""Teach an open language model your data without wrecking what it already knew.

The public Python API is what `mixtune.spec`, `mixtune.client` and `mixtune.errors` list in `__all__`.
Every other module is internal.
"""

__version__ = "0.1.0"

PACKAGES = ("mixtune", "mixtune_data", "mixtune_service", "mixtune_trainers")
