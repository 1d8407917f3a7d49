import pytest

from mixtune.cluster.nodes import live_nodes
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_trainers.driver import other_nodes


def test_a_folder_that_another_node_cannot_see_is_refused(ray_driver, tmp_path, monkeypatch):
    # The one node plays the other node too. This path means another folder in each process, as on separate disks.
    monkeypatch.setattr(other_nodes, "_other_nodes", live_nodes)
    monkeypatch.chdir(tmp_path)
    private = RunFolder(Location("/proc/self/cwd/run"))
    private.origin_file.write_bytes(b"{}")
    with pytest.raises(UserError, match=r"cannot see the run folder .* Give --output a bucket"):
        other_nodes.require_shared(private)
    other_nodes.require_shared(RunFolder(Location(tmp_path / "run")))
