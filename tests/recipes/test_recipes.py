"""Each shipped recipe through the driver, on a tiny model of its architecture. Only sizes and paths change."""

import itertools
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zstandard
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.runs.checkpoints import list_checkpoints
from mixtune.spec import load_spec
from mixtune_data.batches import local_batches
from mixtune_data.store import load_held_out, load_plan
from mixtune_trainers.sizing.devices import local_devices
from tests.recipes.test_examples import EXAMPLES
from tests.support import own_model
from tests.support.local_run import LocalRun
from tests.support.models import CHATML, END_OF_TURN_ID, save_tiny_model, tiny_tokenizer
from tests.support.runs import train, write_rows
from tests.support.saved_models import edit_json, held_out_loss, mean_loss, stored

pytestmark = pytest.mark.slow

WORDS = "the sky shop apples morning green model text answer day basket colour evening three general".split()  # noqa: SIM905


def prose(number, words):
    return " ".join(random.Random(number).choices(WORDS, k=words))


def trained(recipe, output, *settings):
    return LocalRun(load_spec(recipe, settings), output).train(deliver=True)


def trained_examples(run):
    """What the workers trained on: made again from the run folder, and checked against their digests."""
    batches = list(itertools.islice(local_batches(load_plan(run.folder), run.folder), len(run.steps)))
    assert [batch.info.digest for batch in batches] == run.digests
    return [example for batch in batches for example in batch.examples]


def moved(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_frozen_experts_train_everything_dense_and_nothing_else(tmp_path):
    from datasets import Dataset

    base = save_tiny_model(tmp_path / "base", "deepseek_v4")
    texts = [prose(n, 10 + 70 * (n % 3 == 0)) for n in range(18)]
    Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "documents")
    run = trained(
        EXAMPLES / "frozen_experts.yaml",
        tmp_path / "run",
        *(f"model={base}", f"sources[0].path={tmp_path / 'documents'}", "train.max_length=96"),
        *("train.batch_tokens=160", "train.warmup=2", "checkpoints.every=1"),
        *("compute.workers=2", "compute.sequence_parallel=2"),
    )
    before = stored(base)
    frozen = {name for name in before if re.search(r"\.ffn\.(experts|gate)\.", name)}
    # The export is fp32 like the base, and the workers held bf16: compare with that.
    rounded = {name: t if name in frozen else t.bfloat16().float() for name, t in before.items()}
    changed = moved(rounded, stored(run.folder.model.local))
    assert changed.isdisjoint(frozen)
    assert all(".indexer." in name for name in before.keys() - frozen - changed)  # Its top-k has no gradient.

    def size(names):
        return sum(before[name].numel() for name in names if not name.endswith(("tid2eid", "gate.bias")))  # Buffers.

    assert (run.summary.frozen_parameters, run.summary.trainable_parameters) == (
        size(frozen),
        size(before) - size(frozen),
    )
    checkpoints = list_checkpoints(run.folder)
    assert [checkpoint.step for checkpoint in checkpoints] == [event.step for event in run.steps][-4:]
    assert not [name for name in checkpoints[-1].parameters if re.search(r"\.mlp\.(experts|gate)\.", name)]

    assert max(event.sources["documents"].examples for event in run.steps) > 2
    assert max(len(example.input_ids) for example in trained_examples(run)) == 96
    rates = [event.learning_rate for event in run.steps]
    assert rates[0] < max(rates) == pytest.approx(1e-5, rel=0.1)
    assert rates[2:] == sorted(rates[2:], reverse=True)


