import pytest

from mixtune.errors import UserError
from mixtune.spec import load_spec

HEAD = "model: org/base\nsources: [{name: faq, path: faq.csv}]\n"


def loaded(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_text(HEAD + text)
    return load_spec(tmp_path / "job.yaml", overrides)


def test_keys_may_be_dotted_nested_or_set_and_paths_start_at_the_file(tmp_path):
    text = (
        "sweep:\n  train: {learning_rate: [1e-4, 3e-4]}\n  sources.faq.path: [a.csv]\n  model: [org/other]\n  seed: [1]"
    )
    spec = loaded(tmp_path, text, "sweep.train.learning_rate=[5e-5, 2e-4]", "sweep.seed=null")
    runs = [
        (run.train.learning_rate, run.sources[0].path, run.model.path, run.seed, run.sweep) for _, run in spec.runs()
    ]
    assert runs == [(rate, str(tmp_path / "a.csv"), "org/other", 42, None) for rate in (5e-5, 2e-4)]
    assert loaded(tmp_path, text, "sweep=null").sweep is None


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{train.learning_rate: 1e-4}", "sweep.train.learning_rate should be a list of values"),
        ("{train.learning_rate: [1e-4, 0.0001]}", "lists a value twice"),
        ("{train.learning_rat: [1]}", "Did you mean learning_rate"),
        ("{tune.rank: [8, 0]}", "sweep.tune.rank, with rank=0: tune.rank should be"),
        ("{sources.fak.weight: [1]}", "the list has no entry 'fak'"),
        (f"{{seed: {list(range(9))}, tune.rank: {list(range(1, 9))}}}", "makes 72 runs"),
        ("{sweep.seed: [[1]]}", "cannot be swept"),
        ("{stop_early: false}", "lists no setting"),
        ("[seed]", "sweep should be a mapping"),
    ],
)
def test_a_mistake_names_the_setting_and_the_value(tmp_path, section, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, f"sweep: {section}")
