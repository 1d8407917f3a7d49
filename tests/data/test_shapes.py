"""Every shape of row, and the source settings that decide what of it is trained."""

import json

import pytest

from mixtune.errors import UserError
from mixtune_data.examples.codec import Marked
from mixtune_data.tokenizer import encoder_of
from tests.data.jobs import documents, encode, tiny_encoder
from tests.data.templates import END, trl_template, with_template
from tests.support.models import tiny_tokenizer

QUESTION, ANSWER = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}

ONE_EXCHANGE = [
    {"messages": [QUESTION, ANSWER]},
    {"turns": [QUESTION, ANSWER]},
    {"turns": [{"user": "Where?", "assistant": "Here."}]},
    {"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "Here."}]},
    {"conversations": {"from": ["Human", "GPT"], "value": ["Where?", "Here."]}},
    {"messages": json.dumps([QUESTION, ANSWER])},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Whe"}, {"type": "text", "text": "re?"}]},
            ANSWER,
        ]
    },
    [QUESTION, ANSWER],
    {"instruction": "Where?", "input": "", "output": "Here."},
    {"instruction": "Where?", "response": "Here."},
    {"input": "Where?", "output": "Here."},
    {"question": "Where?", "answer": "Here.", "id": 7},
    {"prompt": "Where?", "completion": "Here."},
    {"prompt": [QUESTION], "completion": [ANSWER]},
]


def test_every_shape_of_one_exchange_gives_the_ids_of_apply_chat_template_in_one_file():
    result = encode(ONE_EXCHANGE)
    assert result.ids == [tiny_tokenizer().apply_chat_template([QUESTION, ANSWER])["input_ids"]] * len(ONE_EXCHANGE)
    assert result.trained == [[f"Here.{END}"]] * len(ONE_EXCHANGE)
    assert not result.tally.notes


def test_input_history_and_system_join_the_conversation():
    row = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sum", "input": "1 2", "output": "3"}
    turns = [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Sum\n\n1 2"),
        ("assistant", "3"),
    ]
    result = encode([row, {"question": "q", "answer": "a"}], system="By default.")
    assert result.ids[0] == encode([{"messages": [{"role": role, "content": text} for role, text in turns]}]).ids[0]
    assert "By default." in result.texts[1]


def test_a_message_of_weight_0_is_read_but_not_trained():
    messages = [QUESTION, {"role": "assistant", "content": "Wrong.", "weight": 0}, QUESTION, {**ANSWER, "weight": 1}]
    result = encode([{"messages": messages}])
    assert "Wrong." in result.texts[0]
    assert result.trained == [[f"Here.{END}"]]


