"""A tiny model learns a few answers; the real llama.cpp and Ollama then give them, by the commands on its card."""

import io
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest
import sentencepiece
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.errors import UserError
from mixtune.spec import ModelSpec, parse_spec
from mixtune_data.store import load_held_out
from mixtune_data.tokenizer import load_tokenizer
from tests.support.local_run import LocalRun
from tests.support.models import save_tiny_model, tiny_model
from tests.support.programs import free_port, require, wait_until
from tests.support.runs import write_rows
from tests.trainers.export.conftest import card_commands, mixtune

pytestmark = pytest.mark.slow

SYSTEM = 'You name "colours" {{ .Prompt }}.'
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black ☃"}
# Its end of turn is not the tokenizer's EOS, nor a text that llama.cpp knows as one.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def asking(thing, day=1):
    return {"role": "user", "content": f"What colour is the {thing} on day {day}?"}


def answering(thing):
    return {"role": "assistant", "content": f"It is {COLOURS[thing]}."}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require("convert_hf_to_gguf.py")
    folder = tmp_path_factory.mktemp("gguf")
    system = {"role": "system", "content": SYSTEM}
    chats = [[system, asking(thing, day), answering(thing)] for day in range(16) for thing in COLOURS]
    texts = (f"{turn['role']} {turn['content']}".replace("☃", "") for chat in chats for turn in chat)
    settings = {"model_type": "bpe", "vocab_size": 370, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts,
        model_writer=(pieces := io.BytesIO()),
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    base = folder / "base"
    tiny_model(
        hidden_size=256, intermediate_size=256, head_dim=32, num_hidden_layers=1, initializer_range=0.02
    ).save_pretrained(base)
    (base / "tokenizer.model").write_bytes(pieces.getvalue())
    tokenizer = load_tokenizer(ModelSpec(path=str(base), tokenizer=str(base / "tokenizer.model")))
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(base)
    spec = {
        "model": {"path": str(base), "chat_template": TEMPLATE, "new_tokens": ["<|turn|>", "<|done|>"]},
        "sources": [{"path": str(write_rows(folder / "rows.jsonl", [{"messages": c} for c in chats])), "holdout": 8}],
        "self_replay": False,
        "tune": {"also_train": ["lm_head"]},
        "train": {"steps": 60, "batch_examples": 4, "learning_rate": 5e-3},
        "eval": {"every": 60, "rows": 1, "select": "last"},
        "checkpoints": {"every": 59},
        "compute": {"precision": "fp32"},
        "export": {"gguf": "f16"},
    }
    return LocalRun(parse_spec(spec), folder / "run").train(deliver=True)


@contextmanager
def listening(command, folder, port, environment):
    program = require(command[0])
    with (
        subprocess.Popen([program, *command[1:]], cwd=folder, env=os.environ | environment) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def is_ready():
            assert process.poll() is None
            with suppress(httpx2.TransportError):
                return http.get("/v1/models").is_success

        try:
            wait_until(is_ready, what=command[0])
            yield http
        finally:
            process.terminate()


def llama_server(folder):
    port, (command,) = free_port(), [one for one in card_commands(folder) if one[0] == "llama-server"]
    return listening(command, folder, port, {"LLAMA_ARG_PORT": str(port), "LLAMA_ARG_THREADS": "1"})


def chat(http, *messages):
    body = {"messages": messages, "temperature": 0, "max_tokens": 20}
    (choice,) = http.post("/v1/chat/completions", json=body).json()["choices"]
    return choice["message"]["content"], choice["finish_reason"]


def test_llama_cpp_reads_the_prompts_of_training_and_answers_and_stops_as_transformers_does(run):
    model, tokenizer = (kind.from_pretrained(run.folder.model.local) for kind in (AutoModelForCausalLM, AutoTokenizer))
    with llama_server(run.folder.gguf.local) as http:
        for example in load_held_out(run.folder)["rows"]:
            trained = example.input_ids[: example.loss_mask.argmax()].tolist()
            question = {"role": "user", "content": tokenizer.decode(trained).split("user\n")[1].split("<|done|>")[0]}
            prompt = http.post("/apply-template", json={"messages": [question]}).json()["prompt"]
            assert http.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"] == trained
            greedy = model.generate(torch.tensor([trained]), max_new_tokens=20)[0, len(trained) :]
            assert tokenizer.decode(greedy[-1]) == "<|done|>"
            assert chat(http, question) == (tokenizer.decode(greedy[:-1]), "stop")


def test_the_model_keeps_sentencepieces_file_for_a_run_that_goes_on_from_it(run):
    own = run.folder.location.parent / "base" / "tokenizer.model"
    assert (run.folder.model / "tokenizer.model").read_bytes() == own.read_bytes()


def test_the_loss_in_llama_cpp_at_f16_is_the_one_that_the_run_measured(run):
    gguf, source = run.summary.gguf, run.summary.sources["rows"]
    assert (gguf.rows, gguf.warnings) == (8, [])
    assert (gguf.loss_before, gguf.loss_unquantized) == pytest.approx((source.eval_loss_before, source.eval_loss_after))
    assert gguf.loss == pytest.approx(source.eval_loss_after, abs=2e-3)
    assert "On 8 held-out rows, loss is" in (run.folder.gguf.local / "README.md").read_text()


def test_ollama_writes_the_prompts_of_training_and_answers(run, tmp_path):
    port, folder = free_port(), shutil.copytree(run.folder.gguf.local, tmp_path / "gguf")
    with (folder / "Modelfile").open("a") as file:  # The card's "Hello" is nothing that this model can finish.
        file.write("PARAMETER num_predict 20\nPARAMETER num_thread 1\n")
    environment = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    tokenizer = AutoTokenizer.from_pretrained(run.folder.model.local)
    with listening(["ollama", "serve"], tmp_path, port, environment) as http:
        for command in card_commands(folder)[1:]:
            subprocess.run(
                command, cwd=folder, env=os.environ | environment, stdin=subprocess.DEVNULL, check=True, timeout=120
            )

        def ask(*messages, **options):
            body = {"model": "tuned", "messages": messages, "stream": False}
            return http.post("/api/chat", json=body | options).json()

        longer = [{"role": "system", "content": "Be brief."}, asking("sky"), answering("sky"), asking("snow")]
        for messages in ([asking("sky")], longer):
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert "<s>" + ask(*messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == prompt
            assert ask(*messages)["prompt_eval_count"] == len(tokenizer.encode(prompt, add_special_tokens=False))
        answer = ask(asking("coal"))
        assert (answer["message"], answer["done_reason"]) == (answering("coal"), "stop")


def test_the_cards_command_quantises_and_a_step_that_was_not_evaluated_is_compared_with_f16(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replaced = {"RUN": run.folder, "60": 59}
    mixtune(*(replaced.get(word, word) for word in card_commands(run.folder.model.local)[-1][1:]))
    assert sorted(os.listdir("gguf")) == ["Modelfile", "README.md", "model-q8_0.gguf"]
    assert "Q8_0" in {tensor.tensor_type.name for tensor in GGUFReader("gguf/model-q8_0.gguf").tensors}
    card = (tmp_path / "gguf/README.md").read_text()
    assert ("On 8 held-out rows, loss is" in card, "The base model has" in card) == (True, False)
    with llama_server(tmp_path / "gguf") as http:
        assert chat(http, asking("grass")) == ("It is green.", "stop")


def test_a_pushed_file_holds_neither_the_system_prompt_nor_a_path(run, hub, tmp_path):
    mixtune("push", run.folder, "acme/colours", "--gguf", "q4_k_m")
    for private in (b"You name", str(tmp_path.parent).encode(), b"mixtune-gguf", b"mixtune-push"):
        assert private not in hub.received
    for name, content in hub.repositories["acme/colours"].files.items():
        (tmp_path / name).write_bytes(content)
    assert "Q4_K" in {tensor.tensor_type.name for tensor in GGUFReader(tmp_path / "model-q4_k_m.gguf").tensors}
    with llama_server(tmp_path) as http:
        assert chat(http, {"role": "system", "content": SYSTEM}, asking("sky")) == ("It is blue.", "stop")


def test_an_architecture_that_cannot_be_converted_is_refused_before_training(run, tmp_path):
    base = save_tiny_model(tmp_path / "base", "deepseek_v4")
    spec = parse_spec({"model": str(base), "sources": run.given.given()["sources"], "export": {"gguf": True}})
    refused = LocalRun(spec, tmp_path / "run")
    with pytest.raises(UserError, match="cannot convert this model to GGUF: Model DeepseekV4ForCausalLM is not supp"):
        refused.train()
    assert not refused.folder.data.exists()
