import re
from pathlib import Path

import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune.spec.keys import flatten
from mixtune.spec.other_trainers import RENAMED

LEAST = {"model": "org/model", "sources": [{"path": "rows.jsonl"}]}
PAGE = (Path(__file__).parents[2] / "docs/other-trainers.md").read_text()


def message(settings):
    with pytest.raises(UserError) as caught:
        parse_spec(settings)
    return caught.value.message


def test_a_config_of_axolotl_is_answered_key_by_key():
    config = {
        "base_model": "a/b",
        "datasets": [{"path": "x"}],
        "lora_r": 8,
        "learning_rate": 1e-4,
        "sample_packing": True,
    }
    assert message(config).splitlines()[:5] == [
        "base_model is not a setting. Did you mean model?",
        "datasets is not a setting. Did you mean sources? It is a list, each with a path.",
        "lora_r is not a setting. Did you mean tune.rank?",
        "learning_rate is not a setting. Did you mean train.learning_rate?",
        "sample_packing is not a setting. Remove it: examples are always packed, and cannot see each other.",
    ]


def test_their_keys_are_known_inside_our_sections_and_ours_keep_their_meaning():
    assert "train.batch_examples? It is a whole step" in message(LEAST | {"train": {"micro_batch_size": 2}})
    assert "shape is recognised" in message(LEAST | {"sources": [{"path": "x", "type": "alpaca"}]})
    assert "model.chat_template" in message(LEAST | {"template": "llama3"})
    assert "Did you mean template?" in message(LEAST | {"sources": [{"path": "x", "Template": "{a}"}]})


def test_every_key_that_is_advised_exists():
    keys = flatten(parse_spec(LEAST).changed({"model.template_args.a": 1}).model_dump(mode="json"))
    for ours in RENAMED:
        assert any(re.match(re.escape(ours.replace("[]", "[0]")) + r"\b", key) for key in keys)


def test_the_page_and_the_messages_agree():
    rows = [
        [re.findall(r"`([\w.\[\]]+)", cell) for cell in line.split("|")[1:5]]
        for line in PAGE.splitlines()
        if line.startswith("| `")
    ]
    assert len(rows) > 20
    for (ours, *_), *theirs in rows:
        for key in {key for cell in theirs for key in cell} - {ours}:
            assert ours in message(LEAST | {key: 1}), key
