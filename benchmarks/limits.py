"""Inputs that are small to send and could be costly to read. Each must be read or refused within the limit.

python -m benchmarks.limits [WORD ...]    # only the inputs whose name has one of the words
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.pile import MODEL
from mixtune_data.tokenizer import PLAIN_TEMPLATE
from tests.data import expanding

LIMIT_SECONDS, LIMIT_BYTES = 5, 500e6
ROW = json.dumps({"question": "When does the ferry leave?", "answer": "At nine."}) + "\n"


def job(path="rows.jsonl", more=""):
    return f"model: {MODEL}\nsources:\n- {{name: rows, path: {path}}}\n{more}"


def chat(folder, turns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}."} for n in range(turns)]
    (folder / "chat.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    return job("chat.jsonl")


def tool_chat(folder, calls):
    messages = [{"role": "user", "content": "Find the parcel."}]
    for n in range(calls):
        call = {"function": {"name": "look", "arguments": json.dumps({"shelf": n})}}
        messages.append({"role": "assistant", "content": f"Shelf {n}.", "tool_calls": [call]})
        messages.append({"role": "tool", "content": "Not here."})
    messages.append({"role": "assistant", "content": "It is lost."})
    (folder / "tools.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    (folder / "tools.jinja").write_text(PLAIN_TEMPLATE)
    return job("tools.jsonl").replace(MODEL, f"{{path: {MODEL}, chat_template: tools.jinja}}")


def sources(count):
    return job(more="".join(f"- {{name: s{n}, path: rows.jsonl}}\n" for n in range(count - 1)))


def file(make):
    return lambda folder: job(make(folder))


INPUTS = {
    "A chat of 8,000 turns": lambda folder: chat(folder, 8_000),
    "A chat of 1,000 tool calls": lambda folder: tool_chat(folder, 1_000),
    "A workbook with one far cell": file(expanding.workbook_with_a_stray_cell),
    "A workbook whose cells share one long text": file(expanding.workbook_with_one_text),
    "A Parquet file whose rows share one long text": file(expanding.parquet_with_one_text),
    "A 4 MB `.gz` of one 4 GB line": file(expanding.gzip_of_one_line),
    "A `.gz` of empty lines": file(expanding.gzip_of_empty_lines),
    "500 sources": lambda folder: sources(500),
    "5,000 sources": lambda folder: sources(5_000),
    "YAML aliases nested 12 deep": lambda folder: job(
        more="a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 13))
    ),
    "1 MB of YAML keys": lambda folder: job(more="".join(f"key{n}: {'v' * 38}\n" for n in range(20_000))),
    "`seed` with 6,000 digits": lambda folder: job(more="seed: " + "9" * 6_000),
    "`compute.workers: 1e12`": lambda folder: job(more="compute: {workers: 1e12}"),
    "`train.batch_tokens: 1e12`": lambda folder: job(more="train: {batch_tokens: 1e12}"),
}


def measure(folder, spec):
    """Of the whole `mixtune inspect` command: how it ended, CPU seconds and peak bytes."""
    (folder / "job.yaml").write_text(spec)
    command = [sys.executable, "-m", "mixtune", "inspect", str(folder / "job.yaml"), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    ending = {0: "read", 2: "refused"}.get(os.waitstatus_to_exitcode(status), "crashed")
    if ending == "refused":
        print(
            next(one["message"] for one in json.loads(output)["problems"] if one["level"] == "error"), file=sys.stderr
        )
    return ending, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main(words):
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text(ROW)
        _, empty_seconds, empty_bytes = measure(folder, job())
        print(f"A job of one row takes {empty_seconds:.1f} s and {empty_bytes / 1e6:,.0f} MB. Above that:\n")
        print("| Input | Is | CPU time | Peak memory |\n|---|---|---|---|")
        for name, make in INPUTS.items():
            if words and not any(word in name for word in words):
                continue
            ending, seconds, memory = measure(folder, make(folder))
            seconds, memory = max(seconds - empty_seconds, 0), max(memory - empty_bytes, 0)
            failed |= ending == "crashed" or seconds > LIMIT_SECONDS or memory > LIMIT_BYTES
            print(f"| {name} | {ending} | {seconds:.1f} s | {memory / 1e6:,.0f} MB |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