def test_huge_replay_mixes_by_examples_skips_a_bad_step_and_stays_ternary(tmp_path):
    base = save_tiny_model(tmp_path / "base", "bitnet", quantization_config=None)
    shutil.copy(Path(__file__).with_name("ternary_code.py"), base)
    classes = {"AutoConfig": "ternary_code.TernaryConfig", "AutoModelForCausalLM": "ternary_code.TernaryModel"}
    tilde = tiny_tokenizer().convert_tokens_to_ids("~")
    edit_json(base / "config.json", model_type="own_ternary", auto_map=classes, overflowing_token=tilde)
    rows = [{"question": f"Row {n}?", "answer": "~~~~" if n == 17 else prose(n, 3)} for n in range(45)]
    (tmp_path / "pile").mkdir()
    for shard in range(2):
        lines = (json.dumps({"text": prose(1000 * shard + n, 30), "meta": {}}) + "\n" for n in range(300))
        (tmp_path / "pile" / f"0{shard}.jsonl.zst").write_bytes(zstandard.compress("".join(lines).encode()))
    run = trained(
        EXAMPLES / "huge_replay.yaml",
        tmp_path / "run",
        *(f"model.path={base}", f"sources[0].path={write_rows(tmp_path / 'client.jsonl', rows)}"),
        *(
            f"sources[1].path={tmp_path / 'pile'}",
            "train.batch_examples=20",
            "checkpoints.every=2",
            "compute.workers=2",
        ),
    )
    assert [source.streamed for source in load_plan(run.folder).sources] == [False, True]
    mix = [(event.sources["client"].examples, event.sources["pile"].examples) for event in run.steps]
    assert mix == [(9, 11)] * 4 + [(9, 10)]  # The epoch ends with the client's last row.
    assert {event.learning_rate for event in run.steps} == {2e-6}

    texts = [(example.source, tiny_tokenizer().decode(example.input_ids)) for example in trained_examples(run)]
    expected = [f"Question: {row['question']}\nAnswer: {row['answer']}<|im_end|>" for row in rows]
    assert sorted(text for source, text in texts if source == "client") == sorted(expected)
    bad_step = next(number for number, (_, text) in enumerate(texts) if "~~~~" in text) // 20 + 1
    assert [event.step for event in run.steps if event.skipped] == [bad_step]

    before, after = stored(base), stored(run.folder.model.local)
    assert moved(before, after) == before.keys()
    assert all(tensor.isfinite().all() for tensor in after.values())
    shutil.rmtree(base)
    model = AutoModelForCausalLM.from_pretrained(run.folder.model.local, trust_remote_code=True)
    assert len(model.model.layers[0].mlp.up_proj.ternary_weight().unique()) == 3
    reported = {event.step: event.sources["pile"].loss for event in run.events("eval")}[run.summary.selected_step]
    assert held_out_loss(model, run.folder, "pile") == pytest.approx(reported, 5e-3)


