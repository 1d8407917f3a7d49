"""What the first batch after a resume costs, at two depths in one large streamed file.

python -m benchmarks.resume_depth
"""

import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import zstandard

from benchmarks.pile import made_up_documents, prepared, write_shards
from mixtune_data.batches import local_batches
from mixtune_data.examples.encoder import Encoder
from mixtune_data.mix.position import Cursor, Position, SourcePosition
from mixtune_data.rows.windows import Reading

DEPTHS_IN_WINDOWS = (50, 500)


def position_at(plan, windows):
    """Found by reading alone: training up to there would give the same window."""
    source = plan.sources[0]
    reading = Reading(source.files, plan.spec.sources[0], plan.spec.seed, shuffle=source.shuffle)
    rows = 0
    for window in itertools.islice(reading.windows(), windows + 1):
        rows += len(window.rows)
    sources = {source.name: SourcePosition(cursor=Cursor(window=window.start))}
    return Position(fingerprint=plan.fingerprint, sources=sources).model_dump(mode="json"), rows - len(window.rows)


def main():
    print("| File | Resumed after | Rows tokenised | CPU time to the first batch |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch, "pile"), made_up_documents(10_000_000), repeats=60, shards=1)
        packed, plain = Path(scratch, "pile/00.jsonl.zst"), Path(scratch, "pile/00.jsonl")
        with packed.open("rb") as source, plain.open("wb") as target:
            zstandard.ZstdDecompressor().copy_stream(source, target)
        for file in (plain, packed):
            sources = [{"name": "pile", "path": str(file), "stream": True}]
            plan, folder = prepared(f"{file}-run", sources, batch_tokens=8192)
            for windows in DEPTHS_IN_WINDOWS:
                position, rows = position_at(plan, windows)
                with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
                    start = time.process_time()
                    next(local_batches(plan, folder, position))
                    seconds = time.process_time() - start
                tokenised = sum(len(call.args[1]) for call in encode.call_args_list)
                depth = f"{rows:,} rows"
                print(f"| `{''.join(file.suffixes)}` | {depth} | {tokenised} | {seconds:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
