import errno
import os
import shutil
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from mixtune.cli.app import main
from mixtune.errors import RunError, UserError
from mixtune.runs import base_model
from mixtune.runs.summary import Summary
from mixtune.spec import ModelSpec
from mixtune_trainers.driver.resume import Origin, write_origin
from mixtune_trainers.export.chat import Chat, LanguageModel
from mixtune_trainers.step.generation import Request
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.saved_models import logits
from tests.trainers.export.conftest import mixtune


def test_export_takes_the_delivered_step_or_any_that_was_kept(saved, run_of, tmp_path):
    run = run_of(saved())
    first = logits(run.model)
    run.save(2)
    mixtune("export", run.folder, "--merge", "--output", tmp_path / "latest")
    run.folder.write_summary(Summary(status="succeeded", stop_reason="patience", selected_step=1))
    assert mixtune("export", run.folder, "--output", tmp_path / "delivered") == f"{tmp_path / 'delivered'}\n"
    mixtune("export", run.folder, "--step", 2, "--output", tmp_path / "asked")
    for name, expected in {"latest": logits(run.model), "delivered": first, "asked": logits(run.model)}.items():
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(logits(exported), expected, atol=2e-5, rtol=0)


def test_export_refuses_what_would_give_a_wrong_model_or_overwrite_files(run_of, tmp_path):
    run = run_of(base := save_tiny_model(tmp_path / "base"))
    write_origin(run.folder, Origin(model_fingerprint=base_model.fingerprint(run.folder.read_spec().model)))

    def refused(message, *arguments):
        with pytest.raises(UserError, match=message):
            mixtune("export", *arguments)

    refused("is no run folder", base, "--output", tmp_path / "new")
    refused("is not empty", run.folder, "--output", base)
    refused("no checkpoint of step 7. The steps that it kept: 1", run.folder, "--step", 7, "--output", tmp_path / "new")
    shard = next(run.folder.checkpoint(1).local.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    refused("does not match its checksum", run.folder, "--output", tmp_path / "new")
    save_tiny_model(base, seed=1)
    refused("no longer the model that was trained", run.folder, "--output", tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_onto_a_full_disk_says_so_leaves_nothing_and_can_be_run_again(saved, run_of, tmp_path, exists):
    run, output = run_of(saved()), tmp_path / "out"
    if exists:
        output.mkdir()
    sync = os.fsync

    def until_full(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with patch("os.fsync", until_full), pytest.raises(RunError, match=r"export to .*out failed\. The disk is full\."):
        mixtune("export", run.folder, "--merge", "--output", output)
    assert (output.exists(), list(output.glob("*"))) == (exists, [])
    mixtune("export", run.folder, "--merge", "--output", output)
    assert sorted(file.name for file in output.iterdir()) == sorted(file.name for file in run.export(True).iterdir())


def test_an_export_that_was_killed_is_run_again_unless_the_user_has_added_a_file(saved, run_of, tmp_path):
    run, output, killed = run_of(saved()), tmp_path / "out", tmp_path / "killed"
    sync = os.fsync

    def copy_midway(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            shutil.copytree(output, killed)
        sync(descriptor)

    with patch("os.fsync", copy_midway):
        mixtune("export", run.folder, "--merge", "--output", output)
    assert not (killed / "config.json").exists()
    (killed / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is not empty"):
        mixtune("export", run.folder, "--output", killed)
    (killed / "notes.txt").unlink()
    mixtune("export", run.folder, "--output", killed)
    assert sorted(file.name for file in killed.iterdir()) == sorted(file.name for file in run.export().iterdir())


def test_the_error_line_cannot_steer_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["mixtune", "export", "a\x1b]0;b\x07\x9bc", "--output", "out"])
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().err.startswith("Error: a\\x1b]0;b\\x07\\x9bc is no run folder")


def test_chat_answers_each_line_as_the_trained_model_would_and_remembers(saved, run_of):
    run, tokenizer = run_of(saved(seed=1, initializer_range=0.5)), tiny_tokenizer()
    run.export()

    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        output = run.model.eval().generate(**inputs, max_new_tokens=6, suppress_tokens=range(len(tokenizer), 384))
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).rstrip("\ufffd")

    first = answer("Be brief.", "Hello")
    expected = [first, answer("Be brief.", "Hello", first, "Why?"), answer("Be brief.", "Why?")]
    assert len(set(expected)) == 3
    printed = mixtune(
        "chat", run.folder, "--system", "Be brief.", "--max-tokens", 6, stdin="Hello\nWhy?\n/clear\nWhy?\n"
    )
    assert printed == "".join("".join(c for c in text if c.isprintable() or c in "\n\t") + "\n" for text in expected)


def test_an_answer_ends_at_the_stop_token_or_the_models_limit(own, saved, run_of):
    run = run_of(own[0].model_copy(update={"tokenizer": str(saved())}), method="full")
    speaker = LanguageModel.load(base_model.pin(ModelSpec(path=str(run.export()))))
    endless = LanguageModel(**vars(speaker) | {"stops": frozenset()})
    tokens = [token for _, token in endless.generate([Request([5] * 120, 50)])]
    assert len(tokens) == 128 - 120
    stopping = LanguageModel(**vars(speaker) | {"stops": frozenset(tokens[-1:])})
    assert [token for _, token in stopping.generate([Request([5] * 120, 50)])] == tokens[: tokens.index(tokens[-1])]
    with pytest.raises(UserError, match="the model takes 128"):
        list(Chat(speaker).reply("long " * 200))
