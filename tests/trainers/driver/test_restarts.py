import re
from dataclasses import replace

import pytest

from mixtune.errors import RunError, UserError
from mixtune.spec import parse_spec
from mixtune_trainers.driver.restarts import Restarts
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.messages import Failure

SPEC = parse_spec(
    {
        "model": "m",
        "sources": [{"name": "a", "path": "a"}],
        "train": {"max_length": 512},
        "compute": {"max_restarts": 2},
    }
)
LAYOUT = Layout(2, "gpu", "bf16", 2, "none", 4096, False, False, 1)
LOST = Failure("other", "A worker was lost.")


def test_only_failures_in_a_row_without_progress_count():
    restarts = Restarts()
    for progressed in (False, False, True, False):
        restarts = restarts.after(LOST, SPEC, LAYOUT, progressed=progressed)
    with pytest.raises(RunError, match=r"A worker was lost\. Giving up after 2 restarts"):
        restarts.after(LOST, SPEC, LAYOUT, progressed=False)


@pytest.mark.parametrize(("kind", "error"), [("user", UserError), ("fatal", RunError)])
def test_a_mistake_or_a_lasting_cause_is_never_retried(kind, error):
    with pytest.raises(error, match="the cause"):
        Restarts().after(Failure(kind, "the cause"), SPEC, LAYOUT, progressed=True)


@pytest.mark.parametrize(("used", "smaller"), [(3000, 1500), (None, 2048)])
def test_out_of_memory_halves_the_micro_batch(used, smaller):
    restarts = Restarts().after(Failure("memory", "Out of memory.", used), SPEC, LAYOUT, progressed=False)
    assert restarts.capped(LAYOUT).micro_batch_tokens == smaller


def test_out_of_memory_first_checkpoints_the_layers_that_were_spared():
    layout = replace(LAYOUT, activation_checkpointing=True, kept_layers=5)
    restarts = Restarts().after(Failure("memory", "Out of memory.", 0), SPEC, layout, progressed=False)
    assert restarts.capped(layout) == replace(layout, kept_layers=0)


def tried(spec, layout):
    """The layouts of a run in which every example goes alone and memory never suffices, and its last words."""
    restarts, layouts = Restarts(), [layout]
    while True:
        try:
            restarts = restarts.after(Failure("memory", "Out of memory.", 0), spec, layouts[-1], progressed=False)
        except RunError as error:
            return [(one.activation_checkpointing, one.zero_stage, one.offload) for one in layouts[1:]], str(error)
        layouts.append(restarts.capped(layout))


def test_if_one_example_cannot_fit_every_remedy_that_keeps_the_batches_is_tried():
    layouts, error = tried(SPEC.changed({"tune.method": "full"}), replace(LAYOUT, zero_stage=0))
    assert layouts == [
        (True, 0, "none"),
        (True, 2, "none"),
        (True, 3, "none"),
        (True, 3, "optimizer"),
        (True, 3, "all"),
    ]
    assert "more compute.workers; compute.sequence_parallel; a lower train.max_length; tune.method: lora" in error


def test_a_cpu_worker_gives_up_its_copy_for_checkpoints_and_offloads_nothing():
    layout = replace(LAYOUT, device="cpu", workers=1, zero_stage=0, activation_checkpointing=True)
    restarts = Restarts().after(Failure("memory", "Out of memory.", 0), SPEC, layout, progressed=False)
    assert restarts.capped(layout) == replace(layout, checkpoint_copy=False)
    assert tried(SPEC, restarts.capped(layout))[0] == []


def test_what_the_spec_turns_off_is_named_and_not_tried():
    fixed = {"compute.activation_checkpointing": False, "compute.zero_stage": 2, "compute.offload": False}
    layouts, error = tried(SPEC.changed(fixed), LAYOUT)
    assert layouts == []
    assert re.search(r"activation_checkpointing: true; compute\.zero_stage: 3.*offload.*max_length.*4bit", error)
