"""Every shape of row, and the source settings that decide what of it is trained."""

import json

import pytest

from mixtune.errors import UserError
from mixtune_data.examples.codec import Marked
from mixtune_data.tokenizer import encoder_of
from tests.data.jobs import Run, assistant, documents, encode, read, source, tiny_encoder, user
from tests.data.templates import END, encoder_with, trl_template, with_template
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
    {"prompt": json.dumps([QUESTION]), "completion": repr([ANSWER])},
    {"prompt": [QUESTION], "response": [QUESTION, ANSWER]},
    {"messages": repr([QUESTION, ANSWER])},
    {"messages": f"[{QUESTION!r}\n {ANSWER!r}]"},
    {"messages": [QUESTION], "response": "Here."},
    {"messages": [QUESTION], "output": ANSWER},
    {"text": json.dumps([QUESTION, ANSWER])},
    {"transcript": [QUESTION, ANSWER]},
    {"body": {"messages": [QUESTION, ANSWER], "model": "m"}},
    {"input": {"messages": [QUESTION]}, "output": ANSWER},
    {"request": {"messages": [QUESTION]}, "response": {"choices": [{"index": 0, "message": ANSWER}]}},
    {"input": "Where?", "output": [{"type": "message", **assistant([{"type": "output_text", "text": "Here."}])}]},
    {"contents": [{"role": "user", "parts": ["Where?"]}, {"role": "model", "parts": [{"text": "Here."}]}]},
    {"messages": [{"type": "human", "content": "Where?"}, {"type": "ai", "content": "Here."}]},
    {"messages": [user([{"type": "text", "value": "Where?"}], loss_weight=0), assistant("Here.", loss_weight=1)]},
    {"item": {"data": {"Question": "Where?", "Answer": "Here."}}},
    {"instruction": "Where?", "cases": [{"input": "", "output": "Here."}]},
    {"question": "Where?", "answers": ["Here.", "Right here."]},
    {"question": "Where?", "answer": {"text": "Here."}},
    {"question": "Where?", "response": {"content": "Here.", "finish_reason": "stop"}},
    {"Question": "Where?", "Best Answer": "Here."},
    {"text": "Where?", "category": "Here."},
    {"id": 3, "utterance": "Where?", "intent": "Here."},
    {"text": "Where?", "label": 0, "label_text": "Here."},
    {"text": "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\nHere.<|im_end|>\n"},
    {"text": "<s>[INST] Where? [/INST] Here. </s>"},
    {"text": "<bos><start_of_turn>user\nWhere?<end_of_turn>\n<start_of_turn>model\nHere.<end_of_turn>\n"},
    {"prompt": "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n", "completion": "Here.<|im_end|>"},
]


def test_every_shape_of_one_exchange_gives_the_ids_of_apply_chat_template_in_one_file():
    result = encode(ONE_EXCHANGE)
    assert result.skipped == {}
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
        ({"id": 1, "question": "q"}, "unknown_columns", "Add the answer, in a column named 'answer'."),
        ({"question": "q", "Antwort": "a"}, "unknown_columns", "`columns: {prompt: question, answer: Antwort}`"),
        ({"bot_reply": "a", "ticket": "q"}, "unknown_columns", "`columns: {prompt: ticket, answer: bot_reply}`"),
        ({"intent": "a", "ticket": "q"}, "unknown_columns", "`columns: {prompt: ticket, answer: intent}`"),
        ({"id": 1, "Inhalt": "t"}, "unknown_columns", "`columns: {text: Inhalt}`"),
        ({"prompt": "q", "label": True}, "unknown_columns", "Add the answer"),
        ({"text": "t", "category": ""}, "empty_answer", "'category' is empty"),
        ({"prompt": json.dumps([QUESTION] * 2)[:-9], "completion": "a"}, "invalid_json", "not valid JSON"),
        (QUESTION, "invalid_messages", "one message"),
        ({"messages": [QUESTION, ANSWER], "videos": ["a.mp4"]}, "not_text", "'videos'"),
        ({"messages": [user("What is it?", images=["a.png"]), ANSWER]}, "not_text", "'images'"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}, ANSWER]}, "not_text", "inline_data"),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "unclear_choice", "from 0 or from 1"),
        ({"input_ids": [3, 10**6]}, "invalid_token_ids", "no id 1000000"),
        ({"input_ids": [3, 4], "labels": [9, 9]}, "invalid_token_ids", "neither"),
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


