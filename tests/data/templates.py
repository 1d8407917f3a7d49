"""Tiny tokenizers that carry real models' chat templates."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers.processors import TemplateProcessing

from mixtune_data.tokenizer import encoder_of
from tests.support.models import tiny_tokenizer

END = "<|im_end|>"
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_CONTROL = r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+>|<(?:start|end)_of_\w+>|\[/?INST\]"


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def with_template(template, *, adds_bos=False):
    """The template's control tokens are special tokens, as they are in its own model."""
    tokenizer = tiny_tokenizer()
    control = sorted(set(re.findall(_CONTROL, template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": control})
    if adds_bos:
        bos = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def encoder_with(name):
    return encoder_of(with_template(trl_template(name)))
