"""`where`, `limit`, `dedupe`, and the `split` of a glob."""

import random

import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune_data.inspection import inspect_data
from mixtune_data.prepare import load_held_out
from tests.data.jobs import Run, encode, questions, read, source, write_rows

TICKETS = """question,answer,Rating,lang,Is Solved,Created At,tags
a,x,5,en,TRUE,2026-01-31 09:00,"[""vip"", ""new""]"
b,x,10,de,false,2026-02-01,[]
c,x,3.5, en ,no,2025-12-24,
d,x,,fr,yes,,"[""vips""]"
"""


def inspected(model, *sources):
    return inspect_data(parse_spec({"model": str(model), "sources": sources}), 0, lambda progress: None)[0]


def lines(run):
    held_out = [example for examples in load_held_out(run.folder).values() for example in examples]
    return sorted({int(example.origin.rpartition(":")[2]) for example in [*run.examples(), *held_out]})


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("rating >= 4 and lang == 'en'", "a"),
        ("rating > 4", "ab"),
        ("lang == 'EN' or 'VIPS' in tags or 'E' in lang and rating > 20", "acd"),
        ("rating < 4 or rating == null", "cd"),
        ("rating != 5", "bcd"),
        ("4 <= rating * 2 - 2 <= 8", "ac"),
        ("rating and lang in ['en', 'fr']", "ac"),
        ("rating and not is_solved", "bc"),
        ("rating and column('Is Solved') == true", "a"),
        ("rating and created_at <= '2026-01-31'", "ac"),
        ("'vip' in tags or rating == 0", "a"),
        ("rating and 'e' in lower(lang) and len(lang) == 2", "ab"),
    ],
)
def test_where_compares_cells_by_what_they_spell(tmp_path, where, kept):
    (tmp_path / "tickets.csv").write_text(TICKETS)
    result = read(tmp_path / "tickets.csv", where=where)
    assert "".join("..abcd"[line] for line in result.lines) == kept
    assert result.tally.skipped == {"where": 4 - len(kept)}


def test_where_reaches_nested_values_and_never_guesses():
    rows = [
        {"text": "x", "meta": {"n": n, "on": [day]}} for n, day in ((1, "2026-03-01"), ("4,5", ""), (2, "1/2/2026"))
    ]
    result = encode(rows, where="meta.n > 0 and meta['on'][-1] > '2026-01-01'")
    assert (result.lines, result.skipped) == ([1], {"where_failed": [2, 3]})
    assert encode([{"text": "x"}], where="text.upper or text.__class__").skipped == {"where": [1]}


def test_where_reads_a_date_in_any_spelling_that_has_one_meaning():
    same = ["2026/03/04", "2026.3.4", "2026-3-4", "4 Mar 2026", "04-MAR-2026", "March 4, 2026"]
    later = ["14.03.2026", "3/14/2026 1:30 PM"]
    rows = [{"text": "x", "day": day} for day in (*same, *later, "4/3/2026", "46085", "31/02/2026")]
    result = encode(rows, where="day > '2026-03-04'")
    assert (result.lines, result.tally.skipped) == ([7, 8], {"where": 6, "where_failed": 3})
    assert "'4/3/2026' may begin with the day or the month" in result.detail("where_failed")
    assert encode(rows, where="day == '2026-03-04'").lines == [1, 2, 3, 4, 5, 6]
    assert encode(rows[:8], where="day < '10 March 2026'").lines == [1, 2, 3, 4, 5, 6]


def test_where_settles_a_rating_and_a_split_but_leaves_verdicts_their_meaning():
    row = {"question": "q", "answer": "a"}
    assert encode([row | {"split": "test", "score": 0.7}], where="split == 'test' and score > 0.5").lines == [1]
    assert encode([row | {"thumbs": "down"}], where="thumbs != null", objective="sft").skipped == {"bad_answer": [1]}


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("lang = 'en'", "compare with =="),
        ("a > 1 AND b > 1", "small letters"),
        ("(a > 1) & (b > 1)", "small letters"),
        ("Is Solved == 1", "spaces as _"),
        ("lang == “en”", "straight quotes"),
        ("'rating' > 4", "name a column"),
        ("print(a)", "call only"),
        ("a.lower() == 'x'", "call only"),
        ("[x for x in a]", "only compare"),
        ("a > 9 ** 9", "only compare"),
        ("not " * 100 + "a", "shorter"),
    ],
)
def test_a_condition_that_is_none_is_refused_with_the_spec(where, advice):
    with pytest.raises(UserError, match=rf"sources\[0\]\.where .*{advice}"):
        parse_spec({"model": "m", "sources": [{"path": "p", "where": where}]})


