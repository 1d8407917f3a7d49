"""The runs of the forgetting experiment: their data, their specs, and how one is trained in this process."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from mixtune.runs import base_model
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, parse_spec
from mixtune_data.prepare import prepare
from mixtune_data.streams import local_stream
from mixtune_trainers.driver.defaults import with_defaults
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.step.process import tune_process
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.state import TrainerState
from mixtune_trainers.training.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
CLIENT_ROWS, JUDGING_ROWS, REPLAY_WORDS = 24, 48, 45
_LAYOUT = Layout(1, "cpu", "fp32", 0, "none", 1024, False, False, 1)


@dataclass(frozen=True)
class Trial:
    client: str
    rate: float
    replay: float
    budget: float | None = None
    tokens: int = 10_000

    @property
    def name(self) -> str:
        return f"{self.client}-{self.rate:g}-{self.replay:g}-{self.budget or 'fixed'}-{self.tokens}"


def _lines(file: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def _maths(data: Path) -> list[str]:
    texts = (f"Question: {row['question']}\nAnswer: {row['answer']}" for row in _lines(data / "gsm8k_train.jsonl"))
    return [text for text in texts if len(text) < 280]


def _tool_calls(data: Path) -> list[str]:
    calls = {}
    for row in json.loads((data / "glaive_toolcall_en_demo.json").read_text()):
        turns = row["conversations"]
        for asked, call, result in zip(turns, turns[1:], turns[2:], strict=False):
            if (asked["from"], call["from"]) == ("human", "function_call"):
                calls[asked["value"]] = f"User: {asked['value']}\nCall: {call['value']}\nResult: {result['value']}"
    return [text for text in calls.values() if len(text) < 420]


def _web(file: Path) -> list[str]:
    words = (row["text"].split(" ") for row in _lines(file))
    return [" ".join(row[:REPLAY_WORDS]) for row in words if len(row) >= REPLAY_WORDS]


CLIENTS: dict[str, Callable[[Path], list[str]]] = {"maths": _maths, "tools": _tool_calls}


def _spec(trial: Trial, data: Path, scratch: Path) -> JobSpec:
    def written(name: str, texts: Sequence[str]) -> str:
        (scratch / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(scratch / name)

    # Under a budget every second held-out row steers. The fixed runs get the others, so all are judged alike.
    unseen = _web(data / "c4_demo.jsonl")[: 2 * JUDGING_ROWS]
    client = {"name": "client", "path": written("client.jsonl", CLIENTS[trial.client](data)), "holdout": CLIENT_ROWS}
    web = {"name": "web", "path": written("web.jsonl", _web(data / "c4_sample.jsonl")), "replay": True, "eos": False}
    web["eval_path"] = written("unseen.jsonl", unseen if trial.budget else unseen[::2])
    return parse_spec(
        {
            "model": MODEL,
            "sources": [{**client, "weight": 1 - trial.replay}, {**web, "weight": trial.replay}],
            "mix": {"forgetting_budget": trial.budget} if trial.budget else {},
            "tune": {"method": "full"},
            "train": {"tokens": trial.tokens, "batch_tokens": 300, "max_length": 192, "learning_rate": trial.rate},
            "eval": {"every": 10_000},  # Only the last step is evaluated, so no run gains by a choice of checkpoint.
        }
    )


def train(trial: Trial, data: Path) -> list[Any]:
    """All that the trainer reports. Nothing is saved."""
    messages: list[Any] = []
    with tempfile.TemporaryDirectory() as scratch:
        if not dist.is_initialized():
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
            tune_process(torch.get_num_threads())
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        folder, spec = RunFolder(Location(scratch) / "run"), _spec(trial, data, Path(scratch))
        spec = spec.model_copy(update={"model": base_model.pin(spec.model)})
        plan = prepare(spec, folder, lambda _: None, local_stream)
        assignment = Assignment(
            with_defaults(plan, ["client", "web"]), folder, _LAYOUT, plan.steps, TrainerState(), {}, ""
        )
        channel: Any = SimpleNamespace(post=messages.append, stop_requested=lambda: False)
        trainer = Trainer(assignment, Messenger(channel, 0))
        trainer.saver.save = lambda *_, **__: None  # type: ignore[method-assign]
        trainer.run()
    return messages
