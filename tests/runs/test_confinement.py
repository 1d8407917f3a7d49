import pytest

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement, code_allowed, require_allowed

# Only compared as text; nothing here opens a connection.
WEB = "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("place", "permitted"),
    [
        (f"{WEB}/open/rows.jsonl", True),
        (f"{WEB}/open/rows.jsonl?download=1", True),
        (f"{WEB}/open-not/rows.jsonl", False),
        (f"{WEB}0/open/rows.jsonl", False),
        (f"{WEB}@127.0.0.1:7/open/rows.jsonl", False),
        (f"{WEB}/open/../closed", False),
        (f"{WEB}/open/%2e%2e/closed", False),
        (f"{WEB}/open/%252e%252e%252fclosed", False),
        (f"{WEB}/open/..;/closed", False),
        (f"{WEB}/open/..\\closed", False),
        (f"{WEB}/closed?/open/", False),
        ("s3://bucket/open/part-?.jsonl", True),
        ("s3://bucket/open/x?endpoint_override=127.0.0.1:7", False),
        ("s3://bucket-two/open/x", False),
        ("s3://bucket/open//private/x", False),
        ("hf://datasets/owner/name", True),
        ("hf://datasets/../api", False),
        ("hf://datasets/owner/name::file:///tmp/x", False),
        ("relative/rows.jsonl", False),
    ],
)
def test_a_url_must_lie_under_a_prefix_however_it_is_spelt(place, permitted):
    confinement = Confinement((f"{WEB}/open/", "s3://bucket/open"), denied=("s3://bucket/open/private",))
    assert confinement.permits(place) is permitted


def test_a_path_counts_where_it_leads_and_the_innermost_prefix_decides(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open" / "link").symlink_to(tmp_path / "closed")
    (tmp_path / "alias").symlink_to(tmp_path / "open")
    confinement = Confinement((f"{tmp_path}/alias", f"{tmp_path}/open/store/mine"), (f"{tmp_path}/open/store",))
    names = ["open/x", "alias/x", "open/store/mine/x", "open/link/x", "open/../closed", "opener", "open/store/theirs"]
    assert [name for name in names if confinement.permits(f"{tmp_path}/{name}")] == names[:3]


def test_only_a_process_that_was_given_a_confinement_has_one(tmp_path, monkeypatch):
    require_allowed(str(tmp_path / "x"))
    assert code_allowed()
    for name, value in Confinement((str(tmp_path / "open"),)).as_environment().items():
        monkeypatch.setenv(name, value)
    require_allowed(str(tmp_path / "open" / "x"))
    assert not code_allowed()
    with pytest.raises(UserError, match="MIXTUNE_ALLOWED_PATHS"):
        require_allowed(str(tmp_path / "x"))
