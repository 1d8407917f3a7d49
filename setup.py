"""Refuses to build from a tree whose links are broken; everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

for name in ("data", "service", "trainers"):
    if not (Path(__file__).parent / "mixtune" / name).is_dir():
        raise SystemExit(
            f"mixtune/{name} must be a link to ../{name}, or the wheel would lack that code. "
            "Zip archives lose links: build from a git clone."
        )

setup()
