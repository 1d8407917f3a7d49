"""The prompts, the size and the drift of self-replay, its settings, and the defaults for a few rows."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from mixtune.errors import UserError
from mixtune.spec import SelfReplaySpec, parse_spec
from mixtune_data.batch import Example
from mixtune_data.self_replay import own_prompts, settings_for
from mixtune_trainers.driver.defaults import with_defaults
from mixtune_trainers.self_replay.drift import change, drift_of
from mixtune_trainers.self_replay.loss import Openings, WithFirstTokens, WithOwnAnswers, deciding_tokens, held
from mixtune_trainers.self_replay.prompts import Lead, belongs_to_task, everyday, finished, follow_up, lead
from mixtune_trainers.self_replay.samples import sample
from mixtune_trainers.self_replay.share import share_for
from mixtune_trainers.self_replay.state import HELD_OUT, SelfReplayState
from mixtune_trainers.self_replay.writing import OwnAnswer
from mixtune_trainers.step.step import StepOutput
from tests.data.jobs import Run, documents, questions, source


def spec_with(**settings):
    return parse_spec({"model": "base", "sources": [{"path": "rows.jsonl"}]} | settings)


@pytest.mark.parametrize(
    ("opening", "continuation", "prompt"),
    [
        ("Why do", " cats purr? And dogs", "Why do cats purr?"),
        ("Why do", " cats purr\nAnswer:", "Why do cats purr?"),
        ("Name a", " river. Then a lake.", "Name a river."),
        ("Calculate", " 2.5 + 1", "Calculate 2.5 + 1."),
        ("Hello", "", "Hello."),
        ("Translate into French:", "\n\nIt rains.\nIl pleut.", "Translate into French: It rains."),
    ],
)
def test_a_prompt_is_the_first_sentence_that_the_model_writes(opening, continuation, prompt):
    assert finished(Lead(opening, ""), continuation) == prompt


@pytest.mark.parametrize(
    ("continuation", "prompt"),
    [
        (" capital of Peru, and how old is it?", "What is the capital of Peru?"),
        (" best tea for a cold?", "What is the best tea?"),
        (" tallest tower? And in which town?", "What is the tallest tower?"),
        (" photosynthesis formula", "What is the photosynthesis formula?"),
        (" temperature in Oslo?", "What is the temperature in Oslo?"),
        ("", "What is the?"),
    ],
)
def test_a_short_question_ends_with_its_first_clause_after_two_words(continuation, prompt):
    assert finished(Lead("What is the", "", short=True), continuation) == prompt


def test_the_usual_prompts_begin_in_a_hundred_ways_and_three_in_eight_are_short_questions():
    leads = [lead(number) for number in range(HELD_OUT, 384) if not follow_up(number)]
    assert len({one.opening for one in leads}) >= 99
    assert [one.opening.startswith(("Wh", "How")) for one in leads if one.short] == [True] * 120
    assert any(one.with_tools and "weather" in one.opening for one in leads)
    assert len({one.topic for one in leads}) > 20


def test_prompts_of_the_clients_task_are_left_out_and_those_that_only_share_its_form_stay():
    task = [f"What happened to my {thing} payment?" for thing in ("card", "card", "cash", "rent", "card", "loan")]
    general = [f"What happened in {year} in Rome?" for year in range(1900, 1930)]
    assert belongs_to_task(["Why was my card payment declined?", *general], task) == [True] + [False] * 30


def test_a_sample_goes_past_a_long_system_prompt_and_takes_only_the_beginning_of_a_long_row():
    rows = [np.r_[np.zeros(1000), np.full(5000, n + 1)].astype(np.int32) for n in range(50)]
    taken = sample([Example("", ids, ids > 0) for ids in rows], 1024, shared_cost=0.05)
    assert [one.tokens for one in taken] == [1256] * 4


@pytest.mark.parametrize(
    ("now", "pulled"),
    [([0.5, 0.3, 0.1], False), ([0.5, 0.1, 0.3], True), ([0.25, 0.15, 0.05], True), ([0.75, 0.15, 0.05], True)],
    ids=["the base", "the runners-up change places", "half goes to other tokens", "the answer is likelier"],
)
def test_own_answers_pull_back_on_any_change_of_the_likeliest_tokens(now, pulled):
    assert (own_loss([], now) > 1e-4) == pulled


def test_the_runners_up_of_a_nearly_certain_token_are_held_too():
    assert own_loss([], [0.998, 1e-6, 1e-4], base=(0.998, 1e-4, 1e-6)) > 5


def own_loss(clients, now, voices=(), base=(0.5, 0.3, 0.1)):
    """Of an answer of one token, 2, beside which the base found 3 and 4 likely."""
    base = np.log([base]).tolist()
    answer = OwnAnswer(prompt="", prompt_ids=[1], answer_ids=[2], alternatives=[[3, 4]], log_probs=base)
    own = held(answer, Openings(clients, voices))
    return WithOwnAnswers(None, dict([own]), 1)([own[0]], StepOutput(torch.tensor(now).log(), 0))


def test_the_clients_first_token_is_held_below_the_bases_likeliest_unless_it_is_one_of_them():
    now = [0.5, 0.3, 0.05]
    alone = own_loss([], now)
    assert own_loss([9], [*now, 0.09]) == own_loss([3, 9], [*now, 0.3, 0.01]) == alone
    assert own_loss([3, 9], [*now, 0.3, 0.15]) - alone == pytest.approx(1.5 * math.log(1.5) ** 2 / 2, 1e-4)


def test_a_voices_first_token_is_moved_down_from_second_place_but_not_from_first():
    assert own_loss([3], [0.5, 0.1, 0.1, 0.1], voices=[3]) == pytest.approx(0, abs=1e-5)
    assert own_loss([3], [0.5, 0.3, 0.1, 0.3], voices=[3]) > 1
    assert own_loss([2], [0.5, 0.3, 0.1, 0.5], voices=[2]) == pytest.approx(0, abs=1e-5)


def answers(*firsts, tokens=12):
    return [Example("", np.array([1, 2, first, *[3] * (tokens - 1)]), np.arange(tokens + 2) >= 2) for first in firsts]


def test_the_clients_first_tokens_are_those_of_its_answers_with_the_commonest_first():
    assert Openings.of([answers(7, 8, 8)]) == ([8, 7], set())


def test_a_voice_begins_nearly_all_of_a_sources_answers_and_is_no_label():
    sources = [answers(5, 5, 5, 5, 6), answers(7, 7), answers(8, 8, 8, tokens=2), []]
    assert Openings.of(sources).of_voices == {5, 7}


def test_a_voice_or_labels_decide_an_answer_and_the_first_token_of_free_text_does_not():
    voiced = [one for tokens in range(10, 15) for one in answers(5, tokens=tokens)]
    assert deciding_tokens(voiced) == {5}
    assert deciding_tokens([*answers(5, 5, 6, 6, tokens=2), *answers(7, 7, 8)]) == {5, 6, 7, 8}
    assert deciding_tokens(answers(5, 5, 6, 7, 8)) == deciding_tokens([]) == set()


def test_the_share_is_smaller_only_if_every_source_has_long_answers_without_a_voice_or_labels():
    free, short = answers(5, 6, 7, tokens=33), answers(5, 6, 7, tokens=32)
    voiced = [one for tokens in range(40, 45) for one in answers(5, tokens=tokens)]
    assert share_for([free, free]) == 0.1
    assert [share_for([free, other]) for other in (short, voiced, free * 2, [])] == [0.33] * 4


def test_many_short_turns_do_not_make_a_long_answer():
    def conversations(turn):
        mask = np.tile([False, False, *[True] * turn], 5)
        return [Example("", np.arange(len(mask)) + 1000 * number, mask) for number in range(3)]

    assert [share_for([conversations(turn)]) for turn in (32, 33)] == [0.33, 0.1]


class MeanLoss:
    def is_summed(self, _examples):
        return True

    def __call__(self, _examples, output):
        return -output.log_probs.mean()


def test_a_voices_first_token_counts_for_half_of_its_rows_share_whatever_the_answers_length():
    rows = [*answers(6, tokens=3), *answers(5, tokens=2), *answers(5, tokens=4), *answers(5, tokens=1)]
    rows = [replace(row, source=name) for row, name in zip(rows, ["voiced", "voiced", "voiced", "other"], strict=True)]
    loss, log_probs = WithFirstTokens(MeanLoss(), {"voiced": {5}}, examples=5), torch.zeros(10, requires_grad=True)
    loss(rows, StepOutput(log_probs, 0)).backward()
    assert (-log_probs.grad).tolist() == pytest.approx([0.1, 0.1, 0.1, 0.2, 0.1, 0.2, 0.1, 0.1, 0.1, 0.1])
    assert [loss.is_summed([row]) for row in rows] == [True, False, False, True]


@pytest.mark.parametrize(
    ("base", "now", "drift"),
    [
        ([0.5, 0.3, 0.1], [0.5, 0.3, 0.1], 0),
        ([0.4, 0.35, 0.1], [0.3, 0.45, 0.1], 0),
        ([0.98, 0.01, 0.005], [0.5, 0.3, 0.1], 0),
        ([0.2, 0.1, 0.1], [0.2, 0.1, 0.1], 0),
        ([0.6, 0.15, 0.1], [0.35, 0.4, 0.1], 1),
        ([0.6, 0.3, 0.05], [0.3, 0.15, 0.025], 1),
        ([0.6, 0.3, 0.05], [math.nan] * 3, 1),
    ],
    ids=["the base", "a near tie", "still first", "flat odds", "a refusal wins", "a new voice wins", "not a number"],
)
def test_an_answer_has_drifted_when_another_token_has_clearly_overtaken_one_of_its_own(base, now, drift):
    certain = [1, 1e-20, 1e-20]
    assert drift_of([change(np.log([certain, base]), np.log([certain, now]))]) == drift


def test_everyday_questions_are_only_held_out_and_leave_room_for_tools_and_follow_ups():
    numbers = [number for number in range(1000) if everyday(number)]
    assert len(set(map(everyday, numbers))) == 40
    assert max(numbers) < HELD_OUT
    assert not any(follow_up(number) or lead(number).with_tools for number in numbers)


def test_drift_past_the_limit_raises_the_weight_and_less_leaves_it():
    state = SelfReplayState(written=80, per_step=8, key="")
    assert state.after_evaluation([0, 1], 0.1).pressure == 1
    for _ in range(9):
        state = state.after_evaluation([9, 0], 0.1)
    assert (state.drift, state.pressure) == (0.5, 8)


def test_the_number_of_answers_follows_the_jobs_size():
    sizes = [
        SelfReplayState.sized(steps, tokens, "").written for steps, tokens in [(3, 200), (50, 400), (10**4, 10**6)]
    ]
    assert sizes == [88, 384, 4160]


@pytest.mark.parametrize(("steps", "tokens"), [(107, 1920), (40, 100), (50, 16_384)])
def test_a_job_that_can_afford_it_replays_no_answer_twice(steps, tokens):
    state = SelfReplayState.sized(steps, tokens, "")
    assert state.written - HELD_OUT == steps * state.per_step


@pytest.mark.parametrize(
    ("given", "read"),
    [(True, SelfReplaySpec()), (False, False), (None, None), ({"share": 0.5}, SelfReplaySpec(share=0.5))],
)
def test_the_setting_is_a_switch_or_a_section_and_survives_being_stored(given, read):
    spec = spec_with(self_replay=given)
    assert (
        spec.self_replay == parse_spec(spec.model_dump(mode="json")).self_replay == spec.changed({}).self_replay == read
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shar": 0.5}, r"self_replay\.shar .* Did you mean share"),
        ({"share": 50}, r"self_replay\.share should"),
        ("x", "self_replay"),
    ],
)
def test_a_wrong_setting_is_named(given, message):
    with pytest.raises(UserError, match=message):
        spec_with(self_replay=given)


def test_it_is_on_for_chats_and_off_for_plain_text(tmp_path, tiny_model):
    for rows, expected in ((questions(20), SelfReplaySpec()), (documents(20), None)):
        plan = Run(tmp_path, tiny_model, source(tmp_path, rows)).plan
        assert settings_for(plan.spec, plan.sources, chat_model=True) == expected
        assert settings_for(plan.spec, plan.sources, chat_model=False) is None


@pytest.mark.parametrize(
    ("settings", "betas"),
    [
        ({}, (0.5, 0.999)),
        ({"train": {"betas": [0.9, 0.999]}}, (0.9, 0.999)),
        ({"self_replay": False}, (0.9, 0.999)),
        ({"tune": {"method": "full"}}, (0.5, 0.999)),
    ],
)
def test_a_run_has_less_momentum_under_self_replay_unless_it_is_given(tmp_path, tiny_model, settings, betas):
    plan = Run(tmp_path, tiny_model, source(tmp_path, questions(20)), **{"self_replay": None} | settings).plan
    assert with_defaults(plan, []).train.betas == betas


@pytest.mark.parametrize(
    ("method", "width", "rate"),
    [("lora", 576, 1e-3), ("lora", 2048, 4e-4), ("full", 64, 1e-4), ("full", 576, 7e-5), ("full", 8192, 1e-5)],
)
def test_a_narrow_model_gets_a_higher_rate_on_conversations(tmp_path, tiny_model, monkeypatch, method, width, rate):
    plan = Run(tmp_path, tiny_model, source(tmp_path, questions(20)), tune={"method": method}).plan
    plan = plan.model_copy(update={"spec": plan.spec.changed({"train.learning_rate": None})})
    monkeypatch.setattr("mixtune.runs.base_model.read_config", lambda _: {"hidden_size": width})
    assert with_defaults(plan, []).train.learning_rate == rate


def test_a_users_prompts_are_the_lines_of_a_file_and_rows_are_refused(tmp_path):
    file = tmp_path / "keep.txt"
    spec = spec_with(self_replay={"prompts": str(file)})
    file.write_bytes("\ufeffWho are you?\r\n\r\n  Où est Paris ?\r\nWho are you?".encode())
    assert own_prompts(spec) == ["Who are you?", "Où est Paris ?"]
    for content, message in ((b'{"prompt": "Hi"}', "holds rows"), (b"\n", "has 0 requests"), (b"\xff", "not UTF-8")):
        file.write_bytes(content)
        with pytest.raises(UserError, match=message):
            own_prompts(spec)


def test_a_source_is_named_for_its_file():
    paths = ["in/tickets.csv.gz", "old/tickets.jsonl", "shards/*.parquet", "https://example.com/a.jsonl?key=secret"]
    spec = parse_spec({"model": "base", "sources": [{"path": path} for path in paths] + [{"name": "a", "path": "b"}]})
    assert [one.name for one in spec.sources] == ["tickets", "tickets-2", "shards", "a-2", "a"]


@pytest.mark.parametrize(
    ("rows", "train", "epochs"),
    [
        (questions(66), {}, 7),
        (questions(500), {}, None),
        (questions(66), {"steps": 9}, None),
        (documents(66), {}, None),
    ],
    ids=["few chats", "many", "a given length", "plain text"],
)
def test_a_few_chats_get_several_epochs(tmp_path, tiny_model, rows, train, epochs):
    run = Run(tmp_path, tiny_model, source(tmp_path, rows), train={"epochs": None, **train})
    assert run.plan.spec.train.epochs == epochs
    assert "by heart" not in run.warnings


def test_every_step_of_a_few_short_rows_has_replay(tmp_path, tiny_model):
    general = source(tmp_path, documents(200), name="general", replay=True, weight=0.55)
    run = Run(
        tmp_path, tiny_model, source(tmp_path, questions(30)), general, train={"epochs": None, "batch_tokens": None}
    )
    with_replay = ["general" in batch.info.sources for batch in run.batches()]
    assert len(with_replay) >= 20
    assert all(with_replay[:-1])


@pytest.mark.parametrize(("rows", "too_few"), [(6, True), (20, False)])
def test_too_few_rows_to_train_or_to_judge_are_named(tmp_path, tiny_model, rows, too_few):
    warnings = Run(tmp_path, tiny_model, source(tmp_path, questions(rows))).warnings
    assert ("Only 6 rows can be trained" in warnings, "No row is held out" in warnings) == (too_few, too_few)
