"""A tiny model that knows some general text, and a job that would make it forget."""

import random

import torch

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.runs import write_rows, write_spec

_WORDS = ["river", "stone", "lamp", "seven", "under", "bright", "carry", "north", "paper", "slow", "tree"]


def documents(count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(_WORDS, k=8)) for _ in range(count)]


def save_knowing_model(folder):
    model, tokenizer = tiny_model("llama").train(), tiny_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(60):
        ids = torch.tensor([row[:24] for row in tokenizer(documents(8, seed=step + 1))["input_ids"]])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def budget_spec(folder, model):
    questions = [{"question": f"What is {n} + {n % 7}?", "answer": f"It is {n + n % 7}."} for n in range(60)]
    texts = [{"text": text} for text in documents(200, seed=0)]
    client = {"name": "client", "path": write_rows(folder / "client.jsonl", questions), "weight": 0.8, "holdout": 8}
    general = {"name": "general", "path": write_rows(folder / "general.jsonl", texts), "weight": 0.2, "holdout": 40}
    return write_spec(
        folder / "job.json",
        model=model,
        sources=[client, {**general, "replay": True, "eos": False}],
        mix={"forgetting_budget": 0.05, "unit": "tokens"},
        tune={"method": "full"},
        train={
            "steps": 24,
            "batch_tokens": 250,
            "max_length": 64,
            "learning_rate": 1e-2,
            "warmup": 0.25,
            "betas": [0.9, 0.999],  # With less momentum it forgets too little to need a budget.
        },
        compute={"precision": "fp32"},
    )


def decisions(events):
    """A redone decision's later event replaces the earlier."""
    taken = {event.measured_step: event for event in events if event.measured_step}
    return [taken[step].model_copy(update={"seq": 0, "time": 0}) for step in sorted(taken)]
