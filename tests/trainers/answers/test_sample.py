"""How many rows are answered at each evaluation."""

import numpy as np
import pytest

from mixtune_data.batch import Example
from mixtune_trainers.answers.sample import Sample
from tests.data.jobs import Run, questions, source


@pytest.mark.parametrize(("answer_tokens", "during"), [(4, {"rows": 50}), (20, {"rows": 10}), (50, {})])
def test_a_few_long_answers_are_not_worth_their_passes(tmp_path, tiny_model, answer_tokens, during):
    plan = Run(tmp_path, tiny_model, source(tmp_path, questions(40), metrics=["exact_match"])).plan
    positions = np.arange(20 + answer_tokens)
    held_out = [Example("rows", positions, positions >= 20, f"rows.jsonl:{line}") for line in range(60)]
    sample = Sample.of(plan.spec, plan, {"rows": held_out}, {})
    assert (sample.during, sample.final) == (during, {"rows": 60})
