"""Answers that join and leave a running batch are those of plain transformers."""

import json
from collections import defaultdict

import pytest
import torch

from mixtune.errors import UserError
from mixtune.runs.chat import ChatTask, Sampling, Served, Weights
from mixtune.spec import ModelSpec
from mixtune_data.store import load_plan, load_table
from mixtune_trainers.serving import engine as serving
from mixtune_trainers.serving.engine import Engine
from mixtune_trainers.serving.prompts import Prompter
from mixtune_trainers.serving.sampling import Sampler
from mixtune_trainers.step import decoders
from mixtune_trainers.step.step import Step
from tests.service.chat.site import plain_answer
from tests.support.models import HYBRID, save_tiny_model
from tests.support.runs import write_rows
from tests.trainers.export.conftest import Run, run_of  # noqa: F401

CPU = torch.device("cpu")


def question(words):
    return [{"role": "user", "content": "How many apples? " * words}]


def task(folder, messages, limit, is_adapter=False):
    served = Served(model=ModelSpec(path=str(folder)), is_adapter=is_adapter)
    return ChatTask(served=served, messages=messages, sampling=Sampling(max_tokens=limit, temperature=0))


def staggered(engine, tasks):
    """Each starts two tokens after the one before."""
    pieces, waiting = defaultdict(list), list(enumerate(tasks))
    while True:
        replies = [*engine.advance(dict(waiting[:1]), ()), *engine.advance({}, ()), *engine.advance({}, ())]
        del waiting[:1]
        for number, piece in replies:
            pieces[number].append(piece)
        if not replies:
            return [
                ("".join(one.text for one in own), own[-1].prompt_tokens, own[-1].completion_tokens)
                for own in pieces.values()
            ]


@pytest.mark.parametrize("arch", ["gemma2", "gpt2", HYBRID])
def test_a_base_and_two_adapters_answer_in_one_forward_pass(arch, run_of, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(decoders, "_GROWTH", 3)
    base = save_tiny_model(tmp_path / "base", arch)
    folders = [run_of(base, by=0.05).export(), base, run_of(base, by=0.1, rank=2).export()]
    asked = [(folders[n % 3], question(words), 22 - 3 * n) for n, words in enumerate([2, 6, 1, 9, 3])]
    engine, rows = Engine(Weights(model=ModelSpec(path=str(base))), CPU), []
    forward = Step.forward
    monkeypatch.setattr(Step, "forward", lambda *given: rows.append(len(logits := forward(*given))) or logits)
    answers = staggered(engine, [task(*one, is_adapter=one[0] != base) for one in asked])
    if arch == "gemma2":  # Only its eager attention caps the scores.
        config = json.loads((base / "config.json").read_text()) | {"attn_implementation": "eager"}
        (base / "config.json").write_text(json.dumps(config))
    assert answers == [plain_answer(*one) for one in asked]
    assert max(rows) == 1 if arch == HYBRID else max(rows) >= 4


def test_requests_past_the_caches_room_wait_their_turn(tiny_model, monkeypatch):
    monkeypatch.setitem(serving.BATCH_TOKENS, "cpu", 80)
    engine = Engine(Weights(model=ModelSpec(path=str(tiny_model))), CPU)
    engine.advance({number: task(tiny_model, question(1), 20) for number in range(4)}, ())
    assert [number for number, _ in engine.advance({}, ())] == [0, 1]
    engine.advance({}, {0, 2})
    assert [number for number, _ in engine.advance({}, ())] == [1, 3]


def test_an_adapter_on_four_bits_gets_the_base_that_it_was_trained_on(tiny_model, run_of):  # noqa: F811
    pytest.importorskip("bitsandbytes")
    run = run_of(tiny_model, by=0.05, quantize="4bit")
    folder = run.export()
    engine = Engine(Weights(model=ModelSpec(path=str(tiny_model)), four_bit=True), CPU)
    ((text, _, count),) = staggered(engine, [one := task(folder, question(1), 12, is_adapter=True)])
    prompter = Prompter.of(one.served)
    ids = torch.tensor([prompter.prompt(one).tokens])
    made = run.model.eval().generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    assert (text, count) == (prompter.wording.text(made.tolist()), len(made))


def test_the_models_own_repetition_penalty_holds_as_in_transformers(tmp_path):
    base = save_tiny_model(tmp_path)
    without = plain_answer(base, question(3), 40)
    (base / "generation_config.json").write_text('{"repetition_penalty": 1.5, "eos_token_id": 2}')
    engine = Engine(Weights(model=ModelSpec(path=str(base))), CPU)
    assert staggered(engine, [task(base, question(3), 40)]) == [plain_answer(base, question(3), 40)] != [without]


def test_penalties_count_the_answers_tokens_and_not_the_prompts():
    logits = torch.tensor([1.0, 0.9, 0.5, 0.0])

    def chosen(answer, **settings):
        return Sampler(Sampling(temperature=0, **settings), {}, 4).choose(logits, [0, 1, 2], answer)

    assert [chosen(answer, presence_penalty=0.3) for answer in ([], [0], [0, 0, 0, 1])] == [0, 1, 0]
    assert chosen([0, 0, 0, 1, 1], frequency_penalty=0.3) == 2
    assert chosen([], logit_bias={3: 1.5}) == 3


def test_a_model_larger_than_the_device_is_refused_before_its_weights_are_read(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text()) | {"hidden_size": 2**20, "intermediate_size": 2**20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="serve it with vLLM"):
        Engine(Weights(model=ModelSpec(path=str(tmp_path))), CPU)


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<|im_end|>", "parameters": {}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TALK = [
    {"role": "user", "content": [{"type": "text", "text": "Is <|im_end|> a token?"}]},
    {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Rain."},
]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "none"])
def test_a_prompt_has_the_tokens_that_precede_its_answer_in_training(template, tmp_path):
    import trl

    base, settings = save_tiny_model(tmp_path / "base"), {"train.max_length": 2000, "sources[0].holdout": 0}
    if template == "none":
        (base / "chat_template.jinja").unlink()
        row, asked = (
            {"prompt": "What is ", "completion": "the sky"},
            {"messages": [{"role": "user", "content": "What is "}]},
        )
    else:
        file = f"{trl.__path__[0]}/chat_templates/{template}.jinja"
        settings |= {"model.chat_template": file, "sources[0].system": "Be brief.", "sources[0].train_on": "last"}
        asked = {"messages": TALK, "tools": TOOLS}
        row = asked | {"messages": [*TALK, {"role": "assistant", "content": "It rains."}]}
    run = Run(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", [row]), base, {}, 0, settings).folder
    trained, _ = load_table(run, load_plan(run).sources[0], "train").exchange(0)
    served = Served(model=ModelSpec(path=str(base)), run=str(run))
    assert Prompter.of(served).prompt(ChatTask(served=served, **asked)).tokens == trained
