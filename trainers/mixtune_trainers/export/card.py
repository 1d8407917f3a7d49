"""The model card: what was trained, with which result, and how to use it."""

import json
import shlex
from dataclasses import dataclass
from importlib.resources import files

import jinja2
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from mixtune.runs import base_model
from mixtune.runs.summary import GgufSummary, Summary
from mixtune.spec.metrics import heading, shown, shown_interval
from mixtune.terminal import printable
from mixtune_trainers.export.contents import Contents, Trained, base_name
from mixtune_trainers.models.structure import changes_its_weight
from mixtune_trainers.report.preferences import LABELS
from mixtune_trainers.step.structure import stacks_of

CARD = "README.md"


@dataclass(frozen=True)
class Published:
    """The card is for the Hub, so it names no source, path or job."""

    repo: str
    withheld_system_prompt: bool


@dataclass(frozen=True)
class Card:
    trained: Trained
    contents: Contents
    summary: Summary | None
    gguf: GgufSummary | None = None
    gguf_alone: bool = False
    published: Published | None = None

    def text(self) -> str:
        environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
        environment.filters.update(shell=_shell, string=json.dumps, plain=_plain)
        environment.globals.update(heading=heading, shown=shown, shown_interval=shown_interval, labels=LABELS)
        template = environment.from_string(
            files("mixtune_trainers.export").joinpath("card.md.jinja").read_text("utf-8")
        )
        spec, tuning, module = self.trained.spec, self.trained.tuning, self.contents.module
        base, on_hub = base_name(spec.model), base_model.on_hub(spec.model)
        layers = [module.get_submodule(name) for name in tuning.adapted_layers]
        # The summary's figures are those of the step that the run delivered.
        summary = self.summary if self.summary and self.summary.selected_step == self.trained.step else None
        text = template.render(
            vars(self.contents) | vars(self),
            spec=spec,
            step=self.trained.step,
            summary=summary,
            names={
                source.name: f"{'Replay' if source.replay else 'Source'} {number}" if self.published else source.name
                for number, source in enumerate(spec.sources, 1)
            },
            objectives={source.name: source.objective for source in self.trained.plan.sources},
            base="a private model" if self.published and not on_hub else base_model.service_id(base) or base,
            on_hub=on_hub,
            job=base_model.service_id(str(self.trained.folder)),
            chat=self.trained.tokenizer.chat,
            system_prompt=self.trained.tokenizer.system_prompt,
            model_class=_auto_class(module),
            plain_lora=not (
                spec.tune.dora or tuning.whole_parameters or tuning.token_layers or any(map(stacks_of, layers))
            ),
            mxfp4=(base_model.read_config(spec.model).get("quantization_config") or {}).get("quant_method") == "mxfp4",
            mergeable=not any(map(changes_its_weight, layers)),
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
