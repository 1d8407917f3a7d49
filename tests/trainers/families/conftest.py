import functools

import pytest

from tests.support.families import save_family


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a family's tiny model, written once."""
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))
