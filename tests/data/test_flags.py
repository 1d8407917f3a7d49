"""What a user marked as not to be learned is not trained, and a mark that is not clear stops the job."""

import pytest

from mixtune.errors import UserError
from tests.data.jobs import Run, assistant, encode, questions, source, user
from tests.data.templates import END

# Each key with the value that means "train", and the one that means "do not".
FLAGS = [
    ("weight", 1, 0),
    ("loss", True, False),
    ("loss_weight", 1.0, 0.0),
    ("step_loss_mask", 1, 0),
    ("Train?", "Yes", "no"),
    ("isTrainable", "TRUE", "FALSE"),
    ("masked", False, True),
    ("mask", False, True),
    ("skip", 0, 1),
    ("do_not_train", False, True),
    ("exclude from training", "n", "y"),
    ("label", True, False),
    ("thumbs", "👍", "👎🏽"),
    ("user_feedback", "good", "Bad"),
    ("is_correct", 1, 0),
    ("status", "approved", "rejected"),
    ("rejected", False, True),
    ("metadata", {"train": True}, {"train": False}),
]


@pytest.mark.parametrize(("key", "yes", "no"), FLAGS)
def test_a_flag_is_obeyed_on_a_row_on_a_message_and_on_a_part(key, yes, no):
    parts = [{"type": "text", "text": f"Wrong {END}.", key: no}, {"type": "text", "text": "Right.", key: yes}]
    rows = [
        {"question": "q", "answer": "Wrong.", key: no},
        {"question": "q", "answer": "Right.", key: yes},
        {"messages": [user("q"), assistant("Wrong.", **{key: no}), user("q"), assistant("Right.", **{key: yes})]},
        {"messages": [user("q"), assistant(parts)]},
    ]
    result = encode(rows, objective="sft")
    assert (result.lines, result.trained) == ([2, 3, 4], [[f"Right.{END}"]] * 3)
    assert ["Wrong" in text for text in result.texts] == [False, True, True]
    assert not result.tally.unused


def test_marked_rows_do_not_count_as_broken(tmp_path, tiny_model):
    rows = [{"text": "kept"}, {"text": "out", "skip": True}, {"text": "out", "split": "test"}]
    rows.append({"messages": [user("q"), assistant("out", train=False)]})
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, eval_path=source(tmp_path, rows[2:3], "test")["path"]))
    assert (run.plan.sources[0].skipped, run.plan.sources[0].eval_rows) == ({"marked": 3}, 1)
    assert [example.origin for example in run.examples()] == ["rows.jsonl:1"]


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("rating", 2, "min_rating"),
        ("label", 3, "min_rating"),
        ("label", "negative", "columns: {label: label}"),
        ("mask", 1, "Rename it"),
        ("weight", 0.5, "Rename it"),
        ("loss_mask", [0, 1], "Rename it"),
        ("masked_by_editor", True, "rename it"),
        ("editor_verdict", "bad", "columns: {label: editor_verdict}"),
        ("thumbs", "sideways", "true, yes or up"),
    ],
)
def test_a_flag_that_is_not_clear_is_never_trained_unless_it_is_ignored(key, value, advice):
    rows = [{"question": "q", "answer": "a", key: value}, {"messages": [user("q"), assistant("a", **{key: value})]}]
    result = encode(rows)
    assert result.skipped == {"unclear_flag": [1, 2]}
    assert advice in result.detail("unclear_flag")
    assert f"`ignore: [{key}]`" in result.detail("unclear_flag")
    assert encode(rows, ignore=[key]).trained == [[f"a{END}"]] * 2


def test_one_unclear_flag_stops_the_job_but_not_in_replay(tmp_path, tiny_model):
    rows = [*questions(30), {"question": "q", "answer": "a", "rating": 1}]
    with pytest.raises(UserError, match="line 31: 'rating' is 1"):
        Run(tmp_path, tiny_model, source(tmp_path, rows))
    assert encode(rows[-1:], replay=True).tally.unused == {"rating": 1}


def test_min_rating_tells_good_from_bad_and_any_column_can_be_the_label():
    rows = [{"question": "q", "answer": "a", "Note": stars} for stars in (1, "3.5", 4, "5")]
    result = encode(rows, columns={"label": "note"}, min_rating=4)
    assert [example.good for example in result.examples] == [False, False, True, True]


def test_a_class_or_a_comment_is_no_flag_and_every_unused_key_is_named():
    rows = [
        {"instruction": "Is it?", "output": "no", "label": "no"},
        {"question": "q", "answer": "a", "label": "billing", "feedback": "Too long.", "train_number": "ICE 5"},
        {"text": "Is it?", "label": 0},
        {"question": "Is it?", "Correct answer": "yes", "Wrong answer": "no"},
        {"messages": [user("q", sent="noon"), assistant([{"type": "text", "text": "a", "citations": [1]}])]},
    ]
    result = encode(rows)
    assert result.trained == [[f"{answer}{END}"] for answer in ("no", "a", "0", "yes", "a")]
    assert result.tally.objectives == {"sft": 5}
    assert set(result.tally.unused) == {
        "label",
        "feedback",
        "train_number",
        "Wrong answer",
        "message.sent",
        "part.citations",
    }
