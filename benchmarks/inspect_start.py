"""`mixtune inspect` of 100 rows, in turns with a process that only imports transformers and loads the tokenizer.

python -m benchmarks.inspect_start
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peer import run_python
from benchmarks.peer_workloads import MODEL

TURNS = 5


def main():
    with tempfile.TemporaryDirectory() as scratch:
        rows, spec = Path(scratch, "rows.jsonl"), Path(scratch, "job.json")
        chats = ({"question": f"Where is parcel {n}?", "answer": f"Parcel {n} has left the depot."} for n in range(100))
        rows.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        spec.write_text(json.dumps({"model": MODEL, "sources": [{"path": str(rows)}]}))
        loading = f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({MODEL!r})"
        commands = ["-m", "mixtune", "inspect", str(spec)], ["-c", loading]
        ours, bare = np.median([list(map(run_python, commands)) for _ in range(TURNS)], axis=0)
    print(
        f"Medians of {TURNS}: inspect {ours:.1f} s, the tokenizer alone {bare:.1f} s: {ours / bare:.2f} times as long."
    )


if __name__ == "__main__":
    main()
