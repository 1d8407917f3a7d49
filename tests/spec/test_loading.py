import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtune.errors import UserError
from mixtune.spec import load_spec, parse_spec
from mixtune.spec.keys import flatten

LEAST = "model: org/model\nsources:\n  - {name: client, path: client.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def loader(text=LEAST, *overrides, name="job.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(tmp_path / name, overrides)

    return loader


def test_the_least_spec_gets_the_documented_defaults(load):
    spec = load()
    assert (spec.seed, spec.tune.method, spec.tune.rank, spec.learning_rate) == (42, "lora", 16, 2e-4)
    assert spec.changed({"tune.method": "full"}).learning_rate == 1e-5
    assert spec.given().keys() == {"model", "sources"}


def test_a_number_in_exponent_form_is_a_number(load):
    spec = load(LEAST + "train: {learning_rate: 1e-5, tokens: 2e6, steps: 010}")
    assert (spec.train.learning_rate, spec.train.tokens, spec.train.steps) == (1e-5, 2_000_000, 10)


def test_relative_paths_start_at_the_spec_and_other_places_stay(load, tmp_path):
    (tmp_path / "base").mkdir()
    places = ["hf://datasets/a/b", "s3://bucket/a*.jsonl", "file-" + "a" * 24, "/data/x.csv"]
    spec = load(LEAST + "".join(f"  - {{name: s{n}, path: '{path}'}}\n" for n, path in enumerate(places)))
    assert [source.path for source in spec.sources] == [str(tmp_path / "client.jsonl"), *places]
    assert spec.model.path == "org/model"
    assert load(LEAST, "model=base").model.path == str(tmp_path / "base")
    assert load(LEAST, "model=./missing").model.path == str(tmp_path / "missing")
    assert load(LEAST, "sources.0.path=file-1.jsonl").sources[0].path == str(tmp_path / "file-1.jsonl")


def test_set_reaches_sections_sources_and_a_model_given_as_text(load):
    spec = load(LEAST, "train.steps=5", "sources.client.holdout=3", "sources[0].shuffle=no", "model.revision=v2")
    assert (spec.train.steps, spec.sources[0].holdout, spec.sources[0].shuffle) == (5, 3, False)
    assert (spec.model.path, spec.model.revision) == ("org/model", "v2")


def test_a_spec_as_people_save_it_equals_the_clean_one(load):
    clean = load(LEAST + "tune: {method: lora}\neval: {every: epoch}\n")
    typed = "\ufeff# title\n\n" + LEAST + "tune: {method: LoRA}\neval: {every: Epoch}\ntrain:\n"
    assert load(typed.replace("\n", "\r\n")).model_dump() == clean.model_dump()
    assert load(json.dumps(clean.given(), indent="\t"), name="job.json") == clean


@pytest.mark.parametrize(
    ("override", "param", "words"),
    [
        ("train.learing_rate=1", "train.learing_rate", "Did you mean learning_rate?"),
        ("learning_rate=1", "learning_rate", "Did you mean train.learning_rate?"),
        ("sources.0.Weight=1", "sources[0].Weight", "Did you mean weight?"),
        ("train.steps=true", "train.steps", "should be a number"),
        ("train.steps=1.5", "train.steps", "whole number"),
        ("train.learning_rate=.nan", "train.learning_rate", "finite"),
        ("sources.0.weight=45%", "sources[0].weight", "such as 0.5"),
        ("sources.0.weight=0", "sources", "nothing would be trained"),
        ("sources.0.replay=true", "train.steps", "replay has no epochs"),
        ("sources.0.encoding=hex", "sources[0].encoding", "text encoding"),
        ("sources.3.path=x", "sources.3.path", "no entry"),
        ("model.revision=1.10", "model.revision", "Put it in quotes"),
        ("eval.every=1.5", "eval.every", "a fraction of the run below 1, or epoch"),
        ("compute.workers=[4, 2]", "compute.workers", "smaller number comes first"),
        ("tune={method: full, rank: 4}", "tune.rank", "no effect"),
        ("train.min_learning_rate=1", "train.min_learning_rate", "above train.learning_rate"),
        ("mix.schedule=[{at: 0.5, weights: {pile: 1}}]", "mix.schedule[0].weights", "no source"),
        ("sources=[{name: a, path: a, weight: 1}, {name: b, path: b}]", "sources[1].weight", "all sources a weight"),
        ("sources=[{name: a, path: a}, {name: a, path: b}]", "sources[1].name", "its own name"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(load, override, param, words):
    with pytest.raises(UserError) as refusal:
        load(LEAST, override)
    assert refusal.value.param == param
    assert param in refusal.value.message
    assert words in refusal.value.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LEAST + "seed: 1\nseed: 2\n", "line 5"),
        (LEAST + "train:\n\tsteps: 1\n", "line 5.*not tabs"),
        ('name: "open\n' + LEAST, "line 1 .*not closed"),
        (LEAST + "train: {steps: 1\nseed: 1\neval: {}\n", "line 4"),
        (LEAST.replace("model: ", "model:\u00a0"), "no-break spaces"),
        (LEAST.encode("utf-16"), "Save it as UTF-8"),
        ("", "at least the keys model and sources"),
        ("[" * 40, "32 levels deep"),
    ],
    ids=["repeated key", "tab", "open quote", "open bracket", "no-break space", "utf-16", "empty", "deep"],
)
def test_a_file_that_is_no_spec_is_refused_with_the_cause(load, text, words):
    with pytest.raises(UserError, match=words):
        load(text)


def test_a_missing_spec_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.yaml"):
        load_spec(tmp_path / "absent.yaml")


BASE = parse_spec({"model": "m", "sources": [{"name": "a", "path": "a"}]})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from(sorted(flatten(BASE.model_dump(mode="json")))), VALUES)
def test_any_value_anywhere_is_refused_plainly_or_survives_storage(key, value):
    try:
        spec = BASE.changed({key: value})
    except UserError:
        return
    assert parse_spec(json.loads(spec.model_dump_json())) == spec
