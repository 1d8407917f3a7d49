"""Finds llama.cpp's programs, and runs its converter and its quantiser."""

import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mixtune.errors import RunError, UserError

VARIABLE = "MIXTUNE_LLAMA_CPP"
BUILD = 8646
"""conda-forge's later builds lack the converter."""

_INHERITED = re.compile(r"PATH|HOME|TMPDIR|LANG|LC_\w+|(DY)?LD_\w+|PYTHON\w+|(OMP|MKL)_\w+|HF_HOME")


class ProgramFailed(RunError):
    """The message is the program's own last word."""


@dataclass(frozen=True)
class LlamaCpp:
    converter: str
    quantizer: str
    server: str
    on_progress: Callable[[], None]

    @classmethod
    def find(cls, on_progress: Callable[[], None] = lambda: None) -> "LlamaCpp":
        """In a conda environment or a built checkout that the variable names; or else beside Python or on PATH."""
        if root := os.environ.get(VARIABLE):
            folders = [os.path.abspath(Path(root, below).expanduser()) for below in (".", "bin", "build/bin")]
        else:
            folders = [os.path.dirname(sys.executable), *os.get_exec_path()]

        def program(name: str) -> str:
            if found := shutil.which(name, os.R_OK, os.pathsep.join(folders)):
                return os.path.abspath(found)
            raise UserError(
                f"GGUF needs llama.cpp, and its {name} is not {f'in {root}' if root else 'on PATH'}. Install it with "
                f"`conda create --prefix FOLDER --channel conda-forge llama.cpp={BUILD}`, and set {VARIABLE}=FOLDER.",
                "export.gguf",
            )

        return cls(program("convert_hf_to_gguf.py"), program("llama-quantize"), program("llama-server"), on_progress)

    def convert(self, folder: Path, file: Path, *flags: str) -> None:
        self._run([sys.executable, self.converter, folder, "--outfile", file, "--outtype", "f16", *flags])

    def quantize(self, source: Path, file: Path, kind: str, metadata: Mapping[str, bool | int]) -> None:
        overrides = (f"{key}={type(value).__name__}:{str(value).lower()}" for key, value in metadata.items())
        flags = [part for override in overrides for part in ("--override-kv", override)]
        self._run([self.quantizer, *flags, source, file, kind.upper()])

    def _run(self, command: Sequence[str | Path]) -> None:
        last: deque[str] = deque(maxlen=20)
        with subprocess.Popen(
            command,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    last.append(line)
                    self.on_progress()
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise failure(process.returncode, last)


def environment() -> dict[str, str]:
    """Without secrets, and without the LLAMA_ARG_ variables, which would add to our flags."""
    return {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | {"HF_HUB_OFFLINE": "1"}


def failure(code: int, output: Iterable[str]) -> ProgramFailed:
    lines = [line.strip() for line in output if line.strip()]
    causes = [line for line in lines if re.search(r"(Error|ERROR|error loading model|failed to quantize)\S*:", line)]
    causes = causes or [line for line in lines if "GGML_ASSERT" in line]
    if not causes and code < 0:
        return ProgramFailed(f"it was ended by signal {-code}, perhaps for want of memory")
    cause = (causes or lines or [f"it ended with code {code}"])[-1]
    return ProgramFailed(cause.removeprefix("ERROR:hf-to-gguf:")[:300].rstrip("."))