def test_each_providers_tool_use_gives_the_templates_own_call_in_one_turn():
    schema = {"type": "object", "properties": {}}
    function = {"name": "find", "description": "Finds.", "parameters": schema}
    calls = [{"name": "find", "arguments": {"n": n}} for n in (1, 2)]
    replies = [{"role": "tool", "content": text} for text in ("mill", "town")]
    looking = assistant("Looking.", tool_calls=[{"type": "function", "function": call} for call in calls])
    expected = [{"role": "system", "content": "Be brief."}, QUESTION, looking, *replies, ANSWER]
    anthropic = {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "find", "description": "Finds.", "input_schema": schema}],
        "messages": [
            QUESTION,
            assistant(
                [{"type": "text", "text": "Looking."}]
                + [{"type": "tool_use", "id": f"{n}", "name": "find", "input": {"n": n}} for n in (1, 2)]
            ),
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": f"{n}",
                        "content": [{"type": "text", "text": one["content"]}],
                    }
                    for n, one in enumerate(replies, 1)
                ]
            ),
            ANSWER,
        ],
    }
    gemini = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [function]}],
        "contents": [
            QUESTION,
            {
                "role": "model",
                "parts": [{"text": "Looking."}]
                + [{"functionCall": {"name": "find", "args": {"n": n}}} for n in (1, 2)],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "find", "response": one["content"]}} for one in replies],
            },
            ANSWER,
        ],
    }
    items = [{"type": "function_call", "call_id": f"{n}", "name": "find", "arguments": f'{{"n": {n}}}'} for n in (1, 2)]
    outputs = [
        {"type": "function_call_output", "call_id": f"{n}", "output": one["content"]}
        for n, one in enumerate(replies, 1)
    ]
    responses = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **function}],
        "input": [QUESTION],
        "output": [assistant("Looking."), *items, *outputs, ANSWER],
    }
    as_roles = [*expected[:2], assistant("Looking."), *({"role": "tool_call", "content": json.dumps(c)} for c in calls)]
    as_roles = {"messages": [*as_roles, *replies, ANSWER], "tools": [function]}

    result = encode([anthropic, gemini, responses, as_roles], encoder_with("qwen2_5"))

    tokenizer, tools = with_template(trl_template("qwen2_5")), [{"type": "function", "function": function}]
    assert result.texts == [tokenizer.apply_chat_template(expected, tools=tools, tokenize=False)] * 4
    called = "".join(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    assert result.trained == [[f"Looking.{called}{END}", f"Here.{END}"]] * 4
    assert not result.tally.unused


def test_reasoning_is_trained_from_a_column_a_part_or_an_item():
    rows = [
        {"question": "q", "Reasoning": "Hm.", "answer": "a"},
        {"messages": [user("q"), assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "a"}])]},
        {
            "input": "q",
            "output": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, assistant("a")],
        },
    ]
    assert encode(rows, encoder_with("qwen3")).trained == [[f"<think>\nHm.\n</think>\n\na{END}"]] * 3


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        (
            {"context": "It is red.", "question": "q", "answers": {"text": ["red"], "answer_start": [6]}},
            "It is red.\n\nq",
            "red",
        ),
        ({"question": "q", "choices": ["x", "y"], "answer": "B"}, "q\n\nA. x\nB. y", "B"),
        (
            {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
            "q\n\n1. x\n2. y",
            "2",
        ),
        ({"instruction": "Add.", "instances": [{"input": "1", "output": 2}]}, "Add.\n\n1", "2"),
        ({"question": "q", "answer": {"role": "admin", "text": "a"}}, "q", '{"role": "admin", "text": "a"}'),
        ({"question": "q", "answer": json.dumps([QUESTION, ANSWER])}, "q", json.dumps([QUESTION, ANSWER])),
    ],
)
def test_all_parts_of_a_question_are_asked_and_a_structured_answer_stays_json(row, question, answer):
    result = encode([row])
    assert result.ids == encode([{"messages": [user(question), assistant(answer)]}]).ids
    assert ("json_answer" in result.tally.notes) == answer.startswith("{")


