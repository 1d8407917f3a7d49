"""Pairs for DPO, and good and bad answers for KTO."""

import json

import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune_data.store import load_held_out
from tests.data.jobs import Run, assistant, encode, questions, read, source, user
from tests.data.templates import END, encoder_with

ASKED, GOOD, BAD = user("Where?"), assistant("Here."), assistant("Hereabouts, maybe.")
PROMPT = f"<|im_start|>user\nWhere?{END}\n<|im_start|>assistant\n"
BOTH = [f"{PROMPT}[Here.{END}]", f"{PROMPT}[Hereabouts, maybe.{END}]"]
PAIR = {"prompt": "Where?", "chosen": "Here.", "rejected": "Hereabouts, maybe."}
SHAREGPT = {
    "conversations": [{"from": "human", "value": "Where?"}],
    "chosen": {"from": "gpt", "value": "Here."},
    "rejected": {"from": "gpt", "value": "Hereabouts, maybe."},
}
ONE_PAIR = [
    PAIR,
    SHAREGPT,
    {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    {"chosen": json.dumps([ASKED, GOOD]), "rejected": repr([ASKED, BAD])},
    {
        "prompt": "Where?",
        "chosen": [ASKED, GOOD],
        "rejected": [ASKED, BAD],
        "messages": [ASKED, GOOD],
        "score_chosen": 8,
    },
    {
        "chosen": "\n\nHuman: Where?\n\nAssistant: Here.",
        "rejected": "\n\nHuman: Where?\n\nAssistant: Hereabouts, maybe.",
    },
    {"instruction": "Where?", "input": "", "chosen": "Here.", "rejected": "Hereabouts, maybe."},
    {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    {"messages": [ASKED, GOOD], "rejected_response": "Hereabouts, maybe."},
    {"Question": "Where?", "Good answer": "Here.", "Bad answer": "Hereabouts, maybe."},
]


def rated(labels):
    return [row | {"label": label} for row, label in zip(questions(len(labels)), labels, strict=True)]


def test_every_shape_of_a_pair_is_one_example_that_holds_its_prompt_once():
    result = encode(ONE_PAIR)
    assert result.answers == [BOTH] * len(ONE_PAIR)
    assert {text.count("Where?") for text in result.texts} == {1}
    (example,) = encode([PAIR]).examples
    assert example.input_ids[example.branches[0]] == example.input_ids[example.branches[1]]
    assert not example.loss_mask[list(example.branches)].any()


def test_the_objective_or_the_columns_make_other_use_of_a_pair():
    for settings in ({"objective": "sft"}, {"columns": {"answer": "chosen"}}):
        assert encode([PAIR, SHAREGPT], **settings).answers == [[f"{BOTH[0]}\n"]] * 2
    scored = {"prompt": "Is it?", "chosen": "no", "rejected": "yes", "score_chosen": 8}
    assert encode([scored], columns={"answer": "chosen"}).answers[0][0].endswith(f"[no{END}]\n")
    assert encode(ONE_PAIR[3:4], columns={"messages": "chosen"}).answers == [[f"{BOTH[0]}\n"]]
    apart = encode([PAIR], objective="kto")
    assert (apart.answers, [example.good for example in apart.examples]) == ([BOTH[:1], BOTH[1:]], [True, False])
    renamed = {"Frage": "Where?", "a": "Here.", "b": "Hereabouts, maybe."}
    assert encode([renamed], columns={"prompt": "Frage", "chosen": "a", "rejected": "b"}).answers == [BOTH]


def test_raw_texts_have_the_prompt_that_they_share_or_are_given():
    expected = [[f"The sky is[ blue{END}]", f"The sky is[ blurred{END}]"]]
    assert encode([{"chosen": "The sky is blue", "rejected": "The sky is blurred"}]).answers == expected
    assert (
        encode([{"prompt": "The sky is", "chosen": " blue", "rejected": " blurred"}], format="completion").answers
        == expected
    )


def test_only_the_last_answer_counts_and_the_system_prompt_and_tools_reach_both_sides():
    earlier = [user("Hello?"), assistant("Hello."), ASKED]
    request = {"messages": earlier, "tools": [{"type": "function", "function": {"name": "find"}}]}
    rows = [{"input": request, "preferred_output": [GOOD], "non_preferred_output": [BAD]}]
    rows += [{"messages": [*earlier, BAD], "tools": request["tools"], "kto_tag": False}]
    result = encode(rows, encoder_with("qwen2_5"), system="Be brief.")
    assert result.trained == [[f"Here.{END}", f"Hereabouts, maybe.{END}"], [f"Hereabouts, maybe.{END}"]]
    for text in (*result.answers[0], *result.answers[1]):
        assert all(part in text for part in ("Be brief.", '"find"', "Hello."))


def test_a_spreadsheets_thumbs_are_good_and_bad_answers(tmp_path):
    (tmp_path / "rows.csv").write_text('Question,Answer,Helpful?\nWhere?,Here.,Yes\nWhere?,"Hereabouts, maybe.",No\n')
    result = read(tmp_path / "rows.csv")
    assert (result.answers, [example.good for example in result.examples]) == ([BOTH[:1], BOTH[1:]], [True, False])


@pytest.mark.parametrize(
    ("row", "settings", "reason"),
    [
        (PAIR | {"rejected": ""}, {}, "empty_answer"),
        (PAIR | {"prompt": " "}, {}, "empty_prompt"),
        ({"chosen": [ASKED, GOOD], "rejected": [user("When?"), BAD]}, {}, "no_shared_prompt"),
        ({"chosen": "Here.", "rejected": "There."}, {}, "no_shared_prompt"),
        ({"question": "q", "answer": "a"}, {"objective": "dpo"}, "not_a_pair"),
        ({"question": "q", "answer": "a", "thumbs": ""}, {"objective": "kto"}, "unrated"),
        (PAIR, {"max_length": 8}, "no_targets"),
        (PAIR, {"max_length": 24, "overflow": "drop"}, "too_long"),
    ],
)
def test_a_row_that_cannot_be_compared_is_skipped(row, settings, reason):
    assert encode([row], **settings).skipped == {reason: [1]}


def test_max_length_holds_for_the_prompt_with_one_answer_and_both_lose_the_same_early_turns():
    (whole,) = encode([PAIR], system="Be brief.").examples
    length = whole.sequences()[1].tokens + 1
    early = [user("river " * 30), assistant("mill")]
    long = {"prompt": [*early, ASKED], "chosen": [GOOD], "rejected": [BAD]}
    result = encode([PAIR, long], max_length=length, system="Be brief.")
    assert whole.tokens > length
    assert result.ids == [whole.input_ids.tolist()] * 2
    chosen, rejected = encode([long], max_length=length, overflow="truncate_left").answers[0]
    assert chosen.removesuffix(f"[Here.{END}]") == rejected.removesuffix(f"[Hereabouts, maybe.{END}]")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompts_answers_are_held_out_together_and_the_good_share_is_of_the_trained(tmp_path, tiny_model, stream):
    rows = [{"prompt": f"Q{n % 20}", "completion": f"A{n}", "label": n < 20 or n % 3 == 0} for n in range(60)]
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, stream=stream))
    held_out, trained = load_held_out(run.folder)["rows"], run.examples()
    prompts = [{tuple(one.input_ids[: one.branches[0]]) for one in part} for part in (held_out, trained)]
    assert (len(held_out), len(trained), prompts[0] & prompts[1]) == (6, 54, set())
    assert run.plan.sources[0].objective == "kto"
    assert run.plan.sources[0].good_share == pytest.approx(sum(one.good for one in trained) / 54)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("rows", "settings", "objective", "examples", "warning"),
    [
        ([PAIR], {}, "dpo", 1, ""),
        ([PAIR, *questions(2)], {}, "sft", 3, "only the chosen answer"),
        (rated([True, False, None]), {}, "kto", 2, "(unrated)"),
        (rated([True, False]), {"objective": "sft"}, "sft", 1, "(bad_answer)"),
        (rated([True, False]), {"replay": True}, "sft", 1, "(bad_answer)"),
        (rated([False, None, None]), {}, "sft", 2, "(bad_answer)"),
        (rated([True, True]), {}, "sft", 2, ""),
        (rated([True, True]), {"objective": "kto"}, "kto", 2, "All answers are marked as good"),
        (rated([False, False]), {}, "kto", 2, "All answers are marked as bad"),
    ],
)
def test_a_source_has_one_objective(tmp_path, tiny_model, stream, rows, settings, objective, examples, warning):
    train = {"steps": 1, "batch_examples": 6}
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, stream=stream, **settings), train=train)
    assert run.plan.sources[0].objective == objective
    assert len({example.origin for example in run.examples()}) == examples
    assert {len(example.branches) for example in run.examples()} == {["sft", "kto", "dpo"].index(objective)}
    assert warning in run.warnings


def test_a_preference_that_length_explains_is_pointed_out(tmp_path, tiny_model):
    def warnings(longer):
        rows = [
            {"prompt": f"Q{n}", "chosen": "river " * (4 if n < longer else 1), "rejected": "mill " * 2}
            for n in range(20)
        ]
        return Run(tmp_path, tiny_model, source(tmp_path, rows)).warnings

    assert "the better answer is the longer one in 90%" in warnings(18)
    assert "the shorter one in 100%" in warnings(0)
    assert warnings(12) == ""


def test_a_preference_source_cannot_be_replay():
    with pytest.raises(UserError, match=r"sources\[0\].replay"):
        parse_spec({"model": "m", "sources": [{"name": "s", "path": "p", "objective": "dpo", "replay": True}]})
