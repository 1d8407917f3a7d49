"""Keys and personal details. The keys are made up, and put together here so that no scanner takes them for real."""

import json

import pytest

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.encoder import Recipe
from mixtune_data.prepare import load_held_out
from mixtune_data.rows.shapes import read_row
from mixtune_data.rows.windows import RawRow
from mixtune_data.sensitive.patterns import findings
from mixtune_data.sensitive.screen import Screen
from tests.data.jobs import Result, Run, assistant, documents, questions, source, tiny_encoder, user, write_rows

RANDOM = "a1B2c3D4e5F6g7H8i9J0kLmNoPqRsTuVwXyZ"
KEY, CARD = "ghp_" + RANDOM, "4111 1111 1111 1111"


@pytest.mark.parametrize(
    ("before", "value", "kind"),
    [
        ("use ", KEY, "keys"),
        ("KEY=", "sk-proj-" + RANDOM, "keys"),
        ("id ", "AKIA" + RANDOM[:16].upper(), "keys"),
        ('"api_key": "', RANDOM, "keys"),
        ("Authorization: Bearer ", RANDOM, "keys"),
        ("", "-----BEGIN RSA " + f"PRIVATE KEY-----\n{RANDOM * 2}\n{RANDOM}==\n-----END RSA PRIVATE KEY-----", "keys"),
        ("**API key:** `", RANDOM, "keys"),
        ("failed\\n", KEY, "keys"),
        ("card ", CARD, "cards"),
        ("Bob,1,", "4111111111111111", "cards"),
        ("**Account number:** ", "12345678", "accounts"),
        ("| Phone | ", "030 1234 5678", "phones"),
        ("卡号", "5555555555554444", "cards"),
        ("", "3782-822463-10005", "cards"),
        ("IBAN ", "DE89 3704 0044 0532 0130 00", "accounts"),
        ("my account number is ", "12345678", "accounts"),
        ("write to <", "ann.o'neil+x@mail.example.co.uk", "emails"),
        ("ring ", "+44 20 7946 0958", "phones"),
        ("at ", "(415) 555-0132", "phones"),
        ("Tel.: ", "030 901820 11", "phones"),
    ],
)
def test_a_value_is_found_whole(before, value, kind):
    text = f"{before}{value}. Thanks"
    assert [(text[start:end], found) for start, end, found in findings(text)] == [(value, kind)]


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112 fails the check, and so does DE89 3704 0044 0532 0130 01",
        "0.4111111111111111, /orders/4111111111111111 and 1234 4111 1111 1111 1111",
        f"sk-{'x' * 48}, api_key=YOUR_API_KEY_GOES_HERE and task-{RANDOM}",
        "A file starts with -----BEGIN " + "PRIVATE KEY----- and must be kept safe.",
        "logo@2x.png, react@18.2.0, 2026-01-31 10:20:30, 192.168.100.1001, 5+123456789 or +1200000.50",
    ],
)
def test_what_only_looks_alike_is_not(text):
    assert findings(text) == []


def masked(*rows, **settings):
    recipe = Recipe(SourceSpec(path="rows", redact=True, **settings), 4096, 4096, screened=True)
    raw = [RawRow(0, line, json.dumps(row).encode()) for line, row in enumerate(rows, 1)]
    return Result([tiny_encoder().encode(raw, recipe)], tiny_encoder())


def test_masks_reach_all_that_the_model_sees_and_leave_the_answer_where_it_was():
    completion = masked({"prompt": f"Pay with {CARD}: ", "completion": "ask a@b.org"}, format="completion", eos=False)
    assert completion.answers[0][0].endswith("Pay with [CARD]:[ ask [EMAIL]]")
    call = {"function": {"name": "pay", "arguments": {"card": 4111111111111111, "account_number": "12345678", "n": 2}}}
    row, settings = {"messages": [user(KEY), assistant("", tool_calls=[call])]}, SourceSpec(path="p", redact=True)
    (chat,) = Screen(settings.redact).shapes(read_row(row, settings, has_template=True, version=2).shapes)
    assert chat.messages[0].content == "[KEY]"
    assert chat.messages[1].calls[0].arguments == {"card": "[CARD]", "account_number": "[ACCOUNT]", "n": 2}
    assert CARD not in masked({"prompt": "q", "chosen": "a", "rejected": CARD}).texts[0]


def test_keys_and_cards_stop_a_job_until_the_spec_decides(tmp_path, tiny_model):
    rows = [*questions(3), *({"question": "q", "answer": value} for value in (KEY, CARD, "a@b.org"))]
    with pytest.raises(UserError, match=r"line 4: .*begins with ghp_.*line 5.*keys: mask, cards: mask") as refusal:
        Run(tmp_path, tiny_model, source(tmp_path, rows))
    assert RANDOM[:4] not in str(refusal.value)
    with pytest.raises(UserError, match=r"line 5: .*ends in 1111.*\{cards: mask\}"):
        Run(tmp_path, tiny_model, source(tmp_path, rows, redact=["keys"]))

    run = Run(tmp_path, tiny_model, source(tmp_path, rows, redact={"keys": "drop", "cards": "mask"}))
    text = "".join(tiny_encoder().codec.decode(example.input_ids.tolist()) for example in run.examples())
    assert [value in text for value in (KEY, CARD, "[CARD]", "a@b.org")] == [False, False, True, True]
    assert run.plan.sources[0].skipped == {"redact": 1}
    assert "1 row holds an e-mail address, which the model may repeat: rows.jsonl line 6" in run.warnings
    assert "e-mail" not in Run(tmp_path, tiny_model, source(tmp_path, rows, redact=False)).warnings


def test_what_is_not_trained_as_the_clients_stops_nothing(tmp_path, tiny_model):
    test_file = write_rows(tmp_path / "test.jsonl", [{"question": KEY, "answer": "a@b.org"}])
    own = source(tmp_path, [row | {"card": CARD} for row in questions(5)], eval_path=test_file, redact="emails")
    run = Run(tmp_path, tiny_model, own, source(tmp_path, [*documents(5), {"text": KEY}], "pile", replay=True))
    assert [plan.skipped for plan in run.plan.sources] == [{}, {}]
    assert "[EMAIL]" in tiny_encoder().codec.decode(load_held_out(run.folder)["rows"][0].input_ids.tolist())


def test_a_stream_skips_a_key_that_its_sample_missed_unless_it_began_before_they_were_sought(tmp_path, tiny_model):
    rows = source(tmp_path, [{"text": "x" * len(KEY)}, *documents(5)], stream=True)
    run = Run(tmp_path, tiny_model, rows)
    write_rows(tmp_path / "rows.jsonl", [{"text": KEY}, *documents(5)])
    assert len(run.examples()) == 5
    run.plan.sources[0] = run.plan.sources[0].model_copy(update={"screened": False})
    assert len(run.examples()) == 6
