"""What a sweep's run takes from the one before it, on forked ranks."""

import pytest

from mixtune.spec import parse_spec
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_trainers.answers.stored import read_answers
from tests.support.local_run import LocalRun
from tests.support.runs import write_rows
from tests.support.training import layout


@pytest.fixture
def first(tmp_path, tiny_model, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": f"{n * 7}!"} for n in range(30)])
    source = {"path": str(rows), "holdout": 6, "metrics": ["exact_match"]}
    spec = parse_spec({"model": str(tiny_model), "sources": [source], "train": {"steps": 1}, "self_replay": False})
    run = LocalRun(spec, tmp_path / "first").train(layout(), answers=True)
    monkeypatch.setenv(SHARED_DATA_VARIABLE, str(run.folder))
    return run


def base_results(run):
    return run.summary.sources["rows"].eval_loss_before, {
        row.prompt: row.text for row in read_answers(run.folder, 0).rows
    }


def test_the_base_is_neither_scored_nor_asked_again(first, tmp_path):
    def only_after_a_step(trainer):
        def guarded(own):
            return lambda *given, **named: own(*given, **named) if trainer.state.step else pytest.fail("made again")

        trainer.engine.generate = guarded(trainer.engine.generate)
        trainer.evaluator._values = guarded(trainer.evaluator._values)

    later = LocalRun(first.given.changed({"seed": 3, "tune.rank": 4}), tmp_path / "later")
    loss, answers = base_results(later.train(layout(), answers=True, prepare=only_after_a_step))
    assert (loss, answers) == (pytest.approx(base_results(first)[0]), base_results(first)[1])
    assert len(answers) == 6


def test_weights_that_the_fingerprint_does_not_tell_apart_get_results_of_their_own(first, tmp_path):
    def negate_the_logits(trainer):
        next(
            one for name, one in trainer.engine.step.named_parameters() if name.endswith("model.norm.weight")
        ).data *= -1

    other = LocalRun(first.given, tmp_path / "other").train(layout(), answers=True, prepare=negate_the_logits)
    assert all(own != theirs for own, theirs in zip(base_results(other), base_results(first), strict=True))
