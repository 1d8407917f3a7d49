"""Programs that follow a release's docs keep working. A release wrote each JSON file: never regenerate one."""

import json
from pathlib import Path

import pytest

from mixtune.spec import parse_spec
from tests.releases.interface import interface
from tests.service.conftest import http, make_site, site  # noqa: F401

LEAST = {"model": "org/model", "sources": [{"name": "client", "path": "client.jsonl"}]}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda file: file.stem)
def release(request):
    return json.loads(request.param.read_text())


def test_every_spec_key_command_flag_import_and_route_is_still_there(release, http):  # noqa: F811
    today = interface(http)
    lost = {kind: sorted(set(names) - set(today[kind])) for kind, names in release["interface"].items()}
    if "eval.select: string" in today["spec keys"]:  # Its words became a pattern.
        for word in ("best", "last"):
            assert parse_spec(LEAST | {"eval": {"select": word}}).eval.select == word
            lost["spec keys"].remove(f"eval.select: {word}")
    assert lost == {kind: [] for kind in today}


def test_every_spec_in_its_docs_is_accepted(release):
    assert release["specs"]
    for settings in release["specs"]:
        spec = parse_spec(LEAST | settings)
        assert spec.given().keys() >= settings.keys()
