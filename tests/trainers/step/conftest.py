import pytest
import torch


@pytest.fixture(autouse=True)
def _no_compiling(request):
    """Ternary layers compile their quantisers at first use, which takes longer than all of these tests."""
    with torch.compiler.set_stance("default" if request.node.get_closest_marker("slow") else "force_eager"):
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
