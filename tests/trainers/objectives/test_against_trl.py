"""DPO's and KTO's losses and gradients equal TRL's, once the model has moved away from its reference."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from mixtune_data.balance import balance
from mixtune_data.batch import Counts, Example
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.objectives.dpo import Dpo
from mixtune_trainers.objectives.kto import Kto
from mixtune_trainers.objectives.sft import CrossEntropy
from mixtune_trainers.step.generation import Request
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.loss import StepLoss
from mixtune_trainers.training.scoring import Scorer, flat
from tests.support import training
from tests.support.models import HYBRID, VOCAB_SIZE, tiny_model, tiny_tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import KEEPS_GRADIENT, checkpoint_of, job, layout, save, with_random_adapters
from tests.trainers.engine.conftest import model_folder  # noqa: F401
from tests.trainers.step.reference import gradients, plain_log_probs

BETA = 0.2
RANDOM = np.random.default_rng(0)


def tokens(count):
    return RANDOM.integers(3, 40, count).tolist()


def branched(prompt, *answers, good=True):
    ids, mask, branches = prompt[:-1], [False] * (len(prompt) - 1), []
    for answer in answers:
        branches.append(len(ids))
        ids, mask = [*ids, prompt[-1], *answer], [*mask, False, *[True] * len(answer)]
    return Example("client", np.array(ids, np.int32), np.array(mask), "", tuple(branches), good)


PAIRS = [
    (tokens(prompt), tokens(chosen), tokens(rejected))
    for prompt, chosen, rejected in [(20, 5, 9), (3, 12, 1), (11, 4, 4)]
]
# TRL gives each prompt the answer of the row before it, and mixtune orders the rows by their digests.
MARKED = sorted(
    [(tokens(12 - 2 * n), tokens(2 + 3 * n), n in (0, 1, 4)) for n in range(5)],
    key=lambda row: branched(row[0], row[1], good=row[2]).digest,
)
BATCHES = {
    "dpo": [branched(*pair) for pair in PAIRS],
    "kto": [branched(prompt, answer, good=good) for prompt, answer, good in MARKED],
}
OBJECTIVES = {"dpo": Dpo(BETA), "kto": Kto(BETA, good_share=0.6, max_length=1024)}


def moved_model(method, arch="llama"):
    """A step towards the rows' tokens makes any of their answers likelier, so that KTO's baseline is above 0."""
    model = tiny_model(arch, **({"router_aux_loss_coef": 0.0} if arch == HYBRID else {}))
    if method == "lora":
        model = with_random_adapters(model)
        for name, parameter in model.named_parameters():
            parameter.data *= 0.1 if "lora_B" in name else 1
    plain_log_probs(model, branched([3], np.tile(np.arange(3, 40), 3).tolist())).mean().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data += 0.3 * parameter.grad
    model.zero_grad()
    return model


@functools.cache
def of_trl(objective, method, folder):
    import trl
    from datasets import Dataset

    model = moved_model(method)
    settings = {"output_dir": folder, "beta": BETA, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    common = {"ref_model": tiny_model() if method == "full" else None, "processing_class": tiny_tokenizer()}
    if objective == "dpo":
        unused = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=unused, **common)
        rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), pair, strict=True)) for pair in PAIRS]
    else:
        unused = Dataset.from_list([{"prompt": "a", "completion": "b", "label": good} for good in (True, False)])
        config = trl.KTOConfig(**settings, desirable_weight=5 / 6, undesirable_weight=5 / 4)
        trainer = trl.KTOTrainer(model, args=config, train_dataset=unused, **common)
        rows = [
            {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": MARKED[row - 1][1], "label": good}
            for row, (prompt, answer, good) in enumerate(MARKED)
        ]
    if method == "lora" and "ref" in model.peft_config:  # TRL would take the adapter as it came for the reference.
        model.delete_adapter("ref")
    loss = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    loss.backward()
    assert objective == "dpo" or trainer._metrics["train"]["kl"][0] > 0.1
    return loss.item(), gradients(model)


def of_mixtune(base, model, objectives, batch, method, where, folder):
    """The step's loss, its gradient, and the reference's log-probabilities."""
    start, spec = checkpoint_of(model, folder / "start"), job(base, tune={"method": method}, **KEEPS_GRADIENT)
    where = replace(where, reference="adapter" if method == "lora" else "copy", micro_batch_tokens=40)
    sources = {name: Counts.of(one for one in batch if one.source == name) for name in objectives}

    def on_each_rank():
        engine = Engine(spec, where)
        engine.restore(start.location, start.manifest)
        scorer = Scorer(engine, Ranks(), where, lambda: None)
        mine = balance(batch, where.data_ranks, where.micro_batch_tokens)[engine.data_rank]
        for step in (1, 2):  # The second would show anything that the first left behind.
            loss = StepLoss(objectives, sources, mine, scorer)
            log_probs = engine.train_step(step, mine, loss, 0).log_probs
            measured = loss.measured(dict(zip(flat(mine), log_probs, strict=True)))
        losses = sum(values["loss"] for values in measured.values()) / where.sequence_parallel
        return losses, save(engine, folder / "end"), scorer.log_probs(batch, reference=True)

    losses, (checkpoint, *_), (reference, *_) = zip(*on_ranks(where.workers, on_each_rank), strict=True)
    return sum(losses), checkpoint.tensors("exp_avg"), reference


def assert_close(found, expected):
    assert max(gradient.abs().max() for gradient in expected.values()) > 0.01
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("where", [layout(), layout(2, 3)], ids=["one rank", "two with ZeRO-3"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_loss_and_gradient_equal_trls(model_folder, tmp_path, objective, method, where):  # noqa: F811
    batch, objectives = BATCHES[objective], {"client": OBJECTIVES[objective]}
    loss, found, reference = of_mixtune(model_folder(), moved_model(method), objectives, batch, method, where, tmp_path)
    expected_loss, expected = of_trl(objective, method, str(model_folder() / "trl"))
    assert loss / len(batch) == pytest.approx(expected_loss, abs=1e-5)
    assert_close(found, expected)

    base = [torch.cat([plain_log_probs(tiny_model(), one) for one in example.sequences()]) for example in batch]
    torch.testing.assert_close(reference, base, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("arch", "where"),
    [("llama", layout(2, 2)), ("llama", layout(2, 1, sequence_parallel=2)), (HYBRID, layout(2, 3))],
    ids=["ZeRO-2", "split sequences", "a model that cannot pack"],
)
def test_one_batch_holds_several_objectives_each_at_its_share_of_the_targets(model_folder, tmp_path, arch, where):  # noqa: F811
    chats = [replace(one, source="chats") for one in training.examples((9, 4), (20, 15), (12, 11))]
    config = {"router_aux_loss_coef": 0.0} if arch == HYBRID else {}
    model, base = moved_model("full", arch), tiny_model(arch, **config)
    objectives = {"client": OBJECTIVES["dpo"], "chats": CrossEntropy()}
    batch = [*BATCHES["dpo"], *chats]
    _, found, _ = of_mixtune(
        model_folder(arch, **config), copy.deepcopy(model), objectives, batch, "full", where, tmp_path
    )

    for pair in BATCHES["dpo"]:
        chosen, rejected = (
            (plain_log_probs(model, one) - plain_log_probs(base, one)).sum() for one in pair.sequences()
        )
        (torch.nn.functional.softplus(BETA * (rejected - chosen)) / 3 * 35 / 65).backward()
    (-torch.cat([plain_log_probs(model, one) for one in chats]).mean() * 30 / 65).backward()
    assert_close(found, gradients(model))


@pytest.mark.parametrize(("method", "zero_stage"), [("lora", 1), ("full", 2), ("lora", 3), ("full", 3)])
def test_the_model_and_its_reference_generate_on_ranks_with_unequal_work(model_folder, tmp_path, method, zero_stage):  # noqa: F811
    model, where = (
        moved_model(method).eval(),
        layout(2, zero_stage, reference="adapter" if method == "lora" else "copy"),
    )
    start, spec = checkpoint_of(model, tmp_path), job(model_folder(), tune={"method": method})
    requests = [Request(prompt, 3 + len(prompt) % 7) for prompt, _, _ in PAIRS]

    def on_each_rank():
        engine = Engine(spec, where)
        engine.restore(start.location, start.manifest)
        mine = requests[: 3 * (engine.data_rank == 0)]
        answers = [engine.generate(mine, (), VOCAB_SIZE, reference=reference) for reference in (False, True)]
        assert not training.train_step(engine, 1, training.examples((9, 4), (20, 15))).skipped
        return [[[one.token for one in answer] for answer in side] for side in answers]

    def plain(model, one):
        ids = model.generate(
            input_ids=torch.tensor([one.prompt]), max_new_tokens=one.max_tokens, eos_token_id=[VOCAB_SIZE]
        )
        return ids[0, len(one.prompt) :].tolist()

    tuned, base = ([plain(own, one) for one in requests] for own in (model, tiny_model()))
    assert tuned != base
    assert on_ranks(2, on_each_rank) == [[tuned, base], [[], []]]
