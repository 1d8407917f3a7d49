import os
import subprocess
import sys
from pathlib import Path

import pytest

ABSENT = ("ray", "deepspeed", "pydantic", "pyarrow", "datasets", "bitsandbytes", "fastapi", "scipy", "sklearn")


@pytest.mark.slow
def test_make_gpu_check_passes_at_tiny_size_without_the_rest_of_the_stack(tmp_path):
    hide = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    options = f"ARGS=--only Llama grouped --output {tmp_path / 'table.md'}"
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", options],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ") for line in (tmp_path / "table.md").read_text().splitlines()[4:]]
    assert {row[1].partition(":")[0] for row in rows} == {"gradient", "memory", "memory, checkpointing", "speed"}
    assert {row[-1] for row in rows} == {"ok |"}
