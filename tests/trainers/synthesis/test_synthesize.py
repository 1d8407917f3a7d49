import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mixtune.cli.app import app
from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import Confinement
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import parse_spec
from mixtune_data.inspection import inspect_data
from mixtune_data.prepare import check_unchanged, prepare
from mixtune_data.streams import local_stream
from mixtune_data.synthesis.passages import passages
from mixtune_trainers.synthesis.ahead import write_ahead
from mixtune_trainers.synthesis.remote import RemoteWriter
from mixtune_trainers.synthesis.support import is_supported
from mixtune_trainers.synthesis.synthesize import Synthesizer
from tests.data.jobs import assistant, user, write_rows
from tests.support.local_run import LocalRun
from tests.trainers.synthesis.writer_server import plausible, writer_server

BOATS = ["Tern", "Gull", "Skua", "Puffin", "Gannet", "Fulmar"]


def handbook(folder, more=""):
    sections = (f"## {boat}\n\nBoat {boat} costs {100 + n} and has 7 seats.{more}" for n, boat in enumerate(BOATS))
    (folder / "boats.md").write_text("# Hire\n\n" + "\n\n".join(sections))
    return str(folder / "boats.md")


@pytest.fixture
def job(tmp_path, tiny_model):
    def make(path, synthesize, **settings):
        sources = [{"path": str(path), "synthesize": synthesize, **settings}]
        return parse_spec({"model": str(tiny_model), "sources": sources, "train": {"steps": 2}, "self_replay": False})

    return make


def written(spec, folder):
    ((file, remarks),) = write_ahead(spec, RunFolder(Location(folder / "run")), print)
    return [json.loads(line) for line in Path(file).read_text().splitlines()], "\n".join(map(str, remarks))


def prepared(spec, folder):
    run = RunFolder(Location(folder / "run"))
    return prepare(spec, run, print, local_stream, synthesize=Synthesizer(spec, run, print)).sources[0]


def test_passages_keep_their_headings_and_a_tables_head_and_lose_no_word():
    table = "|Boat|Price|\n|---|---|\n" + "".join(f"|Boat number {n} of the fleet|{n}|\n" for n in range(9))
    text = f"# Hire\n\n## Prices\n\n{table}\n## Rules\n\n```\n# no heading\n```\n\n" + "Keep to the channel. " * 20
    found = list(passages(text, 120))
    assert all(part.startswith("|Boat|Price|\n") for headings, part in found if headings == "Hire > Prices")
    assert [headings for headings, _ in found].count("Hire > Prices") > 1
    whole = "\n".join(part for _, part in found)
    assert (whole.count("of the fleet"), whole.count("Keep to the channel."), whole.count("# no heading")) == (9, 20, 1)


@pytest.mark.parametrize(
    ("answer", "supported"),
    [
        ("The kettle holds 1500 ml.", True),
        ("Its filters are made of steel.", True),
        ("水壶的滤网是钢制的", True),
        ("The kettle holds 150 ml.", False),
        ("The kettle is made of polished copper.", False),
        ("The kettle.", False),
    ],
)
def test_support(answer, supported):
    passage = "The kettle holds 1,500 ml. Its filter is made of steel. 水壶的滤网是钢制的。"
    assert is_supported("What about the kettle?", answer, passage) == supported


def test_a_yes_or_no_in_the_questions_own_words_is_supported_and_a_short_section_is_a_passage():
    assert is_supported("Can staff work from home?", "No, staff cannot work from home.", "Staff never work from home.")
    assert not is_supported("Can staff work from home?", "Yes, staff can work from home.", "Boats cost 340.")
    assert list(passages("# Tern\n## Price\n$340", 100)) == [("Tern > Price", "$340")]


def test_the_written_file_holds_what_redact_masks_only_masked(tmp_path, job):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Bill 4111 1111 1111 1111"}))
    with writer_server() as (server, _):
        [row], _ = written(job(tmp_path / "prompts.jsonl", server, redact=True), tmp_path)
    assert row["prompt"] == "Bill [CARD]"


