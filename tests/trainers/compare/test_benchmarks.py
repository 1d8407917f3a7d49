"""The real lm-eval, on tasks over local files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from mixtune.errors import UserError
from mixtune.runs import written
from mixtune.runs.confinement import Confinement
from mixtune.spec import parse_spec
from mixtune_trainers.compare import benchmarks, harness
from tests.data.jobs import WORDS, questions, source, write_rows
from tests.support.local_run import LocalRun

CHOICES = [{"q": f"{word} {n}", "options": WORDS[n : n + 3], "gold": n % 3} for n, word in enumerate(WORDS[:12])]


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def task(folder, rows=CHOICES, **settings):
    settings = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_rows(folder / "words.jsonl", rows)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
        **settings,
    }
    (folder / "words.yaml").write_text(json.dumps(settings))
    return str(folder / "words.yaml")


def test_a_run_reports_what_lm_eval_itself_gives_for_the_base_and_the_delivered_model(tmp_path, tiny_model):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    file = task(tmp_path, metric_list=[{"metric": "acc"}, {"metric": "brier_score"}])
    settings = {"train": {"steps": 2, "learning_rate": 0.05}, "eval": {"benchmarks": file}}
    spec = parse_spec({"model": str(tiny_model), "sources": [source(tmp_path, questions(8))], **settings})
    run = LocalRun(spec, tmp_path / "run").train(deliver=True)
    figures = run.summary.benchmarks["words"]
    for side, adapter in (("before", {}), ("after", {"peft": str(run.folder.model)})):
        model = {"pretrained": str(tiny_model), "dtype": "float32", **adapter}
        manager = TaskManager(include_defaults=False)
        plain = simple_evaluate("hf", model, [file], device="cpu", task_manager=manager, bootstrap_iters=0)
        for name in ("acc", "brier_score"):
            assert getattr(figures[name], side) == pytest.approx(plain["results"]["words"][f"{name},none"], abs=1e-4)
    assert figures["brier_score"].before != figures["brier_score"].after
    assert (figures["acc"].rows, figures["brier_score"].interval) == (12, None)
    row = f"| words | acc | 12 | {figures['acc'].before:.4g} | {figures['acc'].after:.4g} |"
    assert row in (run.folder.model.local / "README.md").read_text()
    assert not written.files_of(run.folder).foreign(["model/*"])
    assert figures["acc"].interval is not None
    assert "words" in run.folder.report_file.read_bytes().decode()


def test_the_base_is_asked_again_only_when_its_weights_or_the_questions_change(run, tmp_path, tiny_model, monkeypatch):
    base, loads, load = shutil.copytree(tiny_model, tmp_path / "base"), [], harness.load_module
    monkeypatch.setattr(harness, "load_module", lambda model, device: loads.append(model.path) or load(model, device))

    def measured(**changes):
        loads.clear()
        spec = run.spec.changed(
            {"model.path": str(base), "eval.benchmarks": [task(tmp_path, **changes)], "eval.benchmark_rows": 8}
        )
        return benchmarks.run_benchmarks(spec, run.folder, pytest.fail, lambda: None)["words"]["acc"], str(
            base
        ) in loads

    first, was_loaded = measured()
    assert (first.rows, first.sampled_from, was_loaded) == (8, 12, True)
    assert measured() == (first, False)
    assert measured(doc_to_text="Well, {{q}}")[1]
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + torch.eye(len(weights["model.norm.weight"]))[0]
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert measured()[1]


@pytest.mark.parametrize("aggregated", [True, False])
def test_a_group_is_one_line_if_it_has_a_figure_of_its_own(run, tmp_path, monkeypatch, aggregated):
    from lm_eval.tasks import TaskManager

    for name in ("one", "two"):
        Path(task(tmp_path, task=name)).rename(tmp_path / f"{name}.yaml")
    together = {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]} if aggregated else {}
    (tmp_path / "both.yaml").write_text(json.dumps({"group": "both", "task": ["one", "two"], **together}))
    local = TaskManager(include_path=tmp_path, include_defaults=False)  # lm-eval's own groups need the Hub.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda include_defaults: local)
    spec = run.spec.changed({"eval.benchmarks": ["both"]})
    found = benchmarks.run_benchmarks(spec, run.folder, pytest.fail, lambda: None)
    assert [figures["acc"].rows for figures in found.values()] == ([24] if aggregated else [12, 12])
    assert all(figures["acc"].interval for figures in found.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("extra", r"pip install 'mixtune\[benchmarks\]'"),
        ("data", "its data cannot be loaded"),
        ("service", "a task file is code"),
        ("unsafe", "runs code that the model writes"),
        pytest.param("name", "'helaswag', which is no task of lm-eval. Did you mean hellaswag", marks=pytest.mark.slow),
    ],
)
def test_a_benchmark_that_cannot_run_is_refused_before_training(tmp_path, tiny_model, monkeypatch, fault, message):
    entry = "helaswag" if fault == "name" else task(tmp_path, unsafe_code=fault == "unsafe")
    if fault == "extra":
        monkeypatch.setattr(benchmarks, "find_spec", lambda name: None)
    if fault == "data":
        (tmp_path / "words.jsonl").unlink()
    for name, value in Confinement(("/",)).as_environment().items() if fault == "service" else ():
        monkeypatch.setenv(name, value)
    spec = {"model": str(tiny_model), "sources": [source(tmp_path, questions(8))], "eval": {"benchmarks": [entry]}}
    run = LocalRun(parse_spec(spec), tmp_path / "run")
    with pytest.raises(UserError, match=message):
        run.train()
    assert not run.events("step")
