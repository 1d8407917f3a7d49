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


def test_if_one_example_cannot_fit_the_settings_that_would_help_are_named():
    with pytest.raises(RunError, match=r"activation_checkpointing: true; compute\.zero_stage: 3.*offload.*max_length"):
        Restarts().after(Failure("memory", "Out of memory.", 0), SPEC, LAYOUT, progressed=False)