def test_only_supported_answers_are_kept_in_several_wordings_with_their_passage(tmp_path, job, monkeypatch):
    monkeypatch.setenv("MIXTUNE_SYNTHESIS_API_KEY", "letmein")
    with writer_server() as (server, requests):
        rows, remarks = written(job(handbook(tmp_path), server), tmp_path)
    question = "What does boat Tern cost?"
    assert [row["question"] for row in rows[:3]] == [question, f"Please, {question}", f"Tell me: {question}"]
    text = "Boat Tern costs 100 and has 7 seats."
    origin = {"file": "boats.md", "line": 1, "headings": "Hire > Tern", "text": text, "passage": 1}
    assert rows[0] == {"question": question, "answer": "Boat Tern costs 100.", "written_by": "big", "origin": origin}
    assert len(rows) == 18
    assert "does not support: 12; questions that speak of the passage: 6" in remarks
    assert {(request["model"], request["key"]) for request in requests} == {("big", "Bearer letmein")}


def test_a_writer_that_passes_over_sentences_is_shown_them_alone(tmp_path, job):
    def only_the_first(asked):
        if found := re.search(r"Passage: (Boat (\w+) .*?\.)", asked) if "Question" not in asked else None:
            return f"Q: What of boat {found[2]}?\nA: {found[1]}\n" * 3 + f"Q: Who pays the captain?\nA: {found[1]}"
        return "Do you know what the boat is?"

    (tmp_path / "a.md").write_text("Boat Tern is green. Boat Gull has sails. Boat Skua is quick.")
    with writer_server(only_the_first) as (server, _):
        rows, _ = written(job(tmp_path / "a.md", server), tmp_path)
    assert [row["question"] for row in rows] == [f"What of boat {boat}?" for boat in BOATS[:3]]


def test_an_outage_or_a_changed_document_costs_only_what_is_missing(tmp_path, job, monkeypatch):
    monkeypatch.setattr(RemoteWriter, "at_once", 2)
    outage = writer_server(lambda asked: 503 if "Gannet" in asked else plausible(asked))
    with outage as (server, _), pytest.raises(RunError, match=r"status 503.*is kept"):
        written(job(handbook(tmp_path), server), tmp_path)

    def asked_about(path):
        with writer_server() as (server, requests):
            assert len(written(job(path, server), tmp_path)[0]) == 18
        return [boat for boat in BOATS if boat in str(requests)]

    path = tmp_path / "boats.md"
    assert asked_about(path) == ["Gannet", "Fulmar"]
    assert asked_about(path) == []
    path.write_text(path.read_text().replace("101", "150"))
    assert asked_about(path) == ["Gull"]


def test_a_persons_edits_are_trained_and_never_written_over(tmp_path, job):
    with writer_server() as (server, _):
        spec = job(handbook(tmp_path), server)
        (tmp_path / "job.json").write_text(json.dumps(spec.given()))
        result = CliRunner().invoke(app, ["synthesize", str(tmp_path / "job.json"), "-o", str(tmp_path / "run")])
        file = Path(result.stdout.strip())
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:5]))
        assert prepared(spec, tmp_path).rows_kept == 5
        with pytest.raises(UserError, match="was edited"):
            written(job(handbook(tmp_path), server | {"wordings": 2}), tmp_path)


