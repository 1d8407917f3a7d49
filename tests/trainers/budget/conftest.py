import pytest

from tests.support.ranks import on_ranks
from tests.trainers.budget.jobs import save_knowing_model


@pytest.fixture(scope="session")
def knowing_model(tmp_path_factory):
    """Trained in a process of its own, since one that has run a backward pass cannot fork ranks."""
    return on_ranks(1, save_knowing_model, tmp_path_factory.mktemp("knowing"))[0]
