"""`train.max_length` follows the rows, and a chat past it is split between turns."""

import random
import re

import pytest

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import parse_spec
from mixtune_data.prepare import prepare
from mixtune_data.streams import local_stream
from tests.data.jobs import Run, assistant, documents, encode, questions, source, user, words
from tests.data.templates import END, encoder_with
from tests.support.models import save_tiny_model

TOOLS = [{"type": "function", "function": {"name": "look_it_up"}}]


def random_chat(rng, exchanges):
    """Q3 is answered by A3, after calls such as C3.0, whose reply is R3.0."""
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(exchanges):
        messages.append(user(f"Q{turn}; {words(rng, rng.randint(1, 20))}"))
        for step in range(rng.choice([0, 0, 1, 12])):
            messages.append(assistant("", tool_calls=[{"name": "look_it_up", "arguments": {"n": f"C{turn}.{step};"}}]))
            messages.append({"role": "tool", "content": f"R{turn}.{step};"})
        messages.append(assistant(f"A{turn}; {words(rng, rng.randint(1, 20))}"))
    return {"messages": messages, "tools": TOOLS}


@pytest.mark.parametrize("seed", range(4))
def test_each_answer_of_a_split_chat_is_trained_once_and_whole_after_what_it_answers(seed):
    rng = random.Random(seed)
    row, length = random_chat(rng, 12), rng.randint(800, 1200)
    whole, result = (encode([row], encoder_with("qwen2_5"), max_length=limit) for limit in (10**6, length))

    assert len(result.examples) > 2
    assert max(example.tokens for example in result.examples) <= length
    assert [answer for part in result.trained for answer in part] == whole.trained[0]
    for text, answers in zip(result.texts, result.trained, strict=True):
        assert "Be brief." in text
        assert '{"type": "function", "function": {"name": "look_it_up"}}' in text
        for answer in answers:
            prompted_by = re.findall(r"[QR][\d.]+;", whole.texts[0].partition(answer)[0])[-1]
            question = "Q" + re.search(r"[AC](\d+)", answer)[1] + ";"
            before = text.partition(answer)[0]
            assert all(part in before for part in (question, prompted_by, prompted_by.replace("R", "C")))


def test_an_answer_whose_question_does_not_fit_is_left_out_and_the_others_are_trained():
    messages = [
        user("One?"),
        assistant("One."),
        user("river " * 80),
        assistant("Two."),
        user("Three?"),
        assistant("Three."),
    ]
    result = encode([{"messages": messages}], max_length=48)
    assert result.trained == [[f"One.{END}"], [f"Three.{END}"]]
    assert "answers_left_out" in result.tally.notes
    assert encode([{"messages": messages}], max_length=48, overflow="truncate").trained == [[f"One.{END}"]]
    assert encode([{"messages": messages}], max_length=48, system="river " * 80).skipped == {"no_targets": [1]}


def test_the_last_answer_alone_keeps_the_latest_turns_that_fit():
    messages = [one for turn in range(20) for one in (user(f"Q{turn};"), assistant(f"A{turn};"))]
    (latest,) = encode([{"messages": messages[-6:]}], train_on="last").ids
    assert encode([{"messages": messages}], max_length=len(latest) + 1, train_on="last").ids == [latest]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long_model"), max_position_embeddings=5000)


def exchanges(count):
    return {"messages": [user("the river?"), assistant("the mill " * 9)] * count}


def test_max_length_grows_for_a_supervised_row_and_plain_text_stays_in_short_pieces(tmp_path, long_model):
    books = documents(2, length=(3000, 3000))
    client = source(tmp_path, [*questions(3), exchanges(50), books[0]])
    general = source(tmp_path, [*books, exchanges(60)], "general", replay=True, holdout=0)
    run = Run(tmp_path, long_model, client, general, train={"batch_tokens": 100_000})
    lengths = sorted(example.tokens for example in run.examples())
    (needed,) = (example.tokens for example in encode([exchanges(50)]).examples)
    assert run.plan.spec.train.max_length == run.plan.longest == lengths[-1] == needed > 2048
    assert max(length for length in lengths if length != needed) == 2048


@pytest.mark.parametrize(
    ("count", "memory", "train", "expected"),
    [
        (1, 10**6, {}, 2048),
        (200, 10**6, {}, 5000),
        (200, 3000, {}, 3000),
        (200, 0, {}, 5000),
        (50, 300, {}, 300),
        (200, 300, {"max_length": 900}, 900),
    ],
)
def test_max_length_stays_within_the_context_and_the_memory_and_a_resume_keeps_it(
    tmp_path, long_model, count, memory, train, expected
):
    folder = RunFolder(Location(tmp_path / "run"))
    spec = parse_spec({"model": str(long_model), "sources": [source(tmp_path, [exchanges(count)])], "train": train})
    plan = prepare(spec, folder, print, local_stream, longest_fit=lambda _, tokens: min(tokens, memory))
    folder.write_spec(plan.spec)

    assert plan.spec.train.max_length == pytest.approx(expected, rel=0.03)
    assert plan.longest <= expected
    assert plan.sources[0].train.loss_tokens == count * encode([exchanges(1)]).examples[0].loss_tokens
    assert prepare(spec, folder, print, longest_fit=lambda *_: 100).spec.train.max_length == plan.spec.train.max_length


def test_memory_that_would_cut_many_answers_stops_the_job(tmp_path, long_model):
    rows = [*questions(3), {"question": "q", "answer": "the mill " * 200}]
    spec = parse_spec({"model": str(long_model), "sources": [source(tmp_path, rows)]})
    with pytest.raises(UserError, match=r"answers of 1 of 4 rows.*`train\.max_length: 200`"):
        prepare(spec, RunFolder(Location(tmp_path / "run")), print, longest_fit=lambda _, tokens: min(tokens, 200))
