import json
import subprocess
import sys
import threading

import pytest

from mixtune.errors import UserError
from mixtune.runs.claim import claimed
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location

ELSEWHERE = json.dumps({"owner": "other", "host": "far", "pid": 7, "pid_space": None}).encode()


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Location(tmp_path))


def test_a_claim_that_is_renewed_refuses_a_second_driver(folder):
    with claimed(folder, pytest.fail, pytest.fail, lease=0.6):
        with pytest.raises(UserError, match="in use by a running mixtune"), claimed(folder, print, pytest.fail):
            pass
        assert folder.claim_file.exists()
    assert not folder.claim_file.exists()


def test_a_claim_that_is_not_renewed_is_waited_out(folder):
    folder.claim_file.write_bytes(ELSEWHERE)
    said = []
    with claimed(folder, said.append, pytest.fail, lease=0.2):
        assert folder.claim_file.read_bytes() != ELSEWHERE
    assert "process 7 on far" in said[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_claim_of_a_dead_process_on_this_machine_needs_no_wait(folder):
    code = (
        "import os, sys; from mixtune.runs.claim import *; from mixtune.runs.storage import Location\n"
        "with claimed(RunFolder(Location(sys.argv[1])), print, print): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, str(folder)], check=True)
    assert folder.claim_file.exists()
    with claimed(folder, pytest.fail, pytest.fail):
        pass


def test_a_driver_that_lost_its_claim_is_told_and_leaves_the_new_one(folder):
    lost = threading.Event()
    with claimed(folder, pytest.fail, lost.set, lease=0.6):
        while not lost.wait(0.05):
            folder.claim_file.write_bytes(ELSEWHERE)
    assert folder.claim_file.read_bytes() == ELSEWHERE
