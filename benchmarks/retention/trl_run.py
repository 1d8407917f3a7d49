"""TRL's SFTTrainer with its own defaults, which tune every weight, on a file of questions and answers.

python -m benchmarks.retention.trl_run MODEL ROWS.jsonl OUTPUT SEED RATE
"""

import json
import os
import sys
from pathlib import Path


def train(model: str, rows: str, output: str, seed: str, rate: str) -> None:
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from mixtune_trainers.sizing.devices import local_devices

    chats = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, Path(rows).read_bytes().splitlines())
    ]
    on_gpu = torch.cuda.is_available()
    speed = {"use_cpu": not on_gpu, "bf16": on_gpu or local_devices("cpu").bf16, "gradient_checkpointing": False}
    config = SFTConfig(output, learning_rate=float(rate), seed=int(seed), save_strategy="no", report_to=[], **speed)
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(chats))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read on import. TRL reports each trainer that is made.
    train(*sys.argv[1:])