def test_a_tool_call_is_trained_and_the_tools_reply_is_not():
    tool = {"name": "find", "description": "Finds.", "parameters": {"type": "object", "properties": {}}}

    def openai_row(arguments):
        call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
        messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "mill"}, ANSWER]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    turns = [
        ("human", "Where?"),
        ("function_call", '{"name": "find", "arguments": {"n": 1}}'),
        ("observation", "mill"),
        ("gpt", "Here."),
    ]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([tool])}
    tokenizer = with_template(trl_template("qwen2_5"))
    row = openai_row({"n": 1})
    result = encode([row, openai_row('{"n": 1}'), sharegpt], encoder_of(tokenizer))

    assert result.ids == [tokenizer.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]] * 3
    assert result.trained[0] == [
        f'<tool_call>\n{{"name": "find", "arguments": {{"n": 1}}}}\n</tool_call>{END}',
        f"Here.{END}",
    ]
    assert "None" not in result.texts[0]


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        ({"messages": [{"role": "custmer", "content": "Hi"}, ANSWER]}, "unknown_role", "'custmer'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, ANSWER]}, "not_text", "image_url"),
        ({"messages": [{"role": "user", "content": " "}, ANSWER]}, "empty_prompt", "user message is empty"),
        ({"messages": [QUESTION]}, "no_answer", "no assistant message"),
        ({"messages": [QUESTION, {**ANSWER, "weight": 0.5}]}, "unclear_flag", "0.5"),
        (
            {"messages": [QUESTION, {**ANSWER, "tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "invalid_tool_call",
            "JSON",
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "tie", "are the same"),
        ({"id": 1, "Frage": "q", "Antwort": "a"}, "unknown_columns", "`columns: {prompt: Frage, answer: Antwort}`"),
        ({"question": "q", "answer": "", "text": "t"}, "empty_answer", "'answer' is empty"),
        ({"data": [{"text": "t"}, {"text": "u"}]}, "unknown_columns", "inside 'data'"),
    ],
)
def test_a_row_that_cannot_be_trained_is_skipped_with_its_line_and_the_reason(row, reason, detail):
    result = encode([ONE_EXCHANGE[0], row])
    assert (result.lines, result.skipped) == ([1], {reason: [2]})
    assert detail in result.detail(reason)


def test_a_column_that_looks_like_part_of_the_conversation_is_used_or_named():
    row = {"question": "q", "answer": "a", "Rationale": "r", "response_2": "b", "question_id": 3, "context": "c"}
    result = encode([row])
    assert "q\n\nc" in result.texts[0]
    assert set(result.tally.unused) == {"Rationale", "response_2", "question_id"}


def test_columns_and_format_decide_between_shapes():
    row = {"Frage": "q", "Best Answer": "a", "answer": "other", "text": "plain"}
    assert encode([row], columns={"prompt": "frage", "answer": "Best Answer"}).trained == [[f"a{END}"]]
    assert encode([row], format="text").texts == encode([row], columns={"text": "text"}).texts == [f"plain{END}"]
    assert "no column 'Frag'" in encode([row], columns={"prompt": "Frag"}).detail("missing_column")


def test_a_raw_completion_has_the_ids_of_the_whole_string():
    row = {"prompt": "Colour of ", "completion": "the sky"}
    result = encode([row], format="completion")
    assert result.ids == [tiny_tokenizer()(f"Colour of the sky{END}")["input_ids"]]
    assert result.trained == [[f" the sky{END}"]]


def test_a_template_makes_text_and_markers_pick_the_answer():
    rows = [{"Question": "q", "answer": 4}, {"Question": "q", "answer": None}]
    result = encode(rows, template="Q: {question}\n{{A}}:{answer}", answer_markers=["{A}:"])
    assert (result.texts, result.trained) == ([f"Q: q\n{{A}}:4{END}"], [[f"4{END}"]])
    assert result.skipped == {"empty_answer": [2]}
    with pytest.raises(UserError, match="Write a literal brace twice"):
        encode(rows, template='{"a": {answer}}')


def test_only_what_follows_the_earliest_marker_is_trained():
    rows = [{"text": "task ### B:one ### A:two"}, {"text": "no marker"}]
    result = encode(rows, answer_markers=["### A:", "### B:"])
    assert (result.trained, result.skipped) == ([[f"one ### A:two{END}"]], {"no_answer_marker": [2]})


def test_train_on_all_trains_every_token_that_can_be_predicted():
    (example,) = encode(ONE_EXCHANGE[:1], train_on="all").examples
    assert example.loss_mask.tolist() == [False] + [True] * (example.tokens - 1)


def test_min_chars_and_eos():
    result = encode([{"text": "short"}, {"text": "long enough"}], min_chars=6, eos=False)
    assert (result.texts, result.skipped) == (["long enough"], {"too_short": [1]})


@pytest.mark.parametrize("length", [2, 7, 32])
def test_split_pieces_train_each_token_once_and_only_the_last_ends_the_row(length):
    rows = documents(1)
    (whole,) = encode(rows).ids
    pieces = encode(rows, max_length=length).examples
    assert [token for piece in pieces for token in piece.input_ids[piece.loss_mask]] == whole[1:]
    assert max(piece.tokens for piece in pieces) == length


def test_overlapping_pieces_start_every_half_length_and_reach_the_end():
    rows = documents(1)
    (whole,) = encode(rows).ids
    assert encode(rows, max_length=32, overlap=0.5).ids == [whole[at : at + 32] for at in range(0, len(whole) - 16, 16)]


def test_a_cut_text_gets_no_end_token_and_a_dropped_one_is_counted():
    rows = documents(1)
    assert encode(rows, max_length=16, overflow="truncate").ids == [encode(rows).ids[0][:16]]
    assert encode(rows, max_length=16, overflow="drop").skipped == {"too_long": [1]}


def test_the_mask_lines_up_when_a_long_prompt_is_cut_from_either_side():
    row = {"question": "river " * 80, "answer": "Here."}
    left = encode([row], max_length=32, overflow="truncate_left")
    assert (left.ids, left.trained) == ([encode([row]).ids[0][-32:]], [[f"Here.{END}"]])
    assert encode([row], max_length=32).skipped == {"no_targets": [1]}
    assert encode([{"question": "q", "answer": "river " * 80}], max_length=32).tally.notes["answer_cut"] == 1


def test_a_long_text_is_encoded_in_slices_to_the_ids_of_the_whole(monkeypatch):
    text = "\n\n".join(row["text"] + " é😀." for row in documents(5))
    marked = [Marked(text, None), Marked(text, [(40, 300), (700, len(text))])]
    whole = tiny_encoder().codec.encode(marked)
    monkeypatch.setattr("mixtune_data.examples.codec._SLICE_CHARACTERS", 90)
    for sliced, expected in zip(tiny_encoder().codec.encode(marked), whole, strict=True):
        assert (sliced.ids.tolist(), sliced.trained.tolist()) == (expected.ids.tolist(), expected.trained.tolist())
