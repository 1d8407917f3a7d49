import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mixtune.cli.app import app
from mixtune.spec import parse_spec
from mixtune_data.inspection import inspect_data
from tests.data.jobs import Run, documents, jsonl, questions, write_rows
from tests.data.templates import END, trl_template


@pytest.fixture
def job(tmp_path, tiny_model):
    rows = [{"question": "[bold]Où?[/bold] \x1b[2J", "answer": "Ici 😀"}, *questions(30), *questions(2)]
    (tmp_path / "client.jsonl").write_text("\n" + jsonl(rows) + "{broken\n", encoding="utf-8")
    client = {"name": "[red]client", "path": str(tmp_path / "client.jsonl"), "weight": 0.45}
    general = {
        "name": "general",
        "path": write_rows(tmp_path / "general.jsonl", documents(40)),
        "weight": 0.55,
        "replay": True,
    }
    return {"model": str(tiny_model), "sources": [client, general], "train": {"batch_tokens": 512, "epochs": 1}}


def inspect(folder, job, *options):
    (folder / "job.json").write_text(json.dumps(job))
    return CliRunner().invoke(app, ["inspect", str(folder / "job.json"), *options], catch_exceptions=False)


def test_the_json_shows_what_training_then_gets(tmp_path, tiny_model, job):
    done = inspect(tmp_path, job, "--json", "--samples", "33", "--hardware", "2x24GB")
    report = json.loads(done.stdout)
    client, general = report["sources"]
    run = Run(tmp_path, tiny_model, *job["sources"], train=job["train"])

    assert done.exit_code == 0
    expected = {"format": "prompt", "rows_read": 34, "rows_kept": 33, "duplicates": 2, "skipped": {"invalid_json": 1}}
    assert {key: client[key] for key in expected} == expected
    assert (client["sampled"], general["sampled"]) == (False, True)
    assert sum(length["rows"] for length in client["lengths"]) == 33
    assert client["tokens"] == sum(len(sample["input_ids"]) for sample in client["samples"])
    assert client["loss_tokens"] == sum(sum(sample["loss_mask"]) for sample in client["samples"])
    assert client["samples"][0]["segments"][1] == {"text": f"Ici 😀{END}", "trained": True}
    shown = {f"client.jsonl:{sample['line']}": sample for sample in client["samples"]}
    trained = [example for example in run.examples() if example.source == "[red]client"]
    assert len(trained) == 33 - client["rows_held_out"]
    for example in trained:
        assert shown[example.origin]["input_ids"] == example.input_ids.tolist()
        assert shown[example.origin]["loss_mask"] == example.loss_mask.tolist()
    assert report["plan"]["steps"] == pytest.approx(len(run.batches()), abs=1)
    assert report["plan"]["sources"]["general"]["shares"]["loss_tokens"] == pytest.approx(0.55, abs=0.01)
    assert report["plan"]["compute"]["settings"]["workers"] == 2
    assert ("warning", 35) in [(problem["level"], problem["line"]) for problem in report["problems"]]


def test_the_text_marks_what_is_trained_and_keeps_users_text_as_text(tmp_path, job):
    shown = inspect(tmp_path, job).stdout
    assert f"⟦Ici 😀{END}⟧" in shown
    assert "[bold]Où?[/bold] \\x1b[2J" in shown
    assert "Source '[red]client', client.jsonl line 35" in shown
    assert "A worker needs about" in shown


def test_a_pair_is_shown_as_its_prompt_and_both_answers(tmp_path, job):
    rows = [{"prompt": "Where?", "chosen": "Here.", "rejected": "Nowhere at all.", "id": 1}]
    job["sources"] = [{"name": "pairs", "path": write_rows(tmp_path / "pairs.jsonl", rows)}]
    (report,) = json.loads(inspect(tmp_path, job, "--json").stdout)["sources"]
    (sample,) = report["samples"]
    assert (report["objective"], report["unused"], report["preference"]["longer_wins"]) == ("dpo", {"id": 1}, 0)
    assert sample["segments"] == [{"text": f"<|im_start|>user\nWhere?{END}\n<|im_start|>assistant\n", "trained": False}]
    assert sample["answers"] == [
        {"good": True, "segments": [{"text": f"Here.{END}", "trained": True}]},
        {"good": False, "segments": [{"text": f"Nowhere at all.{END}", "trained": True}]},
    ]
    shown = " ".join(inspect(tmp_path, job).stdout.split())
    assert "Objective dpo: 1 chosen and 1 rejected" in shown
    assert f"chosen answer ⟦Here.{END}⟧ rejected answer ⟦Nowhere at all.{END}⟧" in shown


@pytest.mark.parametrize(
    ("change", "options", "params"),
    [
        (
            {"sources": [{"name": name, "path": "gone.jsonl"} for name in "ab"]},
            [],
            ["sources[0].path", "sources[1].path"],
        ),
        ({"trian": {}}, [], ["trian"]),
        ({"tune": {"method": "full", "freeze": ["nothing"]}}, [], ["tune.freeze"]),
        ({}, ["--hardware", "lots"], ["hardware"]),
    ],
)
def test_errors_exit_with_2_and_are_still_json(tmp_path, job, change, options, params):
    done = inspect(tmp_path, job | change, "--json", *options)
    errors = [problem["param"] for problem in json.loads(done.stdout)["problems"] if problem["level"] == "error"]
    assert done.exit_code == 2
    assert len(errors) == len(params)
    assert all(error.startswith(param) for error, param in zip(errors, params, strict=True))


REAL_FILES = {
    "gsm8k_test.jsonl": 1319,
    "toy_chat_fine_tuning.jsonl": 5,
    "drone_training.jsonl": 103,
    "fastchat_dummy_conversation.json": 500,
    "glaive_toolcall_en_demo.json": 300,
    "TruthfulQA.csv": 817,
    "c4_sample.jsonl": 1000,
    "c4_demo.jsonl": 300,
    "pile_nih.jsonl": 10,
    "pile_uspto.jsonl": 10,
    "banking77_test.csv": 3080,
    "dpo_en_demo.json": 300,
    "kto_en_demo.json": 300,
}


@pytest.mark.slow
@pytest.mark.skipif("MIXTUNE_TEST_DATA" not in os.environ, reason="MIXTUNE_TEST_DATA names no folder of real data")
def test_public_datasets_pass_with_every_row(tiny_model):
    sources = [{"name": name, "path": str(Path(os.environ["MIXTUNE_TEST_DATA"], name))} for name in REAL_FILES]
    model = {"path": str(tiny_model), "chat_template": trl_template("qwen2_5")}
    inspection, _ = inspect_data(
        parse_spec({"model": model, "sources": sources, "train": {"max_length": 10**6}}), 0, print
    )
    assert not inspection.failed
    assert {source.name: source.rows_kept for source in inspection.sources} == REAL_FILES
    read_as = {source.name: (source.format, source.objective) for source in inspection.sources}
    assert read_as["c4_sample.jsonl"] == ("text", "sft")
    assert read_as["banking77_test.csv"] == ("label", "sft")
    assert (read_as["dpo_en_demo.json"], read_as["kto_en_demo.json"]) == (("chat", "dpo"), ("chat", "kto"))