def test_each_of_a_prompts_instances_is_an_example():
    row = {"instruction": "Add.", "instances": [{"input": "1", "output": "2"}, {"input": "5", "output": "6"}]}
    assert encode([row]).trained == [[f"2{END}"], [f"6{END}"]]


def test_a_column_is_named_by_its_path_also_in_a_tables_cell(tmp_path):
    row = {"post": {"title": "q"}, "replies": [{"body": "first"}, {"body": "best"}]}
    columns = {"prompt": "post.title", "answer": "replies[1].body"}
    (tmp_path / "rows.tsv").write_text(f"post\treplies\n{row['post']}\t{row['replies']}\n")
    assert (
        encode([row], columns=columns).trained
        == read(tmp_path / "rows.tsv", columns=columns).trained
        == [[f"best{END}"]]
    )
    assert encode([row], template="{post.title}: {replies.-1.body}").texts == [f"q: best{END}"]
    assert "item's number" in encode([row], columns=columns | {"answer": "replies.body"}).detail("missing_column")


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"url": "u", "timestamp": "2020", "source": "web", "meta": {"label": 0}, "score": 2.5}, {}),
        ({"url": "u", "category": "news"}, {}),
        ({"image_url": "u", "weight": 0.3}, {}),
        ({"label": 0}, {"replay": True}),
        ({"label": 0}, {"format": "text"}),
    ],
)
def test_a_corpus_with_metadata_stays_text_and_the_metadata_is_named(keys, settings):
    result = encode([{"text": "plain", **keys}], **settings)
    assert (result.texts, list(result.tally.unused)) == ([f"plain{END}"], list(keys))


def test_short_texts_with_a_class_of_unknown_name_stop_the_job_with_a_setting_that_trains_it(tmp_path, tiny_model):
    rows = [{"id": n, "text": f"ticket {n}", "Queue": ("cards", "loans")[n % 2]} for n in range(8)]
    with pytest.raises(UserError, match=r"`columns: {prompt: text, answer: Queue}`.*`format: text`"):
        Run(tmp_path, tiny_model, source(tmp_path, rows))
    assert encode(rows[:1], columns={"prompt": "text", "answer": "Queue"}).trained == [[f"cards{END}"]]


def test_token_ids_are_trained_as_they_are_under_their_labels_or_mask():
    rows = [
        {"input_ids": [5, 6, 7, 2], "labels": [-100, -100, 7, 2]},
        {"input_ids": "[5, 6, 7, 2]", "labels": "[-100, 7, 2, -100]"},
        {"input_ids": [0, 5, 6, 7, 2], "attention_mask": [0, 1, 1, 1, 1], "completion_mask": [0, 0, 0, 1, 1]},
    ]
    result = encode(rows)
    assert result.ids == [[5, 6, 7, 2]] * 3
    assert [example.loss_mask.tolist() for example in result.examples] == [[False, False, True, True]] * 3


def test_train_on_last_trains_only_the_last_answer():
    assert encode([{"messages": [QUESTION, assistant("Early."), QUESTION, ANSWER]}], train_on="last").trained == [
        [f"Here.{END}"]
    ]


def test_a_plan_of_version_1_reads_its_stream_by_the_rules_that_it_started_with():
    rows = [
        {"text": "t", "category": "c"},
        {"question": "q", "answer": "a", "rating": 2, "label": False, "reasoning": "r"},
        {"messages": [QUESTION, assistant("Early.", loss=False), QUESTION, assistant("river " * 80)]},
    ]
    result = encode(rows, encoder_with("qwen3"), max_length=90, version=1)
    assert result.texts[0] == "t</s>"
    assert result.trained[1] == [f"<think>\n\n</think>\n\na{END}"]
    assert (len(result.examples), result.examples[2].tokens, result.trained[2][0]) == (3, 90, f"Early.{END}")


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
