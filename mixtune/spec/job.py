"""Internal: the whole spec, and the rules that span its sections."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from mixtune.errors import UserError
from mixtune.spec.benchmarks import is_task_file
from mixtune.spec.export import ExportSpec
from mixtune.spec.fields import AnyCase, NotAFlag, OneOrMany, Section, Text, refusal
from mixtune.spec.keys import with_values
from mixtune.spec.limits import check_limits
from mixtune.spec.messages import explain
from mixtune.spec.model import ModelField, TuneSpec
from mixtune.spec.self_replay import SelfReplayField
from mixtune.spec.sources import MixSpec, SourceSpec, lacks_name, name_from_path
from mixtune.spec.sweep import SweepField, combinations, label, swept_paths
from mixtune.spec.training import CheckpointsSpec, ComputeSpec, EvalSpec, TrainSpec

Tracker = Annotated[Literal["tensorboard", "mlflow", "wandb"], AnyCase]

SUPERVISED_RATES = {"lora": 2e-4, "full": 1e-5}
# At the rates that suit supervised rows, a preference loss lowers the chosen answers along with the rejected ones.
PREFERENCE_RATES = {"lora": 2e-5, "full": 1e-6}


class JobSpec(Section):
    """One fine-tuning job. A setting that is `None` is chosen when the run starts, and stored in `spec.json`."""

    name: Annotated[Text, Field(max_length=200)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32), NotAFlag] = 42
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), NotAFlag] = 0
    """Queue order; higher starts first."""
    model: ModelField
    sources: list[SourceSpec] = Field(min_length=1)
    mix: MixSpec = MixSpec()
    self_replay: SelfReplayField = None
    """Unless given, on when a chat model is tuned on conversations."""
    tune: TuneSpec = TuneSpec()
    train: TrainSpec = TrainSpec()
    eval: EvalSpec = EvalSpec()
    checkpoints: CheckpointsSpec = CheckpointsSpec()
    compute: ComputeSpec = ComputeSpec()
    export: ExportSpec = ExportSpec()
    trackers: Annotated[list[Tracker], OneOrMany] = Field(default_factory=list)
    """Where metrics are also sent."""
    sweep: SweepField = Field(None, exclude_if=lambda sweep: sweep is None)
    """Values to try, such as `train.learning_rate: [1e-4, 3e-4]`. A service runs a job for each combination."""

    @property
    def learning_rate(self) -> float:
        """The peak rate: the one given, or the method's default."""
        return self.train.learning_rate or SUPERVISED_RATES[self.tune.method]

    @property
    def betas(self) -> tuple[float, float]:
        """Those given, or AdamW's usual ones."""
        return self.train.betas or (0.9, 0.999)

    def given(self) -> dict[str, Any]:
        """The settings that were written, without defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def changed(self, values: Mapping[str, Any]) -> "JobSpec":
        """A validated copy with other values, keyed like `train.steps` or `sources[0].path`."""
        return parse_spec(with_values(self.given(), values), earlier=self)

    def paths(self) -> dict[str, str]:
        """Every setting that names something to read, by its key."""
        named = {
            "model.path": self.model.path,
            "model.tokenizer": self.model.tokenizer,
            "model.weights": self.model.weights,
            "model.chat_template": None if self.model.inline_template else self.model.chat_template,
            "self_replay.prompts": self.self_replay.prompts if self.self_replay else None,
        }
        for index, source in enumerate(self.sources):
            named[f"sources[{index}].path"] = source.path
            named[f"sources[{index}].eval_path"] = source.eval_path
        named |= {f"eval.benchmarks[{at}]": task for at, task in enumerate(self.eval.benchmarks) if is_task_file(task)}
        return {key: path for key, path in named.items() if path is not None} | swept_paths(self.sweep or {})

    def runs(self) -> "list[tuple[dict[str, Any], JobSpec]]":
        """The swept values and the spec of each run. Without a sweep there is one."""
        if self.sweep is None:
            return [({}, self)]
        shared, runs = {key: value for key, value in self.given().items() if key != "sweep"}, []
        if shared.get("export", {}).get("hub") and not any(key.startswith("export.hub") for key in self.sweep):
            raise UserError("export.hub would get every run of the sweep. Remove it, and push the best.", "export.hub")
        for values in combinations(self.sweep):
            name = ": ".join(filter(None, [self.name and self.name[:100], label(values)]))[:200]
            try:
                runs.append((values, parse_spec(with_values(shared, {**values, "name": name}))))
            except UserError as error:
                key = f"sweep.{error.param}" if error.param in values else "sweep"
                raise UserError(f"{key}, with {label(values)[:200]}: {error.message}", key) from None
        return runs

    @field_validator("sources", mode="before")
    @classmethod
    def _names_of_their_own(cls, sources: Any) -> Any:
        if not isinstance(sources, list) or not any(map(lacks_name, sources)):
            return sources
        taken = {str(one.get("name") if isinstance(one, dict) else getattr(one, "name", None)) for one in sources}
        uses: Counter[str] = Counter()
        named = []
        for source in sources:
            if lacks_name(source):
                name = stem = name_from_path(source["path"])
                while name in taken:
                    uses[stem] += 1
                    name = f"{stem}-{uses[stem] + 1}"
                taken.add(name)
                source = {"name": name} | source
            named.append(source)
        return named

    @model_validator(mode="after")
    def _sources_can_be_mixed(self) -> Self:
        seen = set()
        for index, source in enumerate(self.sources):
            if source.name in seen:
                raise refusal(f"repeats {source.name!r}. Give each source its own name", f"sources[{index}].name")
            seen.add(source.name)
        trained = [source for source in self.sources if source.weight != 0]
        if not trained:
            raise refusal("all have weight 0, so nothing would be trained", "sources")
        unweighted = [source for source in trained if source.weight is None]
        only_replay_is_weighted = all(source.replay == (source.weight is not None) for source in trained)
        leaves_a_rest = only_replay_is_weighted and sum(source.weight or 0 for source in trained) < 1
        if unweighted and len(unweighted) < len(trained) and not leaves_a_rest:
            key = f"sources[{self.sources.index(unweighted[0])}].weight"
            raise refusal("is missing. Give all sources a weight, or none, or only replay its share below 1", key)
        if all(source.replay for source in trained) and not (self.train.steps or self.train.tokens):
            raise refusal("or train.tokens is needed: only replay is trained, and replay has no epochs", "train.steps")
        return self

    @model_validator(mode="after")
    def _schedule_names_sources(self) -> Self:
        names = dict.fromkeys(source.name for source in self.sources)
        for index, phase in enumerate(self.mix.schedule):
            key = f"mix.schedule[{index}].weights"
            for name in phase.weights:
                if name not in names:
                    raise refusal(f"names {name!r}, which is no source. The sources are {', '.join(names)}", key)
            if not any(phase.weights.values()):
                raise refusal("needs a weight above 0", key)
        return self

    @model_validator(mode="after")
    def _budget_can_be_held(self) -> Self:
        if self.mix.forgetting_budget is None:
            return self
        key = "mix.forgetting_budget"
        if not any(source.replay for source in self.sources):
            raise refusal("needs a source with `replay: true` to measure forgetting on. Its weight may be 0", key)
        if all(source.replay or source.weight == 0 for source in self.sources):
            raise refusal("needs a trained source that is not replay", key)
        if self.mix.schedule:
            raise refusal("moves the weights itself, so it cannot be combined with mix.schedule. Remove one", key)
        return self

    @model_validator(mode="after")
    def _metrics_have_what_they_need(self) -> Self:
        names = [source.name for source in self.sources]
        if self.eval.selecting and (name := self.eval.selecting[0]) not in names:
            raise refusal(f"names {name!r}, which is no source. The sources are {', '.join(names)}", "eval.select")
        judged = any("judge" in (source.metrics or ()) for source in self.sources)
        if judged and self.eval.judge is None:
            raise refusal("is missing, and the metric judge needs its url and model", "eval.judge")
        if self.eval.judge and not judged:
            raise refusal("would judge nothing. Add judge to a source's metrics", "eval.judge")
        return self

    @model_validator(mode="after")
    def _others_can_load_the_export(self) -> Self:
        for key in ("gguf", "hub"):
            if self.model.factory and getattr(self.export, key):
                raise refusal(
                    "needs a transformers model, and model.factory builds another. Remove it", f"export.{key}"
                )
        return self

    @model_validator(mode="after")
    def _floor_is_below_peak(self) -> Self:
        if self.train.min_learning_rate > self.learning_rate:
            raise refusal(f"is above train.learning_rate ({self.learning_rate:g})", "train.min_learning_rate")
        return self


def parse_spec(settings: object, *, earlier: JobSpec | None = None) -> JobSpec:
    """Validates a spec given as plain values. Raises `UserError` with the key and the fix.

    A value that is out of range passes if `earlier`, the spec that this one goes on from, has it too.
    """
    spec = stored_spec(settings)
    check_limits(spec.given(), earlier.given() if earlier else {})
    spec.runs()
    return spec


def stored_spec(settings: object) -> JobSpec:
    """A spec that was accepted once, perhaps under other limits."""
    if not isinstance(settings, Mapping):
        raise UserError("A spec is a mapping with at least the keys model and sources.")
    try:
        return JobSpec.model_validate(settings)
    except ValidationError as error:
        raise explain(error, JobSpec) from None
