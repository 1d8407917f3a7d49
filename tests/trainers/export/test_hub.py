"""Pushing, with the real `huggingface_hub` and a Hub on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.errors import RunError, UserError
from mixtune.runs.summary import Metric, SourceSummary, Summary
from mixtune.runs.team_secrets import TeamAccess
from mixtune.spec import load_spec
from tests.support.local_run import LocalRun
from tests.support.runs import mixed_spec
from tests.support.saved_models import edit_json
from tests.trainers.export.conftest import card_commands, mixtune
from tests.trainers.export.hub_server import READER, WRITER, Repository
from tests.trainers.export.test_delivered_model import HELLO, assert_same_logits, change_plan

REPO = "acme/tuned"


@pytest.fixture
def base_on_hub(hub, saved):
    hub.repositories["maker/base"] = Repository(False, {file.name: file.read_bytes() for file in saved().iterdir()})
    return "maker/base"


def test_a_push_is_private_and_loads_by_its_name_and_as_its_card_says(hub, base_on_hub, run_of, run_card, tmp_path):
    run = run_of(base_on_hub)
    assert mixtune("push", run.folder, REPO) == f"{hub.url}/{REPO}\n"
    assert hub.repositories[REPO].private
    assert "adapter_model.safetensors" in hub.repositories[REPO].files
    assert_same_logits(AutoModelForCausalLM.from_pretrained(REPO), run.model)

    (tmp_path / "README.md").write_bytes(hub.repositories[REPO].files["README.md"])
    download, enter, serve = card_commands(tmp_path)
    subprocess.run([Path(sys.executable).with_name(download[0]), *download[1:]], cwd=tmp_path, check=True)
    assert_same_logits(run_card(tmp_path / enter[1])["model"], run.model)
    assert serve[:3] == ["vllm", "serve", base_on_hub]


def test_a_later_push_takes_the_earlier_models_files_away_and_leaves_the_users(hub, base_on_hub, run_of):
    run = run_of(base_on_hub)
    mixtune("push", run.folder, REPO, "--public")
    hub.repositories[REPO].files["LICENSE"] = b"mine"
    run.save(2)
    mixtune("push", run.folder, REPO, "--public", "--merge")
    files = hub.repositories[REPO].files
    assert not hub.repositories[REPO].private
    assert "LICENSE" in files
    assert not [name for name in files if name.startswith("adapter")]
    assert_same_logits(AutoModelForCausalLM.from_pretrained(REPO), run.model)


def test_no_row_name_path_or_secret_goes_up(hub, saved, run_of, tmp_path):
    base = shutil.copytree(saved(), tmp_path / "hush-base")
    edit_json(base / "config.json", _name_or_path="hush", teacher={"paths": ["/hush/a", "s3://hush/b"], "size": 3})
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling_own.Model"})
    edit_json(base / "tokenizer_config.json", origin=str(base))
    code = {"modeling_own.py": "from .layers import Layer\n", "layers.py": "Layer = 1\n", "upload.py": "KEY = 'hush'\n"}
    for name, text in code.items():
        (base / name).write_text(text)
    run = run_of(base, settings={"name": "hush", "sources.0.name": "hush-rows"})
    run.folder.write_spec(run.folder.read_spec().changed({"model.trust_remote_code": True}))
    change_plan(run, system_prompt="The hush code is 7.")
    metrics = {"accuracy": Metric(before=0.25, after=0.75, rows=4)}
    source = SourceSummary(requested_share=1, realized_share=1, passes=1, skipped={}, metrics=metrics)
    figures = {"sources": {"hush-rows": source}, "verdict": "On hush-rows, it learned."}
    run.folder.write_summary(Summary(status="succeeded", stop_reason="steps", selected_step=1, **figures))
    (run.export() / "notes.txt").write_text("hush")

    pushed = json.loads(mixtune("push", run.folder, REPO, "--json"))
    for private in ("hush", str(tmp_path.parent), "colour of sky", WRITER):
        assert private.encode() not in hub.received
    files = hub.repositories[REPO].files
    assert {name for name in files if name.endswith(".py")} == {"modeling_own.py", "layers.py"}
    assert b"| Accuracy | 4 | 25.0% | 75.0% |" in files["README.md"]
    assert b"a system prompt that is not published" in files["README.md"]
    assert "--with-system-prompt" in pushed["warnings"][0]
    assert_same_logits(AutoModelForCausalLM.from_pretrained(REPO, trust_remote_code=False), run.model)

    mixtune("push", run.folder, REPO, "--with-system-prompt")
    tokenizer = AutoTokenizer.from_pretrained(REPO, trust_remote_code=False)
    assert "The hush code is 7." in tokenizer.apply_chat_template(HELLO, tokenize=False)


@pytest.mark.parametrize("failing", ["/large/", "/commit/"])
def test_a_push_that_fails_changes_nothing_and_can_be_repeated(hub, saved, run_of, failing):
    run = run_of(saved())
    mixtune("push", run.folder, REPO)
    run.save(2)
    there, here, hub.failing = dict(hub.repositories[REPO].files), run.folder.location.files(), failing
    with pytest.raises(RunError, match=r"The Hub failed for acme/tuned \(Out of order.*same command") as caught:
        mixtune("push", run.folder, REPO)
    assert WRITER not in str(caught.value)
    assert (hub.repositories[REPO].files, run.folder.location.files()) == (there, here)
    hub.failing = None
    mixtune("push", run.folder, REPO)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(REPO), run.model)


def test_what_would_expose_or_replace_a_model_is_refused_and_so_is_a_wrong_token(hub, saved, run_of, monkeypatch):
    run = run_of(saved())
    hub.repositories |= {"acme/open": Repository(False), "acme/other": Repository(True, {"model.safetensors": b"x"})}

    def refused(message, repo=REPO):
        with pytest.raises(UserError, match=message):
            mixtune("push", run.folder, repo)

    refused("acme/open is public, so everyone would get the model", "acme/open")
    refused("holds a model that mixtune did not push", "acme/other")
    refused("refuses writing to others/tuned .*Check the owner's name", "others/tuned")
    refused("repo should be OWNER/NAME", "tuned")
    with monkeypatch.context() as service:
        service.setenv(*TeamAccess("red", shared=("hub",)).as_environment().popitem())
        refused("The operator's Hub token is only for reading")
    monkeypatch.setenv("HF_TOKEN", READER)
    refused("refuses writing to acme/other", "acme/other")
    monkeypatch.delenv("HF_TOKEN")
    refused("needs a token that may write there: set HF_TOKEN")
    assert (REPO in hub.repositories, hub.large) == (False, {})


def test_a_run_checks_the_hub_first_outlives_a_failed_push_and_writes_whole_weights_once(
    hub, tiny_model, tmp_path, monkeypatch
):
    sections = {"train": {"steps": 2}, "tune": {"method": "full"}, "export": {"hub": REPO, "merge": True}}
    spec = load_spec(mixed_spec(tmp_path, tiny_model, eval={"rows": 1, "max_new_tokens": 2}, **sections))
    run = LocalRun(spec, tmp_path / "run")
    with monkeypatch.context() as wrong, pytest.raises(UserError, match="refuses writing"):
        wrong.setenv("HF_TOKEN", READER) or run.train(deliver=True)
    assert not run.steps

    hub.failing = "/commit/"
    assert (run.train(deliver=True).summary.status, run.summary.hub) == ("succeeded", None)
    assert any(f"`mixtune push RUN {REPO}` tries again" in notice.message for notice in run.events("notice"))
    hub.failing = None
    assert run.train(deliver=True).summary.hub.commit == hub.repositories[REPO].commit
    assert hub.repositories[REPO].files["model.safetensors"] == (run.folder.model / "model.safetensors").read_bytes()
    assert not run.folder.merged.exists()
    events = run.events()
    assert run.train(deliver=True).events() == events