def test_a_misspelt_column_stops_the_job_even_if_it_would_keep_every_row(tmp_path, tiny_model):
    rows = source(tmp_path, [row | {"lang": "en"} for row in questions(5)], where="lnag != 'de'")
    with pytest.raises(UserError, match=r"where names 'lnag'.*'lang'") as refusal:
        Run(tmp_path, tiny_model, rows)
    assert refusal.value.param == "sources[0].where"


@pytest.mark.parametrize("stream", [False, True])
def test_limit_draws_from_all_over_the_rows_that_where_keeps_by_the_seed(tmp_path, tiny_model, stream, monkeypatch):
    monkeypatch.setattr("mixtune_data.rows.windows.WINDOW_ROWS", 100)
    rows = [row | {"n": n % 2} for n, row in enumerate(questions(240))]
    settings = source(tmp_path, rows, where="n == 0", limit=30, stream=stream)
    first, again, other = (Run(tmp_path, tiny_model, settings, seed=seed) for seed in (1, 1, 2))
    assert lines(first) == lines(again) != lines(other)
    assert len(lines(first)) == 30
    assert {line % 2 for line in lines(first)} == {1}
    assert {line // 80 for line in lines(first)} == {0, 1, 2}
    plan = first.plan.sources[0]
    assert plan.rows_read == 100 if stream else plan.skipped == {"where": 120, "limit": 90}
    first.prepare_again({})


def tickets():
    """Under one long instruction. Rows 61 to 65 repeat earlier ones, or look as if they did."""
    rng = random.Random(0)

    def text(count):
        return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(count))

    instruction = text(80)
    rows = [{"question": f"{instruction} {text(20)}", "answer": f"{text(25)} 40"} for _ in range(60)]
    return [
        *rows,
        rows[0],
        {"question": rows[1]["question"].upper() + " ok", "answer": rows[1]["answer"] + "!"},
        rows[2] | {"answer": text(20)},
        {"question": rows[3]["question"] + " ok", "answer": rows[3]["answer"].replace("40", "45")},
        rows[4] | {"question": f"{instruction} {text(20)}"},
    ]


def test_inspect_tells_exact_and_near_duplicates_from_other_answers(tmp_path, tiny_model):
    inspection = inspected(tiny_model, source(tmp_path, tickets()))
    report = inspection.sources[0]
    assert (report.duplicates, report.near_duplicates, report.other_answers) == (1, 1, 1)
    assert "rows.jsonl line 3 and rows.jsonl line 63" in str([*map(str, inspection.problems)])


@pytest.mark.parametrize(("dedupe", "kept"), [(True, [62, 63]), ("near", [63]), ("prompt", [])])
def test_dedupe_keeps_the_first(tmp_path, tiny_model, dedupe, kept):
    run = Run(tmp_path, tiny_model, source(tmp_path, tickets(), dedupe=dedupe, holdout=0))
    assert lines(run) == [*range(1, 61), *kept, 64, 65]
    assert run.plan.sources[0].skipped == {"dedupe": 3 - len(kept)}


def test_long_texts_that_only_begin_alike_are_no_duplicates(tmp_path, tiny_model):
    first, second, third, fourth = (row["answer"] * 2 for row in tickets()[:4])
    rows = [{"text": first + rest} for rest in (second + third, fourth, second + third + " The end.")]
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, dedupe="near"), train={"max_length": 64})
    assert lines(run) == [1, 2]


def test_dedupe_refuses_what_it_cannot_do(tmp_path, tiny_model):
    with pytest.raises(UserError, match="this source is streamed"):
        Run(tmp_path, tiny_model, source(tmp_path, questions(5), dedupe=True, stream=True))
    rated = [{"prompt": "q", "completion": answer, "label": answer == "a"} for answer in "ab"]
    with pytest.raises(UserError, match="answers that are compared"):
        Run(tmp_path, tiny_model, source(tmp_path, rated, dedupe="prompt"))


def test_a_glob_gives_the_split_that_is_asked_for(tmp_path):
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])

    def texts(pattern, **settings):
        return read(tmp_path / pattern, eos=False, **settings).trained

    assert len(texts("*.jsonl")) == 2
    assert texts("*.jsonl", split="test") == texts("test.jsonl")
    assert texts("*.jsonl", split="train") == texts("train.jsonl")
    with pytest.raises(UserError, match=r"no split validation.*test, train"):
        texts("*.jsonl", split="validation")
    with pytest.raises(UserError, match="no subsets"):
        texts("*.jsonl", subset="en")
