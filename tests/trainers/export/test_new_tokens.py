import pytest
import torch
from transformers import AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.spec import ModelSpec
from mixtune_data.store import load_held_out
from mixtune_data.tokenizer import load_tokenizer
from tests.support.models import VOCAB_SIZE, tiny_model, tiny_tokenizer
from tests.support.runs import write_rows
from tests.support.saved_models import built, trainable

FITTING = ["<|ship|>"]
"""The tiny model has three rows to spare."""
GROWING = ["<|ship|>", "<|hold|>", "ferryboat", "<|lost|>", "<|paid|>"]


def spec_of(folder, tokens=GROWING, **settings):
    return ModelSpec(path=str(folder), new_tokens=tokens, **settings)


@torch.no_grad()
def logits(model, tokens):
    first = len(tiny_tokenizer())
    return model.eval()(torch.tensor([[5, *range(first, first + len(tokens)), 9, 7]]))[0]


def test_a_new_token_is_one_trained_token_that_decodes_as_text(saved, run_of, tmp_path):
    rows = write_rows(tmp_path / "own.jsonl", [{"question": f"Order {n}", "answer": "<|ship|>"} for n in range(4)])
    run = run_of(spec_of(saved(), FITTING), settings={"sources.0.path": str(rows), "sources.0.holdout": 1})
    (example,) = load_held_out(run.folder)["client"]
    trained = example.input_ids[example.loss_mask].tolist()
    assert trained == [len(tiny_tokenizer()), tiny_tokenizer().eos_token_id]
    assert load_tokenizer(spec_of(saved(), FITTING)).decode(trained, skip_special_tokens=True) == "<|ship|>"


def test_a_tag_that_the_template_writes_is_a_control_token(saved):
    template = "{% for message in messages %}<|turn|>{{ message['content'] }}<|im_end|>{% endfor %}"
    tokenizer = load_tokenizer(spec_of(saved(), ["<|turn|>", "message", "<|im_end|>"], chat_template=template))
    assert tokenizer.decode(tokenizer.encode("<|turn|>message<|im_end|>"), skip_special_tokens=True) == "message"
    with pytest.raises(UserError, match="control tokens"):
        load_tokenizer(spec_of(saved(), ["<|endoftext|>"]))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_new_rows_start_among_their_pieces_and_leave_the_model_as_it_was(saved, method):
    model, base, ids = built(spec_of(saved()), method=method), tiny_model(), torch.tensor([[5, 9, 7]])
    with torch.no_grad():
        scores, known = model.eval()(ids)[0], len(tiny_tokenizer())
        torch.testing.assert_close(scores[..., :known], base(ids)[0][..., :known])
    assert scores.shape[-1] == known + len(GROWING) > VOCAB_SIZE
    for index, token in enumerate(GROWING, known):
        pieces = scores[..., tiny_tokenizer().encode(token)]
        assert (pieces.min(-1).values < scores[..., index]).all()
        assert (scores[..., index] < pieces.max(-1).values).all()
    assert len({tuple(row.tolist()) for row in model.get_input_embeddings().weight[known:]}) == len(GROWING)


def test_under_lora_only_the_new_rows_train_and_the_reference_is_the_untuned_model(saved, run_of):
    run = run_of(spec_of(saved()))
    shapes = [tuple(run.model.get_parameter(name).shape) for name in trainable(run.model) if "lora" not in name]
    assert shapes == [(5, 32), (5, 32)]
    with run.model.disable_adapter():
        torch.testing.assert_close(logits(run.model, GROWING), logits(built(spec_of(saved())), GROWING))


@pytest.mark.parametrize(
    ("arch", "tokens", "tune"),
    [
        ("llama", GROWING, {}),
        ("llama", FITTING, {}),
        ("llama", GROWING, {"method": "full"}),
        ("llama", GROWING, {"also_train": ["lm_head"]}),
        ("gpt2", GROWING, {}),
        ("gemma3", GROWING, {}),
        ("deepseek_v4", GROWING, {"method": "full"}),
    ],
)
def test_new_tokens_survive_every_export_and_a_further_run(saved, run_of, run_card, arch, tokens, tune):
    run = run_of(spec_of(saved(arch), tokens), **tune)
    expected = logits(run.model, tokens)

    def check(model):
        torch.testing.assert_close(logits(model, tokens), expected, atol=2e-5, rtol=0)

    check(run_card(run.export(with_base=False))["model"])
    names = run_card(folder := run.export())
    check(names["model"])
    assert len(names["tokenizer"].encode(tokens[-1])) == 1
    assert (folder / "base").exists() == (tokens == GROWING and "method" not in tune)
    check(AutoModelForCausalLM.from_pretrained(folder))
    check(built(spec_of(run.folder, tokens)))
    check(run_card(run.export(merge=True))["model"])


@pytest.mark.parametrize(
    ("tune", "words"),
    [({"method": "full", "freeze": ["embeddings"]}, "could not be learned"), ({"targets": ["lm_head"]}, "both")],
)
def test_settings_under_which_new_tokens_would_not_train_are_refused(saved, tune, words):
    with pytest.raises(UserError, match=words):
        built(spec_of(saved()), **tune)
