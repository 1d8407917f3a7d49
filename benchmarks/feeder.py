"""How evenly are W3's examples dealt, and how many GPUs can one feeder serve?

    python -m benchmarks.feeder [--data FOLDER]

The rate is that of a real feeder actor, which one process asks for every rank's part. The sources are counted, so
nothing is tokenised meanwhile: `benchmarks.stream` has the rate of that.
"""

import argparse
import gc
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

from transformers import AutoConfig

from benchmarks.peer_workloads import MODEL, WORKLOADS, add_data_option, example_flops, job_spec
from benchmarks.pile import prepared
from benchmarks.ray_env import set_ray_env
from mixtune.cluster.embedded import EmbeddedRay
from mixtune_data.balance import balance
from mixtune_data.batches import local_batches

W3 = WORKLOADS["W3"]
MICRO_BATCH_TOKENS = 16_384
H100_TOKENS_A_SECOND = 14_000
FED_RANKS = 512


def run_for(examples, data, scratch):
    sources = job_spec(W3, MODEL, 1, data, scratch)["sources"]
    sources = [source | {"shuffle": True} for source in sources]
    return prepared(scratch / f"run-{examples}", sources, batch_examples=examples, max_length=W3.max_length)


def excesses(plan, folder, ranks, steps=50):
    """For each step, how much more arithmetic the busiest rank has than the mean."""
    config = AutoConfig.from_pretrained(MODEL)
    for batch in islice(local_batches(plan, folder), steps):
        work = [
            sum(example_flops(W3, config, one.tokens, one.loss_tokens) for micro_batch in hand for one in micro_batch)
            for hand in balance(batch.examples, ranks, MICRO_BATCH_TOKENS)
        ]
        yield max(work) / statistics.fmean(work) - 1


def top_rate(plan, folder, ranks, steps=96):
    import ray

    from mixtune_data.feeder import Feeder

    with EmbeddedRay(jobs_api=False) as cluster:
        ray.init(address=cluster.address, log_to_driver=False, logging_level="error")
        feeder = Feeder.start(plan, folder, None, ranks, MICRO_BATCH_TOKENS)
        tokens = (parts[0].info.total.tokens for parts in zip(*map(feeder.batches, range(ranks)), strict=True))
        sum(islice(tokens, feeder.prefetch * feeder.steps_a_call))  # Past what was made ahead.
        gc.freeze()  # As a worker has.
        start = time.perf_counter()
        rate = sum(islice(tokens, steps)) / (time.perf_counter() - start)
        ray.shutdown()
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_option(parser)
    data = parser.parse_args().data
    set_ray_env()
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in (8, 64):
            found = list(excesses(*run_for(16 * ranks, data, Path(scratch)), ranks))
            print(
                f"{ranks} ranks: the busiest is {statistics.fmean(found):.1%} above the mean, {max(found):.1%} at most."
            )
        for each in (16, 64):
            run = run_for(each * FED_RANKS, data, Path(scratch))
            rate = statistics.median(top_rate(*run, FED_RANKS) for _ in range(3))
            fed = rate / H100_TOKENS_A_SECOND
            print(f"{each} examples for each of {FED_RANKS} ranks: {rate:,.0f} tokens a second, or {fed:.0f} H100s.")


if __name__ == "__main__":
    main()
