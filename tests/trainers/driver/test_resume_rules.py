import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune_trainers.driver.resume import Origin, continued
from mixtune_trainers.training.state import TrainerState

FIRST = {
    "model": {"path": "org/model", "revision": "main"},
    "sources": [{"name": "client", "path": "/a/client.jsonl"}],
    "train": {"steps": 10, "warmup": 2},
}
GIVEN = parse_spec(FIRST)
# As an earlier release with other defaults would have stored it.
STORED = GIVEN.changed({"model.revision": "c0ffee", "train.learning_rate": 7e-4, "train.weight_decay": 0.5})
MIDWAY = TrainerState(step=4, epochs=0.4)
FINISHED = TrainerState(step=10, epochs=1.0, tokens=900, stop_reason="steps")


def resume(given, state=MIDWAY):
    return continued(given, STORED, Origin(given=GIVEN.given()), state)


def test_defaults_and_pins_come_from_the_stored_spec():
    assert resume(GIVEN).model_dump() == STORED.model_dump()
    assert resume(parse_spec(STORED.model_dump(mode="json"))).model_dump() == STORED.model_dump()


def test_compute_checkpoints_and_paths_may_change():
    changes = {"compute.workers": 3, "checkpoints.keep": "all", "sources[0].path": "/moved.jsonl", "name": "again"}
    changes["trackers"] = ["mlflow"]
    assert resume(GIVEN.changed(changes)).model_dump() == STORED.changed(changes).model_dump()


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"train.learning_rate": 1e-3}, "train.learning_rate: 0.0007 before, 0.001 now"),
        ({"train": {"steps": 10}}, "train.warmup: 2 before, 0.05 now"),
        ({"seed": 1}, "seed: 42 before, 1 now"),
        ({"sources[0].eval_path": "/e.jsonl"}, 'sources[0].eval_path: not set before, "/e.jsonl" now'),
        ({"sources[0].name": "other"}, "sources: client before, other now"),
        ({"model.template_args": {"think": False}}, "model.template_args.think: not set before, false now"),
        ({"model.revision": "v2"}, 'model.revision: "c0ffee" before, "v2" now'),
        ({"train.steps": 20}, "train.steps: 10 before, 20 now, and the run has not finished"),
    ],
)
def test_a_changed_training_setting_is_refused_with_the_difference(changes, difference):
    with pytest.raises(UserError) as refusal:
        resume(GIVEN.changed(changes))
    assert difference in refusal.value.message


def test_a_finished_run_may_be_made_longer_but_not_shorter():
    assert resume(GIVEN.changed({"train.steps": 20}), FINISHED).train.steps == 20
    longer = resume(GIVEN.changed({"train.steps": None, "train.epochs": 2}), FINISHED)
    assert (longer.train.steps, longer.train.epochs) == (None, 2)
    with pytest.raises(UserError, match="has already trained 10"):
        resume(GIVEN.changed({"train.steps": 8}), FINISHED)
