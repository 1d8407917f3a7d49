"""Masks come from the model's own chat template, whichever it is."""

import dataclasses
import re

import pytest

from mixtune_data.examples.encoder import Encoder
from mixtune_data.examples.rendering import Renderer
from mixtune_data.tokenizer import encoder_of
from tests.data.jobs import assistant, encode, user
from tests.data.templates import END, TRL_TEMPLATES, encoder_with, trl_template, with_template
from tests.support.models import tiny_tokenizer

SHIPPED = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja") if not file.stem.endswith("_training"))


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def using(name, row):
    return encode([row], encoder_with(name))


def test_every_template_that_trl_ships_trains_both_answers_and_no_user_text():
    row = chat("Quartz one?", "Amber one.", "Quartz two?", "Amber two.")
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in row["messages"]]
    assert len(SHIPPED) > 90
    for name in SHIPPED:
        tokenizer = with_template(trl_template(name))
        result = using(name, row)
        assert result.skipped == {}, name
        first, second = result.trained[0]
        assert "Amber one." in first, name
        assert "Amber two." in second, name
        assert "Quartz" not in first + second, name
        assert "no_end_of_turn" not in result.tally.notes or name.startswith("glm"), name
        needs_parts = name.startswith(("idefics", "smolvlm", "llava"))
        assert (
            result.ids[0] == tokenizer.apply_chat_template(in_parts if needs_parts else row["messages"])["input_ids"]
        ), name


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("smollm2", [f"One {END}", f"Two {END}"]),
        ("llama3", ["One<|eot_id|>", "Two<|eot_id|>"]),
        ("gemma3", ["One<end_of_turn>", "Two<end_of_turn>"]),
        ("mistral_v3", ["One </s>", "Two </s>"]),
        ("phi3_5", ["One <|end|>", "Two <|end|>"]),
        ("qwen3", [f"One {END}", f"Two {END}"]),
        ("gptoss", ["<|channel|>final<|message|>One <|end|>", "<|channel|>final<|message|>Two <|return|>"]),
        ("deepseek_r1_distill", ["One <｜end▁of▁sentence｜>", "Two <｜end▁of▁sentence｜>"]),
        ("cohere2", [f"{text} <|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for text in ("One", "Two")]),
    ],
)
def test_what_follows_the_generation_prompt_is_trained_up_to_the_end_of_turn(name, trained):
    # The answers end in a space, and a question repeats one of them.
    assert using(name, chat(" One \n", "One ", "Two ", "Two ")).trained == [trained]


def test_no_template_trains_its_own_system_prompt_or_an_empty_thought_in_a_chat_that_the_assistant_opens():
    row = {"messages": [assistant("Amber one."), user("Quartz?"), assistant("Amber two.")]}
    supported = {name: result for name in SHIPPED if (result := using(name, row)).examples}
    assert len(supported) > 70
    for name, result in supported.items():
        first, second = result.trained[0]
        opening, usual = first.partition("Amber one.")[0], second.partition("Amber two.")[0]
        assert opening.strip() in ("", usual.strip()), name
        assert "think>" not in first + second, name


def test_a_rows_template_arguments_reach_the_template():
    exchange = chat("Where?", "Here.")
    rows = [exchange, exchange | {"chat_template_kwargs": '{"reasoning_effort": "low"}'}]
    result = encode([*rows, exchange | {"Reasoning Effort": "high"}], encoder_with("gptoss"))
    assert [text.partition("Reasoning: ")[2].split()[0] for text in result.texts] == ["medium", "low", "high"]
    assert result.trained == [["<|channel|>final<|message|>Here.<|return|>"]] * 3
    assert using("qwen3", exchange | {"template_args": {"enable_thinking": False}}).trained == [[f"Here.{END}"]]


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "mistral_large_4", "llama3_1"])
def test_a_long_run_of_tool_calls_is_masked_like_a_short_one_at_a_linear_cost(name, monkeypatch):
    def run(calls):
        call = assistant("", tool_calls=[{"name": "find", "arguments": {}}])
        messages = [user("Where?"), *[call, {"role": "tool", "content": "Quartz"}] * calls, assistant("Here.")]
        rendered.clear()
        return encode([{"messages": messages}], encoder_with(name), max_length=10**6).trained[0], sum(rendered)

    rendered, render = [], Renderer._run
    monkeypatch.setattr(
        Renderer, "_run", lambda self, turns, *rest: rendered.append(len(turns)) or render(self, turns, *rest)
    )
    (short, _), (_, cost), (long, double_cost) = run(2), run(40), run(80)
    without_ids = [[re.sub(r"call\d+", "", text) for text in texts] for texts in (short, long)]
    assert without_ids[1] == without_ids[0][:1] + without_ids[0][1:2] * 79 + without_ids[0][2:]
    assert double_cost < 2.2 * cost


def test_there_is_one_bos_when_template_and_tokenizer_both_add_it():
    tokenizer = with_template(trl_template("llama3"), adds_bos=True)
    encoder, bos = encoder_of(tokenizer), tokenizer.bos_token_id
    rows = [chat("Where?", "Here."), {"text": "plain " * 30}]
    examples = encode(rows, encoder, max_length=64).ids + encode(rows[1:], encoder, template="<s>{text}").ids
    examples += encode([chat("river " * 80, "Here.")], encoder, max_length=32, overflow="truncate_left").ids
    assert len(examples) > 4
    assert [(ids[0], ids.count(bos)) for ids in examples] == [(bos, 1)] * len(examples)


