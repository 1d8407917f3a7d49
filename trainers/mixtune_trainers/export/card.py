"""The model card: what was trained, with which result, and how to use it."""

import json
import shlex
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec


@dataclass(frozen=True)
class Card:
    spec: JobSpec
    step: int
    summary: Summary | None
    base: str
    on_hub: bool
    adapter: bool
    chat: bool
    model_class: str
    whole_parameters: bool
    """Whether the adapter also holds parameters that trained in full."""
    mergeable: bool

    def text(self) -> str:
        environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
        environment.filters.update(shell=shlex.quote, string=json.dumps, plain=_plain)
        template = environment.from_string(
            files("mixtune_trainers.export").joinpath("card.md.jinja").read_text("utf-8")
        )
        # The summary's losses are those of the step that the run delivered.
        sources = self.summary.sources if self.summary and self.summary.selected_step == self.step else {}
        return template.render(vars(self), sources=sources)


def _plain(text: str) -> str:
    """Users' names, as text in Markdown."""
    return "".join(f"\\{letter}" if letter in "\\`*_[]<>|#&!~" else letter for letter in " ".join(text.split()))
