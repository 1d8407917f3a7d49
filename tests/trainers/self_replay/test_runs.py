"""Self-replay in real runs, of a tiny model that has learned to answer every question in one way."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

from mixtune.spec import parse_spec
from mixtune_data.batch import Example
from mixtune_trainers.self_replay import writing
from mixtune_trainers.self_replay.languages import Languages
from mixtune_trainers.self_replay.prompts import follow_up, foreign_openings, lead
from mixtune_trainers.self_replay.replay import _EXCHANGES, SelfReplay
from mixtune_trainers.self_replay.state import HELD_OUT, HELD_OUT_IN_FORM
from mixtune_trainers.training.selection import saved_states
from tests.data.jobs import assistant, source, user, words
from tests.support.local_run import LocalRun
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import layout
from tests.trainers.step.reference import plain_log_probs

OWN_ANSWER = "There are three apples."
TRAIN = {"steps": 12, "batch_examples": 8, "learning_rate": 1e-2}


def save_chat_model(folder):
    model, tokenizer, chance = tiny_model(), tiny_tokenizer(), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(100):
        first = [user(f"{lead(step).opening} {words(chance, 2)}?"), assistant(OWN_ANSWER)]
        chats = [[user("Hello!"), assistant(_EXCHANGES["Hello!"])]] * (step % 4 == 0)
        for chat in [*chats, first + [user(follow_up(8 * step + 5)), assistant(OWN_ANSWER)] * (step % 2)]:
            ids = tokenizer.apply_chat_template(chat)["input_ids"]
            (-plain_log_probs(model, Example("", np.array(ids), np.arange(len(ids)) > 0)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return on_ranks(1, save_chat_model, tmp_path_factory.mktemp("chat"))[0]


@pytest.fixture
def start(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    rows = [{"question": f"#{n * 37}-{n}", "answer": "OK"} for n in range(60)]

    def starter(name, **settings):
        spec = {"model": str(chat_model), "sources": [source(tmp_path, rows)], "train": TRAIN, "eval": {"every": 6}}
        return LocalRun(parse_spec(spec | {"compute": {"precision": "fp32"}} | settings), tmp_path / name)

    return starter


def own_answers(run):
    return {
        file.name: file.read_bytes()
        for file in (run.folder.location / "self_replay").children()
        if "changes" not in file.name
    }


def test_by_default_the_model_learns_its_task_and_keeps_its_other_answers(start):
    kept = start("kept").train(deliver=True)
    lost = start("lost", self_replay={"share": 1e-9, "max_drift": 1}).train(deliver=True)
    off = start("off", self_replay=False).train()
    assert kept.digests == lost.digests == off.digests
    assert lost.steps[0].loss == pytest.approx(off.steps[0].loss, abs=1e-4), "the loss is the sources' alone"
    assert {event.drift for event in off.events("eval")} == {None}

    task = kept.summary.sources["rows"]
    assert task.eval_loss_after < task.eval_loss_before / 2
    assert kept.events("eval")[0].drift == 0
    assert kept.summary.self_replay.drift <= 0.1 < 0.5 < lost.summary.self_replay.drift
    assert kept.summary.scaled_back is None
    assert (kept.checkpointer.selected("best").ties_best, off.checkpointer.selected("best").ties_best) == (True, False)
    assert "self_replay: false" in kept.summary.verdict
    assert OWN_ANSWER in lost.folder.report_file.read_bytes().decode().partition('id="drift"')[2]


def test_a_step_that_was_not_evaluated_does_not_tie_with_the_best(start):
    states = saved_states(start("run").train(stop_at=7).folder)
    assert (states[6].ties_best, states[7].ties_best) == (True, False)


@pytest.fixture
def in_a_voice(tmp_path):
    rows = [{"question": f"#{n * 37}-{n}", "answer": f"Zounds! It is number {n}, good sir."} for n in range(60)]
    (tmp_path / "voice").mkdir()
    # The own answers' first gradient is only rounding. With the usual eps, Adam would make a whole step of it.
    return {"train": TRAIN | {"steps": 2, "eps": 1e-4}, "sources": [source(tmp_path / "voice", rows)]}


def test_a_voices_first_token_counts_more_in_the_gradient_and_not_in_the_reported_loss(start, in_a_voice, monkeypatch):
    weighed = start("weighed", **in_a_voice).train()
    monkeypatch.setattr("mixtune_trainers.self_replay.loss._DECIDING", 0)
    plain = start("plain", **in_a_voice).train()
    assert weighed.steps[0].loss == plain.steps[0].loss
    assert weighed.steps[0].grad_norm > 1.5 * plain.steps[0].grad_norm


def test_long_answers_get_a_smaller_share_unless_more_has_to_be_held(start, tmp_path):
    rows = [{"question": f"#{n * 37}-{n}", "answer": words(random.Random(n), 40)} for n in range(60)]
    (tmp_path / "long").mkdir()
    (keep := tmp_path / "keep.txt").write_text("Why do cats purr?")
    long, names = {"train": TRAIN | {"steps": 2}, "sources": [source(tmp_path / "long", rows)]}, iter("abcdefg")

    def norm(method="lora", **settings):
        return start(next(names), **long, tune={"method": method}, self_replay=settings).train().steps[1].grad_norm

    assert norm() == norm(share=0.1) != norm(share=0.33)
    assert norm(prompts=str(keep)) == norm(prompts=str(keep), share=0.33)
    assert norm("full") == norm("full", share=0.33)


def test_own_answers_and_a_voice_weigh_the_same_in_one_micro_batch_as_in_many(start, in_a_voice):
    joined, apart = (start(str(n), **in_a_voice).train(layout(micro_batch_tokens=n)).steps for n in (4096, 1))
    for field in ("loss", "grad_norm"):
        assert [getattr(one, field) for one in joined] == pytest.approx([getattr(one, field) for one in apart], 1e-3)


def test_own_answers_and_a_voice_weigh_the_same_with_sharded_weights_and_with_split_sequences(start, in_a_voice):
    short = in_a_voice | {"tune": {"method": "full"}}
    layouts = (layout(), layout(2, 3), layout(2, 1, sequence_parallel=2))
    alone, *others = (start(str(at), **short).train(one).steps[1].grad_norm for at, one in enumerate(layouts))
    assert others == pytest.approx([alone] * 2, 1e-3)


def test_adapters_start_from_the_same_directions_of_the_task_in_every_layout(start):
    still = {"train": TRAIN | {"steps": 1}, "tune": {"rank": 2}}  # While B is 0, A has no gradient.
    random_start = start("off", self_replay=False, **still).train().weights()
    alone, sharded = (start(str(n), **still).train(layout(n, stage)).weights() for n, stage in ((1, 0), (2, 3)))
    names = [name for name in alone if "lora_A" in name]
    assert len(names) == 14
    for name in names:
        assert not torch.allclose(alone[name], random_start[name], atol=0.01)
        torch.testing.assert_close(sharded[name], alone[name], atol=2e-3, rtol=0)


def test_own_answers_pull_on_nothing_while_the_model_is_the_base(start, monkeypatch):
    monkeypatch.setattr("mixtune_trainers.self_replay.loss._DECIDING", 0)  # That term is on the client's rows.
    settings = {"train": TRAIN | {"steps": 1}, "tune": {"method": "full"}}
    held, free = (start(str(on), self_replay=on, **settings).train().steps[0] for on in (True, False))
    assert held.grad_norm == pytest.approx(free.grad_norm, 1e-4)


def test_with_no_checkpoint_inside_the_limit_the_change_is_scaled_back(start):
    settings = {"self_replay": {"share": 1e-9}, "checkpoints": {"keep": 1}}
    run = start("run", **settings).train(deliver=True)
    summary, scaled = run.summary, run.summary.scaled_back
    assert min(event.drift for event in run.events("eval")[1:-1]) > 0.1 >= summary.self_replay.drift
    assert (summary.steps, summary.selected_step, run.events("status")[-1].reason) == (12, 13, None)
    assert scaled.loss < summary.sources["rows"].eval_loss_after < summary.sources["rows"].eval_loss_before
    assert f"{scaled.share:.0%} of the change of step {scaled.step}" in summary.verdict

    whole, delivered = run.weights(scaled.step), run.weights(13)
    for name in whole:
        torch.testing.assert_close(delivered[name], (scaled.share if "lora_B" in name else 1) * whole[name])

    longer = start("run", **settings, train=TRAIN | {"steps": 14}).train()
    assert [event.step for event in longer.events("step")][-3:] == [12, 13, 14]
    assert not any(state.scaled_back for state in saved_states(longer.folder).values())


def test_killed_while_writing_and_stopped_in_training_it_goes_on_with_the_same_batches(start, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PART_PROMPTS", 60)
    monkeypatch.setattr(writing, "PARTS_A_RANK", 1)
    (tmp_path / "keep.txt").write_text("Who are you?\n")
    settings = {"self_replay": {"prompts": str(tmp_path / "keep.txt")}}
    whole = start("whole", **settings).train()
    assert not any(b"Who are you" in file.read_bytes() for file in (tmp_path / "cache").rglob("*.json"))
    shutil.rmtree(tmp_path / "cache")
    write, log = writing.Writer._write, tmp_path / "written"

    def die_in_the_second_part(writer, numbers):
        if dist.get_rank() == 0:
            with log.open("a") as file:
                print(numbers[0], file=file)
            if log.read_text().split() == ["0", "60"]:
                os._exit(1)
        return write(writer, numbers)

    monkeypatch.setattr(writing.Writer, "_write", die_in_the_second_part)
    moved = start("moved", **settings).train(stop_at=5).train(layout(2, 2))
    assert log.read_text().split() == ["0", "60", "60", "120"]
    written = b"".join(own_answers(whole).values()).decode()
    assert "\\n\\nWhy is that?" in written, "a follow-up comes behind the exchange that it follows"
    assert own_answers(moved) == own_answers(whole)
    assert moved.digests == whole.digests
    torch.testing.assert_close(moved.weights(), whole.weights(), atol=1e-3, rtol=0)

    assert own_answers(start("next", **settings).train(stop_at=1)) == own_answers(whole)
    assert len(log.read_text().split()) == 4, "the next job on this base takes them from the cache"


def rows_of(folder, question):
    folder.mkdir()
    return [source(folder, [{"question": question.format(n), "answer": "OK"} for n in range(60)])]


def test_an_instruction_that_begins_every_row_does_not_make_the_prompts_long(start, tmp_path):
    run = start("run", sources=rows_of(tmp_path / "shared", "# " * 60 + "{}")).train(stop_at=1)
    assert run.checkpointer.latest.self_replay.form is None


def test_long_prompts_are_met_with_long_own_ones_that_are_held_out_too_and_survive_a_move(start, tmp_path):
    settings = {"sources": rows_of(tmp_path / "long", "#{0} " * 18), "train": TRAIN | {"steps": 3}}
    whole = start("whole", **settings).train()
    state = whole.checkpointer.latest.self_replay
    (part,) = (json.loads(text) for name, text in own_answers(whole).items() if f"-en-{state.form.tokens}-" in name)
    lengths = [len(tiny_tokenizer().encode(one["prompt"].replace(one["request"], ""))) for one in part]
    assert 64 < state.form.tokens == pytest.approx(np.median(lengths), rel=0.25)
    assert state.held_out == HELD_OUT + HELD_OUT_IN_FORM
    assert not list((tmp_path / "cache").rglob("*-en-*"))

    moved = start("moved", **settings).train(stop_at=1).train(layout(2, 2))
    assert (own_answers(moved), moved.digests) == (own_answers(whole), whole.digests)
    torch.testing.assert_close(moved.weights(), whole.weights(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("spoken", [True, False])
def test_the_clients_language_is_replayed_only_if_the_model_speaks_it(start, tmp_path, monkeypatch, spoken):
    if spoken:
        monkeypatch.setattr(Languages, "is_spoken", lambda *_: True)
    log, examples = tmp_path / "replayed", SelfReplay.examples

    def logged(self, state, step):
        own = examples(self, state, step)
        texts = [[tiny_tokenizer().decode(one.input_ids) for one in part] for part in (own, dict(self._pools[0]))]
        log.write_text(json.dumps(texts))
        return own

    monkeypatch.setattr(SelfReplay, "examples", logged)
    sources = rows_of(tmp_path / "de", "Wann fährt die Fähre Nummer {} zur Insel?")
    run = start("run", sources=sources).train(layout(2), stop_at=1)
    replayed, usual = json.loads(log.read_text())
    german = [one for one in replayed if any(opening in one for opening in foreign_openings()["de"])]
    german = [one for one in german if one not in usual]  # A few of the usual prompts are German too.
    assert (len(replayed), len(german)) == (8, 4 * spoken)
    warned = any("`de`, but the base model does not answer in it" in one.message for one in run.events("notice"))
    assert warned != spoken


def test_a_model_that_has_a_template_but_cannot_chat_is_not_held_to_its_answers(start, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    run = start("run", model=str(tmp_path / "base")).train(stop_at=1)
    assert run.checkpointer.latest.self_replay is None
    assert any("does not end its turns" in event.message for event in run.events("notice"))
