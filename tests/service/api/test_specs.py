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


def test_settings_are_those_that_the_run_chose_with_the_paths_that_were_sent(site, http):
    job_id = site.start()
    site.run(job_id).write_spec(parse_spec(spec(train={"max_length": 77})).changed({"sources[0].path": "/storage/x"}))
    settings = http.get(f"/v1/jobs/{job_id}/settings").json()["spec"]
    assert (settings["train"]["max_length"], settings["seed"]) == (77, 42)
    assert settings["sources"][0]["path"] == "hf://datasets/tests/rows"
