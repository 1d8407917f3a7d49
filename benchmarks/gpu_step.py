"""The tuned step beside plain transformers on one GPU: first their gradients, then their speed.

    python -m benchmarks.gpu_step            # Llama 3 8B's shape, random weights, LoRA, 32 sequences of 4,096 a step
    python -m benchmarks.gpu_step --small    # the same procedure in seconds, also without a GPU

Run it from a checkout. It needs torch, transformers and peft, and neither Ray nor DeepSpeed.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from mixtune_data.batch import Example
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.step import MicroBatch

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
SMALL = LLAMA_3_8B | {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1}

SummedLoss = Callable[[Sequence[Example]], Tensor]


def random_model(shape: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device:
        base = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=dtype)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero, A would get no gradient.
            nn.init.normal_(parameter, std=0.01)
    return model.train()


def random_examples(lengths: Sequence[int], vocabulary: int) -> list[Example]:
    generator = np.random.default_rng(0)
    return [Example("", generator.integers(vocabulary, size=n, dtype=np.int32), np.arange(n) > 0) for n in lengths]


def plain_loss(model: Any, device: torch.device, dtype: torch.dtype, examples: Sequence[Example]) -> Tensor:
    losses = []
    for example in examples:
        ids = torch.from_numpy(example.input_ids).long().to(device)[None]
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss * (ids.numel() - 1))
    return torch.stack(losses).sum()


def tuned_loss(model: nn.Module, device: torch.device, dtype: torch.dtype, compile: bool) -> SummedLoss:
    step = build_step(model, dtype=dtype, compile=compile)
    for notice in step.notices:
        print(notice)
    return lambda examples: -step(MicroBatch(examples, summed=True)).log_probs.sum()


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradient(model: nn.Module, loss: Tensor) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained(model))])


def gradients_agree(shape: dict[str, Any], device: torch.device, dtype: torch.dtype, variants: dict[str, bool]) -> bool:
    """On two layers, against fp32. The tuned step may be twice as far from it as plain transformers is in `dtype`."""
    model = random_model(shape | {"num_hidden_layers": 2}, device, dtype)
    examples = random_examples([301, 17, 190], shape["vocab_size"])
    examples[2].input_ids[:40] = examples[0].input_ids[:40]
    exact = copy.deepcopy(model).float()
    expected = gradient(exact, plain_loss(exact, device, torch.float32, examples))
    found = {"plain": gradient(model, plain_loss(model, device, dtype, examples))}
    for name, compile in variants.items():
        tuned = copy.deepcopy(model)
        found[name] = gradient(tuned, tuned_loss(tuned, device, dtype, compile)(examples))
    errors = {name: float((one - expected).norm() / expected.norm()) for name, one in found.items()}
    print("Relative error of the gradient:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    return all(error <= 2 * errors["plain"] + 1e-5 for error in errors.values())


def tokens_per_second(model: nn.Module, loss: SummedLoss, examples: list[Example], steps: int) -> float:
    """The median over whole optimizer steps, after one that warms up."""
    parameters = trained(model)
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    targets = sum(int(example.loss_mask.sum()) for example in examples)
    seconds = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        for example in examples:
            (loss([example]) / targets).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if parameters[0].is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return sum(len(example.input_ids) for example in examples) / statistics.median(seconds[1:])


def report(name: str, compile: bool | None, shape: dict[str, Any], examples: list[Example], steps: int) -> None:
    """`compile` is None for plain transformers."""
    device, dtype = hardware()
    model = random_model(shape, device, dtype)
    loss = partial(plain_loss, model, device, dtype) if compile is None else tuned_loss(model, device, dtype, compile)
    try:
        speed = tokens_per_second(model, loss, examples, steps)
    except torch.OutOfMemoryError:
        if compile is not None:
            raise
        name += ", which fits only with activation checkpointing"
        speed = None
    if speed is None:  # Outside the handler, whose traceback holds the activations.
        model.zero_grad()
        model.activation_checkpointing_enable()
        speed = tokens_per_second(model, loss, examples, steps)
    memory = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at most" if device.type == "cuda" else ""
    print(f"{name}: {speed:,.0f} tokens a second{memory}")


def hardware() -> tuple[torch.device, torch.dtype]:
    return (torch.device("cuda"), torch.bfloat16) if torch.cuda.is_available() else (torch.device("cpu"), torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="two narrow layers, 4 sequences of 256 a step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps (3)")
    parser.add_argument("--no-compile", action="store_true", help="leave out the variant with compiled kernels")
    options = parser.parse_args()
    device, dtype = hardware()
    if device.type == "cpu" and not options.small:
        parser.error("there is no GPU here; add --small")
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, {dtype}, torch {torch.__version__}")
    shape: dict[str, Any] = SMALL if options.small else LLAMA_3_8B
    variants = {"tuned": False} | ({} if options.no_compile else {"tuned and compiled": True})
    if not gradients_agree(shape, device, dtype, variants):
        sys.exit("The tuned step's gradient is wrong.")
    examples = random_examples([256] * 4 if options.small else [4096] * 32, shape["vocab_size"])
    for name, compile in {"plain": None, **variants}.items():
        gc.collect()  # The last model's layers and their fused functions refer to each other.
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        report(name, compile, shape, examples, options.steps)


if __name__ == "__main__":
    main()
