"""The directions from which adapters start, against SciPy's generalised eigenvectors."""

import numpy as np
import pytest
import scipy.linalg
import torch

from mixtune_trainers.step.directions import task_directions


@pytest.mark.parametrize("general_rows", [20, 200], ids=["a wide layer", "a narrow one"])
def test_they_are_the_leading_generalised_eigenvectors(general_rows):
    torch.manual_seed(0)
    loud = torch.logspace(1, -1, 48)
    general = torch.randn(general_rows, 48) * loud
    task = torch.randn(100, 48) * loud + torch.randn(100, 3) * torch.tensor([30, 15, 8]) @ torch.randn(3, 48)
    of_task, of_general = ((rows.T @ rows / len(rows)).double().numpy() for rows in (task, general))
    energy = of_general.trace() / 48
    expected = scipy.linalg.eigh(of_task, of_general / energy + 0.1 * np.eye(48))[1][:, ::-1][:, :3].T / 6**0.5
    found = task_directions(task, general, 3).numpy()
    np.testing.assert_allclose(found * np.sign((found * expected).sum(1, keepdims=True)), expected, atol=2e-3)


def test_a_task_of_one_token_still_fills_the_rank():
    torch.manual_seed(0)
    assert torch.linalg.matrix_rank(task_directions(torch.randn(1, 16), torch.randn(50, 16), 16)) == 16


def test_inputs_that_are_zero_or_not_finite_give_none():
    rows = torch.ones(4, 8)
    for task, general in ((rows, 0 * rows), (rows * torch.inf, rows), (rows, rows * torch.nan), (rows[:0], rows)):
        assert task_directions(task, general, 2) is None
