"""What the step must equal: plain transformers, one example at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from mixtune_data.batch import Example
from mixtune_trainers.step.step import MicroBatch
from tests.support.models import VOCAB_SIZE


def example(length, targets, *, seed, beginning=()):
    ids = np.random.default_rng(seed).integers(3, VOCAB_SIZE - 3, length, dtype=np.int32)
    ids[: len(beginning)] = beginning
    return Example("", ids, np.isin(np.arange(length), targets))


def examples():
    """With 1, 3, 20 and 60 targets. Two share a system prompt, and one has two answers and an untrained end."""
    system = np.arange(10, 22)
    return [
        example(5, [4], seed=1),
        example(21, [18, 19, 20], seed=2, beginning=system),
        example(44, [*range(8, 18), *range(30, 40)], seed=3, beginning=system),
        example(75, range(15, 75), seed=4),
    ]


def with_lora(model, **settings):
    """B starts random and not at zero, where A would have no gradient to compare."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    model = get_peft_model(model, LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def gradients(model):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}


def _targets(batch):
    return sum(int(one.loss_mask.sum()) for one in batch)


def plain_log_probs(model, one):
    ids, mask = torch.from_numpy(one.input_ids).long(), torch.from_numpy(one.loss_mask)
    return -F.cross_entropy(model(ids[None])[0][0].float()[:-1][mask[1:]], ids[mask], reduction="none")


def plain_results(model, batch):
    """Each example's summed loss, and the gradient of the mean over all targets."""
    losses = []
    for one in batch:
        losses.append(-plain_log_probs(model, one).sum())
        (losses[-1] / _targets(batch)).backward()
    return torch.stack(losses).detach(), gradients(model)


def example_losses(output, batch):
    return torch.tensor([-own.sum() for own in output.log_probs.detach().split([one.loss_tokens for one in batch])])


def step_results(step, *micro_batches):
    total = sum(map(_targets, micro_batches))
    losses = []
    for micro_batch in micro_batches:
        output = step(MicroBatch(micro_batch, summed=True))
        ((output.balancing - output.log_probs.sum()) / total).backward()
        losses.append(example_losses(output, micro_batch))
    return torch.cat(losses), gradients(step.model)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    assert any(gradient.abs().max() > 1e-3 for gradient in expected[1].values())
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-5)


def relative_error(found, expected):
    found, expected = (torch.cat([g.flatten().float() for g in side.values()]) for side in (found, expected))
    return float((found - expected).norm() / expected.norm())