LOAD_THE_EXPORT = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
rows = [torch.tensor([ids]) for ids in json.loads(sys.argv[2])]
targets = [ids.numel() - 1 for ids in rows]
loss = sum(model(ids, labels=ids).loss.item() * count for ids, count in zip(rows, targets)) / sum(targets)
stops = GenerationConfig.from_pretrained(sys.argv[1]).eos_token_id
print(json.dumps([loss, tokenizer.chat_template, stops, "mixtune" in sys.modules]))
"""


def test_chat_lora_stops_without_gain_and_delivers_the_best_adapter(tmp_path):
    base = save_tiny_model(tmp_path / "base", "mistral", eos_token_id=0)
    rows = [
        {"turns": [{"role": "user", "content": prose(n, 40)}, {"role": "assistant", "content": f"Turn {n}."}]}
        if n % 2
        else {"instruction": prose(n, 3), "response": f"Reply {n}."}
        for n in range(60)
    ]
    run = trained(
        EXAMPLES / "chat_lora.yaml",
        tmp_path / "run",
        *(f"model={base}", f"sources[0].path={write_rows(tmp_path / 'chats.jsonl', rows)}"),
        *("train.max_length=48", "train.batch_examples=6"),
    )
    losses = {event.step: event.sources["chats"].loss for event in run.events("eval")}
    assert (run.summary.stop_reason, len(losses), run.summary.steps) == ("patience", 3, 11)  # 40% of 27 steps.
    assert min(losses.values()) > 0.95 * losses[0]
    assert run.summary.selected_step == min(losses, key=losses.get)

    examples = trained_examples(run)
    assert all(example.loss_mask[1:].all() for example in examples)
    texts = [tiny_tokenizer().decode(example.input_ids) for example in examples]
    assert all(re.search(r"assistant\n(Turn|Reply) \d+\.<\|im_end\|>\n?$", text) for text in texts)
    assert {len(example.input_ids) for example, text in zip(examples, texts, strict=True) if "Turn" in text} == {48}

    adapter = stored(run.folder.model.local)
    assert {name.partition("self_attn.")[2] for name in adapter} == {
        f"{layer}_proj.lora_{matrix}.weight" for layer in "qv" for matrix in "AB"
    }
    assert all(1 in tensor.shape and tensor.any() for tensor in adapter.values())
    held_out = [example.input_ids.tolist() for example in load_held_out(run.folder)["chats"]]
    assert len(held_out) == 6
    command = [sys.executable, "-P", "-c", LOAD_THE_EXPORT, str(run.folder.model), json.dumps(held_out)]
    loss, template, stops, ours = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert loss == pytest.approx(losses[run.summary.selected_step], 5e-3 if local_devices("cpu").bf16 else 1e-5)
    assert (template, stops[0], ours) == (CHATML, END_OF_TURN_ID, False)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """The run of `own_model.yaml`, whose file has too few rows at the start."""
    folder = tmp_path_factory.mktemp("own")
    own_model.save_own_model(folder / "pretrained.pt")
    rows = [{"text": f"{n} {prose(n, 60 if n % 20 == 0 else 12)}"} for n in range(200)] + [{"text": "Too short."}]
    own_model.save_sentencepiece(folder / "tokenizer.model", [row["text"] for row in rows])
    write_rows(folder / "corpus.jsonl", rows[:150])
    paths = [f"model.weights={folder / 'pretrained.pt'}", f"model.tokenizer={folder / 'tokenizer.model'}"]
    sizes = ["train.max_length=32", "train.batch_examples=64", "train.epochs=2"]
    corpus = f"sources[0].path={folder / 'corpus.jsonl'}"
    waits = []

    def write_the_rest(news):
        waits.append(news)
        if news.startswith("Waiting"):
            write_rows(folder / "more.jsonl", rows).replace(folder / "corpus.jsonl")

    run = LocalRun(load_spec(EXAMPLES / "own_model.yaml", [*paths, *sizes, corpus]), folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        run.train(deliver=True, on_news=write_the_rest)
    assert "150" in waits[0]
    return run


def test_own_model_waits_for_its_rows_and_trains_on_overlapping_pieces(own_run):
    import sentencepiece

    folder = own_run.folder.location.local.parent
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    examples = trained_examples(own_run)
    assert len({example.origin for example in examples}) == 200
    assert sum(own_run.summary.sources["corpus"].skipped.values()) == 1

    whole = [*pieces.encode(f"0 {prose(0, 60)}"), pieces.eos_id()]
    parts = {tuple(example.input_ids.tolist()) for example in examples if example.origin.endswith(":1")}
    whole = [pieces.bos_id()] * any(part[0] == pieces.bos_id() for part in parts) + whole
    assert parts == {tuple(whole[start : start + 32]) for start in range(0, len(whole) - 16, 16)}

    epoch_ends = [next(event.step for event in own_run.steps if event.epochs >= epoch) for epoch in (1, 2)]
    assert [checkpoint.step for checkpoint in list_checkpoints(own_run.folder)] == epoch_ends
    assert 5e-6 <= own_run.steps[-1].learning_rate < 1e-5

    export = own_run.folder.model.local
    before = torch.load(folder / "pretrained.pt")["model_state"]
    assert moved(before, stored(export)) == before.keys()
    assert json.loads((export / "config.json").read_text()) == own_model.CONFIG
    text = "the green apples, 12 of them"
    assert AutoTokenizer.from_pretrained(export).encode(text, add_special_tokens=False) == pieces.encode(text)


def test_answers_only_goes_on_from_that_run_and_trains_only_solutions(ray_cluster, own_run, tmp_path):
    markers = ["### Solution:", "### Answer:"]
    rows = [{"text": f"Problem {prose(n, 4)}\n{markers[n % 2]} {prose(100 + n, 3)}"} for n in range(8)]
    run = train(  # On Ray, whose workers must be sent the module's code.
        ray_cluster,
        EXAMPLES / "answers_only.yaml",
        tmp_path / "run",
        *(
            f"model={own_run.folder}",
            f"sources[0].path={write_rows(tmp_path / 'rows.jsonl', [*rows, {'text': 'None.'}])}",
        ),
        *("train.max_length=64", "train.batch_examples=8", "train.steps=40", "compute.precision=fp32"),
    )
    assert (run.summary.stop_reason, run.summary.steps) == ("epochs", 30)
    assert sum(run.summary.sources["problems"].skipped.values()) == 1
    rates = [event.learning_rate for event in run.steps]
    assert (max(rates), rates[-1]) == (pytest.approx(3e-6, 0.02), pytest.approx(3e-7, 0.05))

    examples, tokenizer = trained_examples(run), AutoTokenizer.from_pretrained(run.folder.model.local)
    targets = {tokenizer.decode(example.input_ids[example.loss_mask]).strip() for example in examples}
    assert targets == {f"{prose(100 + n, 3)}</s>" for n in range(8)}

    earlier = own_model.build(own_model.CONFIG)
    earlier.load_state_dict(stored(own_run.folder.model.local))
    assert run.steps[0].loss == pytest.approx(mean_loss(earlier, examples[:8]), 1e-5)
    assert moved(earlier.state_dict(), stored(run.folder.model.local))
