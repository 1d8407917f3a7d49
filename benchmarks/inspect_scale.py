"""The time and memory of the whole `mixtune inspect` command, by the number of rows.

python -m benchmarks.inspect_scale [ROWS ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.pile import MODEL


def measure(folder, rows):
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": f"Parcel {row} has left the depot."}) + "\n" for row in range(rows))
    (folder / "job.json").write_text(json.dumps({"model": MODEL, "sources": [{"name": "rows", "path": "rows.jsonl"}]}))
    command = [sys.executable, "-m", "mixtune", "inspect", str(folder / "job.json"), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert report["sources"][0]["rows_kept"] == rows
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main(sizes):
    print("| Rows | CPU time | Peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for rows in sizes:
            seconds, memory = measure(Path(scratch), rows)
            print(f"| {rows:,} | {seconds:.1f} s | {memory / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [100, 100_000, 1_000_000])
