"""The tokenizer and chat template that a run trains with, and exports."""

import datetime
import functools
import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from mixtune.errors import UserError
from mixtune.runs import base_model, model_files
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec
from mixtune_data.examples.codec import TokenizerFacts
from mixtune_data.examples.encoder import Encoder

PLAIN_TEMPLATE = """\
{{- bos_token if bos_token is defined else '' -}}
{%- if tools -%}{{- '### Tools:\\n' + tools | tojson + '\\n\\n' -}}{%- endif -%}
{%- for message in messages -%}
    {{- '### ' + message.role | capitalize + ':\\n' + message.content | default('', true) -}}
    {%- for call in message.tool_calls | default([]) -%}
        {{- ('\\n' if message.content or not loop.first else '') + call.function | tojson -}}
    {%- endfor -%}
    {{- eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '### Assistant:\\n' -}}{%- endif -%}
"""
"""For a model that has none. It ends an answer with the token at which a base model already stops."""

TokenPieces = dict[int, list[int]]
"""For the id of each of `model.new_tokens`, the ids that its text had before."""

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")


def load_tokenizer(model: ModelSpec) -> Any:
    """A transformers tokenizer whose chat template is the one that is trained, with `template_args` built in."""
    return _extended(model)[0]


def token_pieces(model: ModelSpec) -> TokenPieces:
    return _token_pieces(model.model_dump_json()) if model.new_tokens else {}


@functools.lru_cache(maxsize=1)
def _token_pieces(model: str) -> TokenPieces:
    """Building a model asks several times."""
    return _extended(ModelSpec.model_validate_json(model))[1]


def _extended(model: ModelSpec) -> tuple[Any, TokenPieces]:
    tokenizer, folder = _load(model)
    if not getattr(tokenizer, "is_fast", False):
        raise UserError(
            f"The tokenizer {type(tokenizer).__name__} is written in Python and cannot say where its tokens lie. "
            "Name a folder with a tokenizer.json, or a SentencePiece .model file, in model.tokenizer.",
            "model.tokenizer",
        )
    template = (
        _given_template(model) or tokenizer.chat_template or _processor_template(folder) or _plain_template(tokenizer)
    )
    defaults = _argument_defaults(model.template_args)
    if isinstance(template, dict):
        tokenizer.chat_template = {name: _checked(defaults + text) for name, text in template.items()}
    else:
        tokenizer.chat_template = _checked(defaults + template)
    return tokenizer, _add_tokens(tokenizer, model.new_tokens) if model.new_tokens else {}


def _add_tokens(tokenizer: Any, texts: list[str]) -> TokenPieces:
    """A tag that the chat template writes becomes a control token. Any other is text, which rows may hold."""
    known, added = tokenizer.get_vocab(), {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    structure = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    pieces = [[known[text]] if text in known else tokenizer.encode(text, add_special_tokens=False) for text in texts]
    for text in texts:
        if text in added and added[text].special and text not in structure:
            raise UserError(
                f"model.new_tokens: {text!r} is one of the tokenizer's control tokens, which rows cannot write. "
                "Choose another text.",
                "model.new_tokens",
            )
    tokenizer.add_tokens(
        [
            AddedToken(text, special=text.startswith(("<", "[")) and text in structure, normalized=False)
            for text in texts
            if text not in added
        ]
    )
    return dict(zip(tokenizer.convert_tokens_to_ids(texts), pieces, strict=True))


def _load(model: ModelSpec) -> tuple[Any, Path | None]:
    logging.getLogger("transformers").setLevel(logging.ERROR)
    named = model.tokenizer
    if named is not None and named.lower().endswith((".model", ".json")):
        return _from_file(_local_file(named, "model.tokenizer")), None
    owner = model if named is None else ModelSpec(path=named, trust_remote_code=model.trust_remote_code)
    try:
        folder = base_model.fetch(owner, weights=False)
        if not _vocabulary_files(folder) and (base := base_model.adapter_base(owner)):
            folder = base_model.fetch(base, weights=False)
    except UserError as error:
        raise error if named is None else UserError(f"model.tokenizer: {error}", "model.tokenizer") from None
    place = owner.path or owner.weights
    if not _vocabulary_files(folder):
        raise UserError(f"{place} has no tokenizer. Name one in model.tokenizer.", "model.tokenizer")
    names_its_class = (folder / "tokenizer_config.json").exists() or (
        (folder / "config.json").exists() and not owner.weights
    )
    if not names_its_class:
        return _from_file(_vocabulary_files(folder)[0]), folder
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=owner.trust_remote_code, local_files_only=True
        ), folder
    except Exception as error:  # the library raises many types, bare Exception among them
        raise UserError(f"The tokenizer of {place} cannot be loaded: {error}", "model.tokenizer") from None