def test_bare_prompts_get_answers_and_answered_rows_stay(tmp_path, job):
    def reply(asked):
        return {"long": ("Half", "length"), "rude": 400}.get(asked) or plausible(asked)

    rows = [{"prompt": asked, "stars": 5} for asked in ("hello", "long", "rude", "hello")]
    rows += [{"messages": [user("a"), assistant("b"), user("c")], "stars": 5}, {"prompt": "no", "stars": 1}]
    rows += [{"prompt": "known", "answer": "Mine", "stars": 5}]
    with writer_server(reply) as (server, requests):
        spec = job(write_rows(tmp_path / "asks.jsonl", rows), server, where="stars > 3", system="Be brief.")
        made, remarks = written(spec, tmp_path)
    assert [(row["answer"], "written_by" in row) for row in made] == [
        ("Said to hello", True),
        ("Said to c", True),
        ("Mine", False),
    ]
    assert "longer than max_tokens: 2" in remarks
    assert [request["messages"][0]["content"] for request in requests] == ["Be brief."] * 4
    assert prepared(spec, tmp_path).rows_kept == 3


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("asks.csv", "Question\nhello\n", {}),
        ("asks.csv", "Frage;Antwort\nhello;\n", {"columns": {"prompt": "Frage", "answer": "Antwort"}}),
        ("asks.txt", "hello\r\n\r\n", {"format": "prompt"}),
    ],
)
def test_prompts_may_be_a_table_or_lines(tmp_path, job, name, content, settings):
    (tmp_path / name).write_text(content)
    with writer_server() as (server, _):
        spec = job(tmp_path / name, server, **settings)
        assert "Said to hello" in written(spec, tmp_path)[0][0].values()
    assert prepared(spec, tmp_path).rows_kept == 1


def test_no_secret_is_sent(tmp_path, job):
    path = handbook(tmp_path, " Pay with 4111 1111 1111 1111.")
    with writer_server() as (server, requests):
        with pytest.raises(UserError, match="holds a card number"):
            written(job(path, server), tmp_path)
        assert requests == []
        assert len(written(job(path, server, redact=True, limit=2), tmp_path)[0]) == 6
    assert "[CARD]" in str(requests)
    assert "4111" not in str(requests)


def test_a_wrong_key_or_a_url_that_the_operator_has_not_allowed_is_the_users_to_mend(tmp_path, job, monkeypatch):
    with writer_server(lambda asked: 401) as (server, _):
        with pytest.raises(UserError, match=r"status 401.*MIXTUNE_SYNTHESIS_API_KEY"):
            written(job(handbook(tmp_path), server), tmp_path)
        for name, value in Confinement((str(tmp_path),)).as_environment().items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match="MIXTUNE_ALLOWED_JUDGES"):
            written(job(handbook(tmp_path), server), tmp_path)


def test_inspect_asks_no_model_and_sizes_the_run(tmp_path, job):
    inspection, _ = inspect_data(job(handbook(tmp_path), {"questions": 2}), 1, lambda progress: None)
    (source,) = inspection.sources
    assert (source.synthesis.passages, source.synthesis.samples[0].headings) == (6, "Hire > Tern")
    assert (source.rows_read, source.samples, inspection.plan.steps) == (36, [], 2)
    assert "stand-ins" not in inspection.model_dump_json()


def test_a_base_that_writes_nothing_of_use_stops_the_job(tmp_path, job):
    with pytest.raises(UserError, match=r"wrote no row that can be used .*no question: 1\)"):
        written(job(handbook(tmp_path), {"questions": 1}, limit=1), tmp_path)


def test_a_run_writes_its_rows_and_goes_on_from_another_place_without_the_writer(tmp_path, job):
    with writer_server() as (server, _):
        run = LocalRun(job(handbook(tmp_path), server), tmp_path / "run").train()
    assert (run.summary.status, run.plan.sources[0].rows_kept) == ("succeeded", 18)
    assert (run.plan.sources[0].metrics, run.plan.sources[0].labels) == (["chrf"], [])
    assert any("6 of 6 passages" in (event.reason or "") for event in run.events("status"))
    moved = RunFolder(Location(shutil.move(tmp_path / "run", tmp_path / "moved")))
    assert check_unchanged(moved.read_spec(), moved).sources[0].rows_kept == 18
    handbook(tmp_path, " New.")
    with pytest.raises(UserError, match=r"boats\.md has"):
        check_unchanged(moved.read_spec(), moved)
