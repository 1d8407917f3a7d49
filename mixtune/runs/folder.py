"""Where each part of a run lives."""

import json
import re
from dataclasses import dataclass

from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune.spec.job import stored_spec

# Each file has all of these keys whenever mixtune wrote it.
_OUR_KEYS = {
    "run.json": {"format_version", "given", "model_fingerprint"},
    "spec.json": {"name", "seed", "priority", "model", "sources", "mix", "tune", "train", "eval", "compute", "export"},
    "summary.json": {"format_version", "status", "stop_reason"},
    "claim.json": {"owner", "host", "pid", "pid_space"},
    "written.json": {"written_by", "files"},
    "events.jsonl": {"seq", "time", "type"},
}
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class RunFolder:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    @property
    def spec_file(self) -> Location:
        return self.location / "spec.json"

    @property
    def summary_file(self) -> Location:
        return self.location / "summary.json"

    @property
    def report_file(self) -> Location:
        return self.location / "report.html"

    @property
    def predictions_file(self) -> Location:
        return self.location / "predictions.jsonl"

    @property
    def origin_file(self) -> Location:
        return self.location / "run.json"

    @property
    def claim_file(self) -> Location:
        return self.location / "claim.json"

    @property
    def written_file(self) -> Location:
        return self.location / "written.json"

    @property
    def staged(self) -> Location:
        return self.location / "staged"

    @property
    def events(self) -> Location:
        return self.location / "events"

    @property
    def events_file(self) -> Location:
        return self.location / "events.jsonl"

    @property
    def data(self) -> Location:
        return self.location / "data"

    @property
    def checkpoints(self) -> Location:
        return self.location / "checkpoints"

    @property
    def model(self) -> Location:
        return self.location / "model"

    @property
    def merged(self) -> Location:
        return self.location / "merged"

    @property
    def gguf(self) -> Location:
        return self.location / "gguf"

    @property
    def trackers(self) -> Location:
        return self.location / "trackers"

    @property
    def tensorboard(self) -> Location:
        return self.location / "tensorboard"

    @property
    def synthesized(self) -> Location:
        return self.location / "synthesized"

    @property
    def base_results(self) -> Location:
        return self.location / "evals" / "base"

    def synthesized_rows(self, index: int, name: str) -> Location:
        return self.synthesized / f"{index}-{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:60]}.jsonl"

    def checkpoint(self, step: int) -> Location:
        return self.checkpoints / f"step-{step}"

    def row_losses(self, step: int) -> Location:
        """The summed loss of each held-out example at that step, by source."""
        return self.location / "evals" / f"step-{step}.json"

    def answers(self, step: int) -> Location:
        """What the model of that step answered: the base model at step 0, and the delivered one."""
        return self.location / "evals" / f"answers-{step}.json"

    def is_ours(self) -> bool:
        """Whether `mixtune train` made this a run folder. A file's name never tells: its content does."""
        return _has_our_keys(self.origin_file)

    def holds_run(self) -> bool:
        """Whether a run got as far as choosing its settings."""
        return _has_our_keys(self.spec_file)

    def foreign_files(self) -> list[str]:
        """What a run would write over, and did not write. `written` knows the same of a run's data and model."""
        taken = [self.events, self.data, self.checkpoints, self.model, self.merged, self.row_losses(0).parent]
        taken += [self.report_file, self.predictions_file, self.trackers, self.tensorboard, self.staged]
        taken += [self.spec_file, self.summary_file, self.events_file]
        taken = [] if self.is_ours() else taken
        return [
            child.name
            for child in self.location.children()
            if child in taken or (child.name in _OUR_KEYS and not _has_our_keys(child) and child.exists())
        ]

    def read_spec(self) -> JobSpec:
        """The spec with every default as it was chosen for this run."""
        settings = json.loads(self.spec_file.read_bytes())
        if (tune := settings.get("tune", {})).get("quantize") == "4bit":
            tune.setdefault("quantize_experts", False)  # A run from before this key has trained on whole experts.
        return stored_spec(settings)

    def write_spec(self, spec: JobSpec) -> None:
        self.spec_file.write_bytes(spec.model_dump_json(indent=2).encode() + b"\n")

    def read_summary(self) -> Summary | None:
        try:
            return Summary.model_validate_json(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None

    def write_summary(self, summary: Summary) -> None:
        self.summary_file.write_bytes(summary.model_dump_json(indent=2).encode() + b"\n")


def _has_our_keys(file: Location) -> bool:
    if not file.is_file():
        return False
    try:
        content = file.read_bytes(0, _MOST_BYTES)
        value = json.loads(content.partition(b"\n")[0] if file.name.endswith(".jsonl") else content)
    except (FileNotFoundError, ValueError, RecursionError):
        return False
    return isinstance(value, dict) and _OUR_KEYS[file.name] <= value.keys()