def _vocabulary_files(folder: Path) -> list[Path]:
    return [file for pattern in _VOCABULARY_FILES for file in sorted(folder.glob(pattern))]


def _local_file(path: str, param: str) -> Path:
    file = Location(path)
    require_allowed(str(file), param)
    if not file.is_file():
        raise UserError(f"{param}: the file {path} does not exist.", param)
    return model_files.local_copy(file.parent, [file.name]) / file.name


def _from_file(file: Path) -> Any:
    """A bare `tokenizer.json`, or a SentencePiece model, which then encodes as SentencePiece itself does."""
    import sentencepiece
    from transformers import TokenizersBackend

    try:
        if file.suffix == ".json":
            tokenizer = TokenizersBackend(tokenizer_file=str(file))
            ends = (
                name
                for name in ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]")
                if name in tokenizer.get_added_vocab()
            )
            tokenizer.eos_token = next(ends, None)
            return tokenizer
        sentencepiece.SentencePieceProcessor(model_file=str(file))  # transformers would try other formats on it
        return TokenizersBackend(**TokenizersBackend._convert_from_sentencepiece(str(file), {}))
    except Exception as error:  # the libraries raise many types, bare Exception among them
        raise UserError(
            f"{file.name} is no SentencePiece model or tokenizer.json ({error}).", "model.tokenizer"
        ) from None


def _given_template(model: ModelSpec) -> str | None:
    if model.chat_template is None or model.inline_template:
        return model.chat_template
    file = _local_file(model.chat_template, "model.chat_template")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"model.chat_template: {file.name} is not UTF-8. Save it so.", "model.chat_template") from None


def _processor_template(folder: Path | None) -> str | None:
    """Models with a vision tower keep their template beside the tokenizer, where only a processor looks."""
    if folder is None or not (folder / "chat_template.json").exists():
        return None
    return model_files.read_json(folder / "chat_template.json").get("chat_template")


def _plain_template(tokenizer: Any) -> str:
    """It writes a BOS token only if the tokenizer puts one before plain text too."""
    return PLAIN_TEMPLATE if _prefix_ids(tokenizer) else PLAIN_TEMPLATE.partition("\n")[2]


def _argument_defaults(arguments: dict[str, Any]) -> str:
    """Template code that sets the arguments unless a caller does, so that they hold wherever the model is served."""
    if strange := [name for name in arguments if not name.isidentifier()]:
        raise UserError(f"model.template_args: {strange[0]!r} cannot be the name of a variable.", "model.template_args")
    return "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in arguments.items()
    )


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _checked(template: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        _compile_jinja_template(template)
    except TemplateSyntaxError as error:
        raise UserError(
            f"The chat template has an error in line {error.lineno}: {error.message}", "model.chat_template"
        ) from None
    return template


def _prefix_ids(tokenizer: Any) -> tuple[int, ...]:
    encoding = tokenizer.backend_tokenizer.encode("a")
    first = encoding.sequence_ids.index(0) if 0 in encoding.sequence_ids else 0
    return tuple(encoding.ids[:first])


def _model_stop_ids(model: ModelSpec) -> list[int]:
    config = base_model.read_config(model)
    configs = [config, config.get("text_config") or {}]
    if model.path is not None and (file := base_model.fetch(model, weights=False) / "generation_config.json").exists():
        configs.append(model_files.read_json(file))
    found = [config.get("eos_token_id") for config in configs]
    return [token for ids in found for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def encoder_of(tokenizer: Any, model: ModelSpec | None = None) -> Encoder:
    """The part of a transformers tokenizer that tokenising tasks need, without the library."""
    templates = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    if "default" not in templates:
        raise UserError(
            "The model has several chat templates and no default. Give one in model.chat_template.",
            "model.chat_template",
        )
    stop_ids = [tokenizer.eos_token_id, *(_model_stop_ids(model) if model else [])]
    facts = TokenizerFacts(
        prefix_ids=_prefix_ids(tokenizer),
        eos_id=tokenizer.eos_token_id,
        model_stop_ids=tuple(dict.fromkeys(token for token in stop_ids if token is not None)),
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        has_template=not templates["default"].endswith(PLAIN_TEMPLATE.partition("\n")[2]),
        unknown_id=tokenizer.unk_token_id
        if tokenizer.unk_token not in (tokenizer.eos_token, tokenizer.bos_token)
        else None,
        date=datetime.date.today().isoformat(),
    )
    return Encoder(tokenizer.backend_tokenizer.to_str().encode(), facts)
