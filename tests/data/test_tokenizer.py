import io
import shutil

import pytest
import sentencepiece
from transformers import AutoTokenizer

from mixtune.errors import UserError
from mixtune.spec import ModelSpec
from mixtune_data.tokenizer import encoder_of, load_tokenizer
from tests.data.jobs import Run, documents, encode, questions, write_rows
from tests.data.templates import END, trl_template
from tests.support.models import tiny_tokenizer

EXCHANGE = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}]


@pytest.fixture
def base_model(tmp_path, tiny_model):
    """Has no chat template, and stops at `<|endoftext|>`."""
    folder = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja", "generation_*"))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"eos_token_id"', '"unused"'))
    return folder


@pytest.fixture
def client(tmp_path):
    return {"name": "client", "path": write_rows(tmp_path / "client.jsonl", questions(5))}


def exported(run):
    return AutoTokenizer.from_pretrained((run.folder.data / "tokenizer").local)


def test_a_base_model_gets_the_plain_template_and_is_exported_with_it(tmp_path, base_model, client):
    run = Run(tmp_path, base_model, client)
    text = exported(run).apply_chat_template(EXCHANGE, tokenize=False)
    assert text == "### User:\nWhere?\n\n### Assistant:\nHere.<|endoftext|>\n"
    assert run.plan.stop_token_ids == [exported(run).eos_token_id]

    encoder = encoder_of(exported(run))
    result = encode([{"messages": EXCHANGE}, {"prompt": "Colour: ", "completion": "red"}], encoder)
    assert result.texts == [text, "Colour: red<|endoftext|>"]
    assert result.trained[0] == ["Here.<|endoftext|>"]


def test_lora_on_a_base_model_is_warned_that_it_will_not_stop(tmp_path, base_model, client):
    model = {"path": str(base_model), "chat_template": trl_template("smollm2")}
    run = Run(tmp_path, model, client)
    assert f"ends a turn with {END}, at which the base model does not stop" in run.warnings
    assert run.plan.stop_token_ids[0] == tiny_tokenizer().eos_token_id
    assert "does not stop" not in Run(tmp_path, model, client, tune={"also_train": ["embeddings"]}).warnings


def test_template_args_shape_the_examples_and_stay_with_the_export(tmp_path, tiny_model, client):
    (tmp_path / "qwen3.jinja").write_text(trl_template("qwen3"))
    model = {
        "path": str(tiny_model),
        "chat_template": str(tmp_path / "qwen3.jinja"),
        "template_args": {"enable_thinking": False},
    }
    tokenizer = exported(Run(tmp_path, model, client))

    def prompt(**arguments):
        return tokenizer.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True, tokenize=False, **arguments)

    assert prompt() == prompt(enable_thinking=True) + "<think>\n\n</think>\n\n"
    assert prompt().startswith("<|im_start|>user")
    assert encode([{"messages": EXCHANGE}], encoder_of(tokenizer)).trained == [[f"Here.{END}"]]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_model_gives_sentencepieces_own_ids(tmp_path, tiny_model, kind):
    proto = io.BytesIO()
    lines = iter([row["text"] + " < / >" for row in documents(30)])
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=proto, model_type=kind, **options)
    (tmp_path / "own.model").write_bytes(proto.getvalue())
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    rows = [*documents(3, seed=7), {"text": "  the\nriver   runs </s> past Z"}]
    source = {"name": "text", "path": write_rows(tmp_path / "text.jsonl", rows), "shuffle": False}

    run = Run(tmp_path, {"path": str(tiny_model), "tokenizer": str(tmp_path / "own.model")}, source)

    expected = [reference.encode(row["text"], add_eos=True) for row in rows]
    assert [example.input_ids.tolist() for example in run.examples()] == expected
    assert exported(run)(rows[0]["text"])["input_ids"] == expected[0][:-1]
    assert "no token for some characters" in run.warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "/no/such.model"}, "does not exist"),
        ({"tokenizer": __file__.rpartition("/")[0]}, "has no tokenizer"),
        ({"chat_template": "{% if %}"}, "error in line 1"),
        ({"template_args": {"a b": 1}}, "cannot be the name"),
    ],
)
def test_a_wrong_tokenizer_or_template_is_named(tiny_model, settings, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(ModelSpec(path=str(tiny_model), **settings))


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, tiny_model, client):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"filler{number}" for number in range(400)] + ["Q1"])
    tokenizer.save_pretrained(tmp_path / "larger")
    with pytest.raises(UserError, match="the model has only 384 tokens"):
        Run(tmp_path, {"path": str(tiny_model), "tokenizer": str(tmp_path / "larger")}, client)
