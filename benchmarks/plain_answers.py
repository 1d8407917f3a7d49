"""Greedy answers from plain transformers, as a careful user would batch them."""

from collections.abc import Sequence
from typing import Any

import torch


@torch.inference_mode()
def plain_answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], limits: Sequence[int], batch_size: int
) -> list[str]:
    """Prompts of like length go together, so that little is padding."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = [len(ids) for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
    order, answers = sorted(range(len(texts)), key=lengths.__getitem__), {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        settings = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
        inputs = tokenizer([texts[index] for index in batch], **settings).to(model.device)
        made = model.generate(**inputs, do_sample=False, max_new_tokens=max(limits[index] for index in batch))
        for index, tokens in zip(batch, made[:, inputs["input_ids"].shape[1] :], strict=True):
            answers[index] = tokenizer.decode(tokens[: limits[index]], skip_special_tokens=True)
    return [answers[index] for index in range(len(texts))]
