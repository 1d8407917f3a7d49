import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check

ABSENT = ("ray", "deepspeed", "pydantic", "pyarrow", "datasets", "bitsandbytes", "fastapi", "scipy", "sklearn")


def test_an_older_library_is_named_before_any_gpu_time_is_spent(monkeypatch, capsys):
    assert gpu_check.wrong_versions() == []
    installed = gpu_check.version
    monkeypatch.setattr(gpu_check, "version", lambda name: "2.11.0+cu130" if name == "torch" else installed(name))
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit):
        gpu_check.main()
    assert "torch is 2.11.0+cu130, and mixtune needs torch" in capsys.readouterr().err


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
