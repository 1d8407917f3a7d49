"""One run of TRL's SFTTrainer or DPOTrainer on given token ids, in a process of its own.

python -m benchmarks.peer_trl TASK.json RESULT.json
"""

import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock


@dataclass(frozen=True)
class Task:
    model: str
    steps: list[list[dict[str, list[int]]]]  # each example of each step, in TRL's tokenised columns
    adapters: str | None  # mixtune's initial adapters, so that both start from the same weights
    rank: int
    learning_rate: float
    bf16: bool
    activation_checkpointing: bool
    micro_batch_examples: int


@dataclass(frozen=True)
class Result:
    """Of either trainer. The lists have an entry for each step."""

    losses: list[float]
    grad_norms: list[float]
    seconds: list[float]
    peak_memory_bytes: int


def train(task: Task, output: str) -> Result:
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    # Weights that train need fp32; a frozen base is fastest in the dtype of the products.
    dtype = torch.bfloat16 if task.bf16 and task.adapters else torch.float32
    model = AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype)
    if task.adapters:
        model = get_peft_model(model, LoraConfig(r=task.rank, lora_alpha=2 * task.rank, target_modules="all-linear"))
        if unexpected := model.load_state_dict(load_file(task.adapters), strict=False).unexpected_keys:
            raise ValueError(f"TRL's model has no {unexpected[0]}")
    settings = dict(  # noqa: C408
        output_dir=output,
        use_cpu=True,
        bf16=task.bf16,
        activation_checkpointing=task.activation_checkpointing,
        per_device_train_batch_size=task.micro_batch_examples,
        gradient_accumulation_steps=len(task.steps[0]) // task.micro_batch_examples,
        max_steps=len(task.steps),
        train_sampling_strategy="sequential",
        max_length=None,
        optim="adamw_torch_fused",
        learning_rate=task.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    examples = Dataset.from_list([example for step in task.steps for example in step])
    if "chosen_ids" in examples.column_names:
        with mock.patch.object(DPOTrainer, "_prepare_dataset", lambda _, dataset, *rest: dataset):
            trainer = DPOTrainer(model, args=DPOConfig(**settings), train_dataset=examples, callbacks=[Clock()])
        model.delete_adapter("ref")  # The base is the reference, and TRL is faster without a second adapter for it.
    else:
        config = SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True})
        trainer = SFTTrainer(model, config, train_dataset=examples, callbacks=[Clock()])
    trainer.train()
    trainer.save_model()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return Result(
        losses=[entry["loss"] for entry in logs],
        grad_norms=[entry["grad_norm"] for entry in logs],
        seconds=[end - start for start, end in pairwise(times)],
        peak_memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
    )


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read on import. TRL reports each trainer that is made.
    with tempfile.TemporaryDirectory() as scratch:
        result = train(Task(**json.loads(Path(sys.argv[1]).read_text())), scratch)
    Path(sys.argv[2]).write_text(json.dumps(asdict(result)))
