"""Reads the Dockerfile, and runs its Python steps without Docker (`make check-image`).

A virtual environment stands in for the base image, and a new folder for its root. The steps that need root (Debian's
packages, the user, llama.cpp) are left out. Arguments such as `TORCH_INDEX=...` are build arguments.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def instructions():
    """Of the last stage."""
    text = (ROOT / "Dockerfile").read_text()
    lines = [line for line in text[text.rindex("\nFROM ") :].splitlines() if line]
    lines = [line for line in lines if not line.startswith(("#", "COPY --from"))]
    return [tuple(line.split(" ", 1)) for line in "\n".join(lines).replace("\\\n", "").splitlines()]


def assignments(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


def image_environment():
    return assignments(" ".join(text for name, text in instructions() if name == "ENV"))


def copied():
    return [source for name, text in instructions() if name == "COPY" for source in text.split()[:-1]]


def build(root, arguments):
    """Returns the environment of a container."""
    venv.create(root / "python", with_pip=True)
    environment = {**os.environ, "PATH": f"{root}/python/bin:/usr/bin:/bin"}
    folder = root
    for name, text in instructions():
        if name == "ARG":
            environment |= {key: arguments.get(key, value) for key, value in assignments(text).items()}
        elif name == "ENV":
            environment |= {key: f"{root}{v}" if v.startswith("/") else v for key, v in assignments(text).items()}
        elif name == "WORKDIR":
            folder = root / text.lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
        elif name == "COPY":
            *sources, target = text.split()
            for source in sources:
                _copy(ROOT / source, folder / target)
        elif name == "RUN" and not text.startswith("apt-get"):
            print("RUN", text, flush=True)
            subprocess.run(text, shell=True, cwd=folder, env={**environment, "PIP_QUIET": "1"}, check=True)
    return environment


def _copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


def main():
    from tests.support.models import save_tiny_model
    from tests.support.runs import mixed_spec

    with tempfile.TemporaryDirectory(prefix="mixtune-image-") as name:
        root = Path(name)
        environment = build(root, dict(argument.split("=", 1) for argument in sys.argv[1:]))
        shutil.rmtree(root / "src")
        save_tiny_model(root / "tiny")
        mixed_spec(root, root / "tiny", train={"steps": 3})
        for command in (
            "pip check",
            "python -c 'import bitsandbytes, mlflow, psycopg, tensorboard, wandb'",
            "python -c 'from pyarrow.fs import GcsFileSystem, S3FileSystem'",
            "RAY_ADDRESS=local mixtune train job.json --output run",
            "test -s run/model/adapter_model.safetensors",
        ):
            subprocess.run(command, shell=True, cwd=root, env=environment, check=True)
    print("What the Dockerfile installs trained a model.")


if __name__ == "__main__":
    main()
