"""What the converter and llama.cpp must be told, so that they tokenise and stop as training did."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mixtune.runs import model_files
from mixtune.spec import ModelSpec
from mixtune_trainers.export.configs import encoded

Messages = list[dict[str, str]]


def adapt_for_converter(folder: Path, tokenizer: Any, model: ModelSpec) -> None:
    """transformers no longer saves the added tokens where the converter reads them."""
    config = model_files.read_json(folder / "tokenizer_config.json")
    config["added_tokens_decoder"] = {
        index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()
    }
    (folder / "tokenizer_config.json").write_bytes(encoded(config))
    if not model.trust_remote_code:  # For some architectures the converter runs a model's code without asking.
        for file in (folder / "tokenizer_config.json", folder / model_files.CONFIG):
            file.write_bytes(encoded({k: v for k, v in model_files.read_json(file).items() if k != "auto_map"}))
    if (template := folder / "chat_template.jinja").exists():
        # llama.cpp always passes this argument, which would overrule the value from `model.template_args`.
        template.write_bytes(
            template.read_bytes().replace(b"{% if enable_thinking is not defined %}", b"{% if true %}")
        )


def rendered(tokenizer: Any, messages: Messages) -> str | None:
    """The prompt for the next answer; None if the template refuses such a conversation."""
    with suppress(Exception):  # A template is a program, and may refuse in any way.
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    return None


def adds_begin(tokenizer: Any, *, chat: bool) -> bool:
    """Whether llama.cpp should put the BOS token before a prompt. It then takes the template's own away."""
    if tokenizer.bos_token_id is None or tokenizer.encode("a")[0] != tokenizer.bos_token_id:
        return False
    return not chat or (rendered(tokenizer, [{"role": "user", "content": "a"}]) or "").startswith(tokenizer.bos_token)


def metadata(tokenizer: Any, stops: list[int], *, chat: bool) -> dict[str, bool | int]:
    """The EOS token stays the tokenizer's, since templates write it. GGUF has room for two more stop tokens."""
    others = [token for token in stops if token != tokenizer.eos_token_id]
    values: dict[str, bool | int] = dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    values |= {"add_bos_token": adds_begin(tokenizer, chat=chat), "add_eos_token": False}
    if chat and tokenizer.eos_token and not tokenizer.tokenize(f"{tokenizer.eos_token}a")[1].startswith("▁"):
        values["add_space_prefix"] = False  # Or llama.cpp puts a space after every control token.
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
