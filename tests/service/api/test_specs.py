import pytest

from mixtune.spec import parse_spec
from tests.service.site import spec

YAML = {"Content-Type": "application/yaml"}


def test_a_spec_comes_back_the_same_through_its_yaml(http):
    given = spec(name="no: 1e-5 #é", train={"learning_rate": 1e-5}, eval={"prompts": ["true", "two\nlines", "007"]})
    text = http.post("/v1/specs", json=given).json()["yaml"]
    assert http.post("/v1/specs", content=text, headers=YAML).json() == {
        "object": "spec",
        "spec": given,
        "yaml": text,
        "problem": None,
        "problems": [],
    }


@pytest.mark.parametrize(
    ("source", "param", "line"),
    [
        ("name: b\n    path: hf://datasets/a/b\n    wieght: 1", "sources[1].wieght", 7),
        ("name: b", "sources[1].path", 5),
        ("name: b\n    path: file-0123456789abcdef", "sources[1].path", 6),
    ],
)
def test_a_problem_names_its_line(http, source, param, line):
    text = f"# mine\nmodel: a/b\nsources:\n  - {{name: a, path: 'hf://datasets/a/b'}}\n  - {source}\n"
    problem = http.post("/v1/specs", content=text, headers=YAML).json()["problem"]
    assert (problem["param"], problem["line"]) == (param, line)


def test_each_wrong_setting_is_a_problem_of_its_own(http):
    text = "model: a/b\ntrain:\n  epochs: many\ncompute:\n  workers: 0\n"
    problems = http.post("/v1/specs", content=text, headers=YAML).json()["problems"]
    assert [(one["param"], one["line"]) for one in problems] == [
        ("sources", None),
        ("train.epochs", 3),
        ("compute.workers", 5),
    ]
    assert all(one["message"].startswith(one["param"]) and "\n" not in one["message"] for one in problems)


SOURCES = "sources:\n  - name: a  # old\n  - name: b  # new\n"


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("", {"train": {"epochs": 2}, "model": "a/b"}, "model: a/b\ntrain:\n  epochs: 2\n"),
        ("# mine\n", {"model": "a/b"}, "# mine\nmodel: a/b\n"),
        ("train: {eps: 1e-8, epochs: 1}  # why\n", {"train": {"eps": 1e-8, "epochs": 3}}, None),
        ("name: 'x'\n# on the model\nmodel: a/b\n", {"model": "a/b"}, "# on the model\nmodel: a/b\n"),
        (SOURCES, {"sources": [{"name": "b"}]}, "sources:\n  - name: b  # new\n"),
        (
            SOURCES,
            {"sources": [{"name": n} for n in "acb"]},
            SOURCES.replace("  - name: b", "  - name: c\n  - name: b"),
        ),
        ("name: 1\n", {"name": True}, "name: true\n"),
        ("a: &same {x: 1}\nb: *same\n", {"a": {"x": 2}, "b": {"x": 1}}, "a:\n  x: 2\nb:\n  x: 1\n"),
    ],
)
def test_an_edit_changes_only_its_own_part_of_the_text(http, text, settings, expected):
    answer = http.post("/v1/specs/edits", json={"yaml": text, "spec": settings}).json()
    assert (answer["spec"], answer["yaml"]) == (settings, expected or text.replace("epochs: 1", "epochs: 3"))


@pytest.mark.parametrize(
    ("text", "status"), [('name: "open', 400), ("- a", 400), ("#" * 70_000, 413)], ids=["quote", "list", "long"]
)
def test_a_text_that_cannot_be_edited_is_refused(http, text, status):
    assert http.post("/v1/specs/edits", json={"yaml": text, "spec": {}}).status_code == status


def test_settings_are_those_that_the_run_chose_with_the_paths_that_were_sent(site, http):
    job_id = site.start()
    site.run(job_id).write_spec(parse_spec(spec(train={"max_length": 77})).changed({"sources[0].path": "/storage/x"}))
    settings = http.get(f"/v1/jobs/{job_id}/settings").json()["spec"]
    assert (settings["train"]["max_length"], settings["seed"]) == (77, 42)
    assert settings["sources"][0]["path"] == "hf://datasets/tests/rows"


def test_a_queued_jobs_settings_leave_the_rate_to_its_run(http):
    job = http.post("/v1/jobs", json={"model": "a/b", "sources": [{"path": "hf://datasets/tests/rows"}]}).json()
    assert http.get(f"/v1/jobs/{job['id']}/settings").json()["spec"]["train"]["learning_rate"] is None
