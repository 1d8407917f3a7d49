import shutil

import pytest

from mixtune.errors import UserError


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_callers_pickled_weights_never_runs(tiny_model, tmp_path):
    import torch

    from tests.support.saved_models import built

    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": MakesAFile(tmp_path / "it-ran")}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin"):
        built(folder)
    assert not (tmp_path / "it-ran").exists()
