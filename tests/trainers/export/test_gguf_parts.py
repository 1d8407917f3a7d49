"""What needs no llama.cpp."""

from pathlib import Path

import pytest

from mixtune.errors import UserError
from mixtune.runs.summary import GgufSummary
from mixtune.spec import parse_spec
from mixtune_trainers.export.gguf.ollama import Frame, frame_of, modelfile
from tests.support.models import tiny_tokenizer
from tests.trainers.export.conftest import mixtune

LEAST = {"model": "org/model", "sources": [{"path": "rows.jsonl"}]}


def frame(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return frame_of(tokenizer)


def test_without_llama_cpp_the_export_says_how_to_get_it_and_leaves_nothing(saved, run_of, tmp_path, monkeypatch):
    run = run_of(saved())
    monkeypatch.setenv("MIXTUNE_LLAMA_CPP", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"convert_hf_to_gguf\.py is not in .*conda create"):
        mixtune("export", run.folder, "--format", "GGUF", "--quantize", "Q4_K_M")
    assert not list(Path().glob("*q4*"))


def test_ollama_gets_a_system_message_into_the_first_question_where_the_template_has_no_such_role():
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}[{{ m.role }}]{{ m.content }}"
        "{% endfor %}[assistant]"
    )
    assert frame(template) == Frame("[user]", "[user]", "\n\n", "[assistant]", "[user]", "[assistant]", exact=True)


def test_a_template_that_ollama_cannot_follow_is_known_as_such():
    assert not frame("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}").exact
    assert frame("{{ messages[-1].content }}") is None


def test_ollama_samples_as_the_generation_config_says_and_has_room_for_the_longest_row():
    lines = modelfile("m.gguf", None, ["<end>"], {"do_sample": True, "temperature": 0.6}, 9000).splitlines()
    assert {'PARAMETER stop "<end>"', "PARAMETER temperature 0.6", "PARAMETER num_ctx 9000"} <= set(lines)


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ((1.5, 1.0, 3.0), "keeps 75.0% of what training gained."),
        ((0.9, 1.0, 3.0), "keeps 100.0% of what training gained."),
        ((1.5, 1.0, 0.5), "loss is 1.5000 at q4_k_m, and 1.0000 as trained."),
        ((None, None, None), "no held-out row of the client could be scored."),
    ],
)
def test_the_cost_of_quantising_is_set_against_trainings_gain(losses, words):
    figures = dict(zip(("loss", "loss_unquantized", "loss_before"), losses, strict=True))
    assert GgufSummary(file="m.gguf", quantize="q4_k_m", bytes=1, rows=5, **figures).cost.endswith(words)


def test_the_specs_keys_take_their_short_forms_and_name_a_mistake():
    spec = parse_spec(LEAST | {"export": {"gguf": " Q4_K_M", "hub": "acme/bot "}}).changed({"export.hub.public": True})
    assert (spec.export.gguf, spec.export.hub.repo, spec.export.hub.public) == ("q4_k_m", "acme/bot", True)
    assert [parse_spec(LEAST | {"export": {"gguf": flag}}).export.gguf for flag in (True, False)] == ["q8_0", None]
    for settings, message in (
        ({"export": {"gguf": "q5"}}, "export.gguf should be q8_0, q4_k_m or f16"),
        ({"export": {"hub": "https://huggingface.co/acme/bot"}}, "export.hub.repo should be OWNER/NAME"),
        ({"export": {"hub": {"repo": "a/b", "private": False}}}, "export.hub.private is not a setting.*public"),
        ({"model": {"factory": "a:b"}, "export": {"gguf": True}}, "export.gguf needs a transformers model"),
    ):
        with pytest.raises(UserError, match=message):
            parse_spec(LEAST | settings)