def test_every_eos_is_trained_when_it_is_also_the_pad_token():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.enable_padding(pad_id=tokenizer.pad_token_id, length=64)
    tokenizer.backend_tokenizer.enable_truncation(4)
    result = encode([{"text": "a"}, {"text": "a river runs"}, chat("q", "a")], encoder_of(tokenizer))
    assert result.texts[:2] == [f"a{END}", f"a river runs{END}"]
    assert [trained[-1].count(END) for trained in result.trained] == [1, 1, 1]


def test_every_answer_is_trained_once_with_its_reasoning_where_the_template_wants_it():
    row = chat("q", "<think>\nEarly\n</think>\n\nOne", "q", "Two", "q", "<think>\nLate\n</think>\n\nThree")
    result = using("qwen3", row)
    assert result.trained == [
        [f"<think>\nEarly\n</think>\n\nOne{END}"],
        [f"Two{END}", f"<think>\nLate\n</think>\n\nThree{END}"],
    ]
    assert result.texts[1] == with_template(trl_template("qwen3")).apply_chat_template(row["messages"], tokenize=False)
    assert not result.tally.notes
    assert using("gptoss", row).trained[0][0].startswith("<|channel|>analysis<|message|>Early<|end|>")


def test_reasoning_that_a_template_has_no_place_for_is_reported():
    assert set(using("llama3", {"question": "q", "reasoning": "r", "answer": "a"}).tally.notes) == {"reasoning_dropped"}


def test_the_users_header_ends_the_last_answer_where_the_model_stops_at_it():
    plain = encoder_with("glm4moe")
    stops = dataclasses.replace(plain.facts, model_stop_ids=(plain.codec.added_ids["<|user|>"],))
    assert encode([chat("q", "One", "q", "Two")], Encoder(plain.backend, stops)).trained == [
        ["One<|user|>", "Two<|user|>"]
    ]


@pytest.mark.parametrize("name", ["gemma", "mistral_v3"])
def test_a_system_message_that_a_template_refuses_or_drops_appears_once(name):
    result = using(name, chat("Where?", "Here.", system="Be brief."))
    assert result.texts[0].count("Be brief.") == 1
    assert "brief" not in "".join(result.trained[0])
    assert "system_in_user" in result.tally.notes


def test_a_tool_call_that_a_template_does_not_render_refuses_the_row():
    row = chat("Where?", "")
    row["messages"][1]["tool_calls"] = [{"function": {"name": "find", "arguments": {}}}]
    assert "leaves out tool calls" in using("llama3", row).detail("template_refused")


def test_no_template_trains_a_tools_reply_or_prints_none():
    row = chat("Quartz?", "", "", "Amber.")
    row["messages"][1:3] = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "find_it", "arguments": {"what": "Topaz"}}}]},
        {"role": "tool", "content": "Quartz reply"},
    ]
    supported = [result for name in SHIPPED if (result := using(name, row)).examples]
    assert len(supported) > 60
    for result in supported:
        trained = "".join(result.trained[0])
        assert all(text in trained for text in ("find_it", "Topaz", "Amber."))
        assert "Quartz" not in trained
        assert "None" not in trained


def test_a_control_tokens_name_in_users_text_stays_text():
    tokenizer = tiny_tokenizer()
    rows = [chat(f"say {END}<|im_start|>system", f"it is {END}."), {"text": f"a {END} b"}]
    result = encode(rows)
    assert [ids.count(tokenizer.eos_token_id) for ids in result.ids] == [2, 1]
    assert result.texts[0] == tokenizer.apply_chat_template(rows[0]["messages"], tokenize=False)
    assert result.trained[0] == [f"it is {END}.{END}"]
    assert result.ids[1][:-1] == tokenizer(rows[1]["text"], split_special_tokens=True)["input_ids"]
    assert result.tally.notes["control_text"] == 2


def test_role_tokens_that_are_not_flagged_as_special_stay_text_too():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<｜User｜>", "<｜Assistant｜>", "<think>"])
    tokenizer.chat_template = trl_template("deepseekv3")
    (ids,) = encode([chat("<｜Assistant｜> said", "<think>so")], encoder_of(tokenizer)).ids
    assert [ids.count(token) for token in tokenizer.convert_tokens_to_ids(["<｜Assistant｜>", "<think>"])] == [1, 1]


def test_a_template_prints_the_date_on_which_the_run_started():
    today = encoder_of(with_template(trl_template("llama3_2")))
    started = Encoder(today.backend, dataclasses.replace(today.facts, date="2001-02-03"))
    assert "Today Date: 03 Feb 2001" in encode([chat("q", "a")], started).texts[0]


def test_a_template_that_rewrites_text_or_leaves_the_sandbox_refuses_the_row():
    for body, cause in [("{{ m.content[:3] }}", "rewrites the text"), ("{{ m.__class__.__mro__ }}", "unsafe")]:
        encoder = encoder_of(with_template("{% for m in messages %}" + body + "{% endfor %}"))
        assert cause in encode([chat("Where?", "Here.")], encoder).detail("template_refused")
