"""A downloaded model's loss on the answers in a file. Run as a script, it has nothing of mixtune's imported."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def held_out_loss(folder, rows_file):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    losses = []
    for row in map(json.loads, Path(rows_file).read_text().splitlines()):
        chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template(chat, tokenize=False).rstrip("\n")
        first_target = len(tokenizer.encode(prompt, add_special_tokens=False))
        ids = torch.tensor(tokenizer.encode(whole, add_special_tokens=False))
        logits = model(ids[None]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits[first_target - 1 : -1], ids[first_target:], reduction="none")
    return torch.stack(losses).mean().item()


if __name__ == "__main__":
    print(held_out_loss(*sys.argv[1:]))
