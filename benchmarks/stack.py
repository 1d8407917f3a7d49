"""What do the service, Ray and DeepSpeed cost a run?

    python -m benchmarks.stack [--data FOLDER]

W1 is submitted to a service that has already run a job, and takes turns with the same steps in a new process, with
nothing around them but torch's AdamW, and the losses must agree. A fully tuned model is saved twice in mid-run.
Times are from events.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.peer_workloads import MODEL, TOLERANCES, WORKLOADS, add_data_option, job_spec
from mixtune.cluster.embedded import CPU_MEMORY_ENV
from mixtune_data.balance import balance
from mixtune_data.batches import local_batches
from mixtune_data.store import load_plan
from mixtune_trainers.models.build import build_model
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.process import tune_process
from mixtune_trainers.step.step import MicroBatch
from tests.support.service import ServiceProcess

STEPS, TURNS = 12, 9
SAVE_EVERY = 20  # Steps of one example: enough for the write before to have ended.


def submitted(service, spec):
    """The job's run folder, the seconds from its submission until its first step began, and its steps."""
    file = service.home.with_name("job.json")
    file.write_text(json.dumps(spec))
    with service.client() as client:
        start = time.time()
        job = client.submit(file)
        while (status := client.job(job.id).status) not in ("succeeded", "failed"):
            time.sleep(2)
        assert status == "succeeded", client.logs(job.id)
        steps = [event for event in client.events(job.id) if event.type == "step"]
    return service.run_folder(job.id), steps[0].time - steps[0].compute_seconds - start, steps


def bare_run(folder):
    """The seconds of the run's steps but the first, and each step's loss."""
    tune_process(torch.get_num_threads())
    spec = folder.read_spec()
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[spec.compute.precision]
    model = build_model(spec.model, spec.tune, dtype=dtype, device="cpu", seed=spec.seed)
    step = build_step(model, dtype=dtype, compile=spec.compute.compile)
    trained = [parameter for parameter in step.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, spec.learning_rate, weight_decay=spec.train.weight_decay, fused=True)
    ends, losses = [], []
    for batch in list(local_batches(load_plan(folder), folder)):
        losses.append(0.0)
        for examples in balance(batch.examples, 1, spec.compute.micro_batch_tokens)[0]:
            loss = -step(MicroBatch(examples, summed=True)).log_probs.sum() / batch.info.total.loss_tokens
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, spec.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends[-1] - ends[0], losses


def in_new_process(function, *arguments):
    """Set up as a worker is. One that has done the same steps before has its memory and its generated code ready."""
    with (
        mock.patch.dict(os.environ, CPU_MEMORY_ENV),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def copy_seconds(parameters):
    """Of fp32 weights and Adam's two moments, into fresh memory."""
    state = torch.ones(3 * parameters)
    start = time.perf_counter()
    state.clone()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_option(parser)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        service = ServiceProcess(Path(scratch, "home"), **({"allowed_paths": data} if data else {}))
        service.env["HF_HUB_OFFLINE"] = os.environ.get("HF_HUB_OFFLINE", "0")
        w1 = job_spec(WORKLOADS["W1"], MODEL, STEPS, data, Path(scratch))
        w2 = job_spec(replace(WORKLOADS["W2"], batch_examples=1), MODEL, 2 * SAVE_EVERY + 1, data, Path(scratch))
        with service:
            folder, _, steps = submitted(service, w2 | {"checkpoints": {"every": SAVE_EVERY}})
            first, second = (
                steps[at].time - steps[at].seconds - steps[at - 1].time for at in (SAVE_EVERY, 2 * SAVE_EVERY)
            )
            copy = in_new_process(copy_seconds, folder.read_summary().trainable_parameters)
            print(f"Two saves stalled training for {first:.2f} and {second:.2f} s. A plain copy takes {copy:.2f} s.")
            starts, shares = [], []
            for _ in range(TURNS):
                folder, start, steps = submitted(service, w1)
                seconds, waited = steps[-1].time - steps[0].time, sum(step.data_seconds for step in steps[1:])
                starts.append(start)
                bare_seconds, losses = in_new_process(bare_run, folder)
                tolerance = TOLERANCES[folder.read_spec().compute.precision][0]
                np.testing.assert_allclose([step.loss for step in steps], losses, rtol=tolerance)
                shares.append(bare_seconds / seconds)
                print(
                    f"First step after {start:.1f} s; {shares[-1]:.1%} of the bare speed; "
                    f"{waited / seconds:.2%} of the time waiting for data.",
                    flush=True,
                )
    print(f"Medians: first step after {statistics.median(starts):.1f} s; {statistics.median(shares):.1%} of the speed.")


if __name__ == "__main__":
    main()
