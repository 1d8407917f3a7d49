"""The spec that goes on from a job, and what the next run's report says of the earlier task."""

import pytest

from mixtune.runs.storage import Location
from mixtune.runs.summary import Metric, SourceSummary
from mixtune.spec import parse_spec
from mixtune_data.prepare import prepare
from mixtune_data.store import load_held_out
from mixtune_data.synthesis.written_rows import listing_of, stand_ins
from mixtune_service.inputs import located
from mixtune_trainers.report.earlier import earlier_tasks, kept_in_words
from tests.service.site import SOURCES
from tests.support.local_run import LocalRun
from tests.support.runs import write_rows

REPLAY = {"name": "web", "path": "hf://datasets/a/b", "replay": True}


@pytest.fixture
def site(make_site, tiny_model):
    return make_site(allowed_paths=str(tiny_model))


def upload(http, file):
    return http.post("/v1/files", files={"file": (file.name, file.read_bytes())}).json()["id"]


def test_the_next_run_scores_the_rows_that_the_first_held_out_and_says_that_its_task_was_lost(
    site, http, tiny_model, tmp_path
):
    train = {"steps": 10, "batch_examples": 8, "learning_rate": 0.02}
    common = {"self_replay": False, "compute": {"precision": "fp32"}, "eval": {"every": 10}}

    def source(name, answer):
        rows = [{"question": f"{name} {n * 7919 % 1000} {n * n}?", "answer": answer} for n in range(120)]
        return {"name": name, "path": upload(http, write_rows(tmp_path / f"{name}.jsonl", rows)), "metrics": []}

    first = site.start(model=str(tiny_model), sources=[source("faq", "the morning")], train=train, **common)
    run = site.run(first)
    LocalRun(located(parse_spec(site.job(first).spec), site.store), str(run)).train(deliver=True)
    site.end(first, "SUCCEEDED", 0)

    settings = http.get(f"/v1/jobs/{first}/further").json()["spec"]
    assert "steps" not in settings["train"]
    settings |= {"sources": [*settings["sources"], source("returns", "green apples")], "train": train}
    second = LocalRun(located(parse_spec(settings), site.store), tmp_path / "second").train(deliver=True)
    origins = [{one.origin for one in load_held_out(folder)["faq"]} for folder in (run, second.folder)]
    assert origins[0] == origins[1]
    before = second.summary.sources["faq"].eval_loss_before
    assert before == pytest.approx(run.read_summary().sources["faq"].eval_loss_after, abs=1e-4)
    assert second.summary.verdict.startswith("The earlier task, faq, was not kept")
    assert "was not kept" in second.folder.report_file.read_bytes().decode()


def test_of_labelled_rows_the_same_are_held_out_and_a_deleted_upload_is_left_out(site, http, tiny_model, tmp_path):
    rows = [{"text": f"{n * 7919 % 1000} ticket {n * n}", "label": "abc"[n % 7 % 3]} for n in range(90)]
    files = [upload(http, write_rows(tmp_path / f"{n}.jsonl", rows[n:][:: 1 + 9 * n])) for n in range(2)]
    sources = [{"name": "tickets", "path": files[0]}, {"name": "old", "path": files[1], "weight": 0}]
    job = site.start(model=str(tiny_model), sources=sources)
    assert http.get(f"/v1/jobs/{job}/further").status_code == 409
    prepare(located(parse_spec(site.job(job).spec), site.store), site.run(job), print)
    site.succeed(job)
    http.delete(f"/v1/files/{files[1]}")

    further = http.get(f"/v1/jobs/{job}/further").json()
    assert "# The source 'old' is left out" in further["yaml"]
    new = {"path": str(write_rows(tmp_path / "new.jsonl", [{"question": "a", "answer": "b"}]))}
    spec = parse_spec({"model": str(tiny_model), "sources": [*further["spec"]["sources"], new]})
    second = LocalRun(spec, tmp_path / "second").folder
    prepare(located(spec, site.store), second, print)
    origins = [{one.origin for one in load_held_out(folder)["tickets"]} for folder in (site.run(job), second)]
    assert origins[0] == origins[1]


def test_rows_that_a_model_wrote_are_watched_as_they_were_written(site, http, tiny_model, tmp_path):
    texts = write_rows(tmp_path / "a.jsonl", [{"text": f"Rule {n}: {n * 7919} apples. " * 9} for n in range(12)])
    source = {"name": "hand book", "path": upload(http, texts), "synthesize": {"questions": 2, "wordings": 1}}
    job = site.start(model=str(tiny_model), sources=[source])

    def write(index, source, material):
        rows = site.run(job).synthesized_rows(index, source.name)
        Location(stand_ins(tmp_path, index, source, material).files[0].url).copy_to(rows)
        return listing_of(str(rows), rows.size(), [])

    prepare(located(parse_spec(site.job(job).spec), site.store), site.run(job), print, synthesize=write)
    site.succeed(job)
    (watched,) = http.get(f"/v1/jobs/{job}/further").json()["spec"]["sources"]
    settings = {"model": str(tiny_model), "sources": [watched, {"name": "new", "path": source["path"]}]}
    second = site.job(http.post("/v1/jobs", json=settings).json()["id"])
    assert job in site.store.jobs.needed_ids(second)
    plan = prepare(located(parse_spec(second.spec), site.store), site.run(second.id), print)
    origins = [{one.origin for one in load_held_out(site.run(one))["hand book"]} for one in (job, second.id)]
    assert origins[0] == origins[1]
    after_it = plan.spec.changed({"model.path": str(site.run(job).model)})
    site.run(job).write_spec(plan.spec)
    assert earlier_tasks(plan.model_copy(update={"spec": after_it})) == ["hand book"]
    refused = http.post("/v1/jobs", json=settings | {"sources": [watched, SOURCES[0]]}, headers=site.key("blue"))
    assert "There is no job" in refused.text


def test_replay_keeps_its_share_and_the_earlier_results_place_is_not_carried(site, http):
    sources = [SOURCES[0] | {"weight": 3}, REPLAY | {"weight": 1}]
    job = site.start(sources=sources, tune={"rank": 4}, export={"merge": True}, eval={"select": "client/accuracy"})
    site.succeed(job)
    assert http.get(f"/v1/jobs/{job}/further").json()["spec"] == {
        "model": f"job:{job}",
        "sources": [SOURCES[0] | {"weight": 0}, REPLAY | {"weight": 0.25}],
        "tune": {"rank": 4},
    }


def summary(role="watched", **figures):
    return SourceSummary(requested_share=0, realized_share=0, passes=0, skipped={}, role=role, eval_rows=50, **figures)


@pytest.mark.parametrize(
    ("accuracy", "interval", "words"),
    [(0.89, (-0.05, 0.03), "was kept"), (0.8, (-0.22, 0.02), "may have suffered"), (0.5, (-0.5, -0.3), "was not kept")],
)
def test_a_task_with_a_metric_is_judged_by_that_and_not_by_its_loss(accuracy, interval, words):
    metrics = {"accuracy": Metric(before=0.9, after=accuracy, rows=50, interval=interval)}
    sources = {
        "faq": summary(metrics=metrics, eval_change=0.3, eval_change_interval=(0.2, 0.4)),
        "new": summary("client"),
    }
    assert kept_in_words(["faq"], sources).startswith(f"The earlier task, faq, {words}")


def test_a_report_says_so_when_the_earlier_task_is_not_measured_but_not_when_it_is_the_only_one():
    assert "not measured" in kept_in_words([], {"new": summary("client")})
    assert kept_in_words(["faq"], {"faq": summary("client")}) is None
