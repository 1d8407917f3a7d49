"""Makes the system prompt that was trained the default of a chat template, wherever that template is run."""

import json
import re
from typing import Any

_START = "{#- The system prompt that this model was trained with. #}\n{%- set trained_system_prompt = "
_END = "{#- The model's own template follows. #}\n"
_OURS = re.compile(f"{re.escape(_START)}([^\n]*) %}}\n.*?{re.escape(_END)}", re.DOTALL)

_AS_MESSAGE = """\
{%- if messages and messages[0]['role'] not in ('system', 'developer') %}
    {%- set trained_parts = [{'type': 'text', 'text': trained_system_prompt}] %}
    {%- set trained_content = trained_system_prompt if messages[0]['content'] is string else trained_parts %}
    {%- set messages = [{'role': 'system', 'content': trained_content}] + messages | list %}
{%- endif %}
"""

# For a template without a system role. It folds a given prompt too: whoever did that before calling it would get both.
_IN_FIRST_QUESTION = """\
{%- if messages | length > 1 and messages[0]['role'] == 'system' %}
    {%- set trained_content = messages[0]['content'] %}
    {%- set trained_system_prompt = trained_content if trained_content is string else trained_content[0]['text'] %}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- if messages and messages[0]['role'] == 'user' %}
    {%- if messages[0]['content'] is string %}
        {%- set trained_content = trained_system_prompt + '\\n\\n' + messages[0]['content'] %}
    {%- else %}
        {%- set trained_parts = [{'type': 'text', 'text': trained_system_prompt + '\\n\\n'}] %}
        {%- set trained_content = trained_parts + messages[0]['content'] %}
    {%- endif %}
    {%- set messages = [{'role': 'user', 'content': trained_content}] + messages[1:] | list %}
{%- endif %}
"""


def with_default_system(template: str, prompt: str, tokenizer: Any) -> str:
    """A conversation without a system message gets `prompt`, in place of any default from an earlier run."""
    own = without_default_system(template)
    code = _AS_MESSAGE if _has_system_role(own, tokenizer) else _IN_FIRST_QUESTION
    return f"{_START}{json.dumps(prompt, ensure_ascii=False)} %}}\n{code}{_END}{own}"


def without_default_system(template: str) -> str:
    return _OURS.sub("", template)


def default_system(template: str) -> str | None:
    found = _OURS.search(template)
    return json.loads(found[1]) if found else None


def _has_system_role(template: str, tokenizer: Any) -> bool:
    mark = "A system prompt"
    for in_parts in (False, True):
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in (("system", mark), ("user", "A question"))
        ]
        try:
            if mark in tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False):
                return True
        except Exception:  # A template is a program, and may refuse in any way.
            continue
    return False
