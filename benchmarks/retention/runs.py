"""Trains one model, and asks it with plain transformers. A result that is in the folder is not made again."""

import json
import shutil
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peer import run_python
from benchmarks.plain_answers import plain_answers
from benchmarks.retention.tasks import Row, Task, general_questions

ANSWER_TOKENS, BATCH = 32, 128


@dataclass(frozen=True)
class Result:
    score: float
    """The share of the task's test rows that are right, or minus their loss."""
    answers: list[str]
    """To the task's `others`."""
    seconds: float
    """Of the whole command that trained."""


class Runs:
    """Of one base model on one task."""

    def __init__(self, model: str, task: Task, folder: Path) -> None:
        self._model, self.task, self._folder = model, task, folder.resolve()
        folder.mkdir(parents=True, exist_ok=True)
        self._rows = self._folder / "rows.jsonl"
        self._rows.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a, _ in task.train))

    def base(self) -> Result:
        return self._stored("base") or self._measure("base", self._model, 0)

    def rounded_answers(self) -> list[str]:
        """What near ties alone cost: the base's weights, computed in bf16. All tasks share these."""
        if not (file := self._folder.parent / "bf16.json").exists():
            answers = self._ask(_loaded(self._model, torch.bfloat16), general_questions(), ANSWER_TOKENS)
            file.write_text(json.dumps(answers, indent=1))
        return json.loads(file.read_text())

    def mixtune(self, seed: int, *, self_replay: bool) -> Result:
        """With an empty cache of own answers."""
        if stored := self._stored(name := f"mixtune-{'default' if self_replay else 'off'}-{seed}"):
            return stored
        spec: dict[str, Any] = {"model": self._model, "sources": [{"path": str(self._rows)}], "seed": seed}
        file, run = self._folder / f"{name}.spec.json", self._emptied(name)
        file.write_text(json.dumps(spec if self_replay else spec | {"self_replay": False}))
        with mock.patch.dict("os.environ", HF_HOME=str(self._emptied(f"{name}.cache")), HF_HUB_CACHE=HF_HUB_CACHE):
            seconds = run_python(["-m", "mixtune", "train", str(file), "--output", str(run)])
        return self._measure(name, str(run / "model"), seconds)

    def trl(self, seed: int, rate: float) -> Result:
        if stored := self._stored(name := f"trl-{rate:g}-{seed}"):
            return stored
        run = self._emptied(name)
        arguments = (self._model, self._rows, run, seed, rate)
        seconds = run_python(["-m", "benchmarks.retention.trl_run", *map(str, arguments)])
        result = self._measure(name, str(run), seconds)
        shutil.rmtree(run)
        return result

    def _emptied(self, name: str) -> Path:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        return self._folder / name

    def _stored(self, name: str) -> Result | None:
        file = self._folder / f"{name}.json"
        return Result(**json.loads(file.read_text())) if file.exists() else None

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._model)

    def _ask(self, model: Any, rows: list[Row], tokens: int) -> list[str]:
        return plain_answers(model, self._tokenizer, [row.question for row in rows], [tokens] * len(rows), BATCH)

    def _measure(self, name: str, place: str, seconds: float) -> Result:
        model, test = _loaded(place, torch.float32), self.task.test
        if test[0].right:
            room = max(len(self._tokenizer.encode(row.answer)) for row in test) + 2
            score = sum(map(Row.is_right, test, self._ask(model, test, room))) / len(test)
        else:
            score = -_loss(model, self._tokenizer, test)
        result = Result(score, self._ask(model, self.task.others, ANSWER_TOKENS), seconds)
        (self._folder / f"{name}.json").write_text(json.dumps(asdict(result), indent=1))
        del model
        torch.cuda.empty_cache()  # Other runs may share the GPU.
        return result


def _loaded(place: str, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(place, dtype=dtype).to("cuda" if torch.cuda.is_available() else "cpu")


@torch.inference_mode()
def _loss(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    """The mean over the answers' tokens."""
    total = count = 0
    for row in rows:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row.question}], add_generation_prompt=True)
        answer = tokenizer.encode(row.answer, add_special_tokens=False)
        ids = torch.tensor([prompt["input_ids"] + answer], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(answer)).logits[0].float()
        total += float(torch.nn.functional.cross_entropy(logits, ids[0, -len(answer) :], reduction="sum"))
        count += len(answer)
    return total / count
