import functools

import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of `tiny_model(arch, **config)`, written once."""

    @functools.cache
    def saved(arch="llama", **config):
        return save_tiny_model(tmp_path_factory.mktemp(arch), arch, **config)

    return saved
