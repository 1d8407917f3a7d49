"""The model card: what was trained, with which result, and how to use it."""

import json
import shlex
from dataclasses import dataclass
from importlib.resources import files

import jinja2
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from mixtune.runs import base_model
from mixtune.runs.summary import Summary
from mixtune.spec.metrics import heading, shown, shown_interval
from mixtune.terminal import printable
from mixtune_data.plan import DataPlan
from mixtune_trainers.export.contents import Contents, Trained, base_name
from mixtune_trainers.models.structure import changes_its_weight
from mixtune_trainers.report.preferences import LABELS


@dataclass(frozen=True)
class Card:
    trained: Trained
    contents: Contents
    plan: DataPlan
    step: int
    summary: Summary | None

    def text(self) -> str:
        environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
        environment.filters.update(shell=_shell, string=json.dumps, plain=_plain)
        environment.globals.update(heading=heading, shown=shown, shown_interval=shown_interval, labels=LABELS)
        template = environment.from_string(
            files("mixtune_trainers.export").joinpath("card.md.jinja").read_text("utf-8")
        )
        spec, tuning, module = self.trained.spec, self.trained.tuning, self.contents.module
        base = base_name(spec.model)
        text = template.render(
            vars(self.contents),
            spec=spec,
            step=self.step,
            summary=self.summary,
            # The summary's figures are those of the step that the run delivered.
            sources=self.summary.sources if self.summary and self.summary.selected_step == self.step else {},
            objectives={source.name: source.objective for source in self.plan.sources},
            base=base_model.service_id(base) or base,
            on_hub=base_model.on_hub(spec.model),
            job=base_model.service_id(str(self.trained.folder)),
            chat=self.trained.tokenizer.chat,
            system_prompt=self.trained.tokenizer.system_prompt,
            model_class=_auto_class(module),
            plain_lora=not (spec.tune.dora or tuning.whole_parameters or tuning.token_layers),
            mergeable=not any(changes_its_weight(module.get_submodule(name)) for name in tuning.adapted_layers),
        )
        return printable(text)


def _plain(text: str) -> str:
    """Users' names, as text in Markdown."""
    return "".join(f"\\{letter}" if letter in "\\`*_[]<>|#&!~" else letter for letter in " ".join(text.split()))


def _shell(text: str) -> str:
    return shlex.quote(text.replace("\n", " "))


def _auto_class(module: nn.Module) -> str:
    other = type(module).__module__.startswith("transformers.") and (
        MODEL_FOR_CAUSAL_LM_MAPPING.get(type(module.config), None) is not type(module)
    )
    return "AutoModelForImageTextToText" if other else "AutoModelForCausalLM"
