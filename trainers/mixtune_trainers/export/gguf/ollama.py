"""An Ollama `Modelfile`. Ollama runs Go templates, not the Jinja one in the file, and would guess at one.

So the chat template is run on conversations of marks, and what it writes around the marks becomes the Go template.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mixtune_trainers.export.gguf.vocabulary import adds_begin, rendered

_DEFAULT_CONTEXT = 4096
_MARK = re.compile("\ufdd1[0-9]\ufdd1")
_ROLES = {"s": "system", "u": "user", "a": "assistant"}

_TEMPLATE = """\
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}{{ else }}{{ %(start)s }}{{ end }}
{{- range $index, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $index)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ %(end)s }}{{ end }}
{{- else if eq .Role "assistant" }}{{ %(before_answer)s }}{{ .Content }}
{{- if not $last }}{{ %(after_answer)s }}{{ end }}
{{- end }}
{{- end }}"""


@dataclass(frozen=True)
class Frame:
    """What a chat template writes around the messages."""

    start: str
    """Before the first question, if there is no system message. It holds the default one."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    end: str
    exact: bool
    """Whether these also make up a longer conversation with a system message."""


def frame_of(tokenizer: Any) -> Frame | None:
    """None if the template does not write each message once, as it is."""
    begin = tokenizer.bos_token if adds_begin(tokenizer, chat=True) else ""

    def around(roles: str) -> list[str]:
        messages = [{"role": _ROLES[role], "content": f"\ufdd1{at}\ufdd1"} for at, role in enumerate(roles)]
        parts = _MARK.split((rendered(tokenizer, messages) or "").removeprefix(begin))
        return parts if len(parts) == len(roles) + 1 else []

    if not (first := around("u")) or not (second := around("uau")):
        return None
    (start, end), exchange = first, second[1:3]
    if system := around("su")[:2]:
        exact = around("suauau") == [*system, *exchange, *exchange, end]
    else:  # As in training, the system message opens the first question.
        system, exact = [start, "\n\n"], around("uauau") == [start, *exchange, *exchange, end]
    return Frame(start, system[0], system[1], exchange[0], exchange[1], end, exact)


def modelfile(file: str, frame: Frame | None, stops: Sequence[str], generation: Mapping[str, Any], longest: int) -> str:
    """It samples as transformers does with this generation config, where Ollama has other defaults."""
    parameters = {"temperature": 0, "repeat_penalty": generation.get("repetition_penalty", 1)}
    if generation.get("do_sample"):
        parameters |= {
            key: generation.get(key, usual) for key, usual in (("temperature", 1), ("top_k", 50), ("top_p", 1))
        }
    if longest > _DEFAULT_CONTEXT:
        parameters["num_ctx"] = longest
    template = "{{ .Prompt }}"
    if frame:
        template = _TEMPLATE % {name: _go_string(text) for name, text in vars(frame).items() if name != "exact"}
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items() if isinstance(value, int | float)]
    return "\n".join(lines) + "\n"


def _go_string(text: str) -> str:
    """Nothing in it is code, and nothing ends the Modelfile's own quotes."""
    escapes = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
    letters = (escapes.get(one) or (one if one.isprintable() else f"\\U{ord(one):08x}") for one in text)
    return f'"{"".join(letters)}"'
