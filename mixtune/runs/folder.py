"""Where each part of a run lives."""

import json
from dataclasses import dataclass

from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune.spec.job import stored_spec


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
    def trackers(self) -> Location:
        return self.location / "trackers"

    @property
    def tensorboard(self) -> Location:
        return self.location / "tensorboard"

    def checkpoint(self, step: int) -> Location:
        return self.checkpoints / f"step-{step}"

    def row_losses(self, step: int) -> Location:
        """The summed loss of each held-out example at that step, by source."""
        return self.location / "evals" / f"step-{step}.json"

    def foreign_files(self) -> list[str]:
        """What a new run would overwrite."""
        ours = [self.spec_file, self.summary_file, self.events, self.events_file, self.data, self.checkpoints]
        ours += [self.model, self.merged, self.origin_file, self.row_losses(0).parent]
        ours += [self.report_file, self.predictions_file]
        ours += [self.trackers, self.tensorboard]
        return [child.name for child in self.location.children() if child in ours]

    def holds_run(self) -> bool:
        return self.spec_file.exists()

    def read_spec(self) -> JobSpec:
        """The spec with every default as it was chosen for this run."""
        return stored_spec(json.loads(self.spec_file.read_bytes()))

    def write_spec(self, spec: JobSpec) -> None:
        self.spec_file.write_bytes(spec.model_dump_json(indent=2).encode() + b"\n")

    def read_summary(self) -> Summary | None:
        try:
            return Summary.model_validate_json(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None

    def write_summary(self, summary: Summary) -> None:
        self.summary_file.write_bytes(summary.model_dump_json(indent=2).encode() + b"\n")
