"""A run in the MLflow store that `MLFLOW_TRACKING_URI` names."""

import json
import os
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from mixtune_trainers.trackers.points import Ending, MetricPoint, TrackedRun

_ID_TAG = "mixtune_run_id"
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_LONGEST_VALUE = 500


class MlflowSink:
    def __init__(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "mixtune"
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.{_ID_TAG} = '{run.id}'")
        tags = {_ID_TAG: run.id, "mixtune_folder": str(run.folder)}
        ours = earlier[0] if earlier else client.create_run(experiment_id, run_name=run.name, tags=tags)
        self._id = ours.info.run_id
        client.update_run(self._id, status="RUNNING")
        # MLflow refuses to change a parameter, so one that a resume changed keeps its first value.
        params = {_param_name(key): _text(value) for key, value in run.settings.items()}
        fresh = [Param(key, value) for key, value in params.items() if key not in ours.data.params]
        client.log_batch(self._id, params=fresh, synchronous=True)

    def write(self, points: Sequence[MetricPoint]) -> None:
        metrics = [
            Metric(name, value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])


def _param_name(key: str) -> str:
    """`sources[0].path` as `sources.0.path`. Some keys hold a source's name, and so any character."""
    plain = key.replace("[", ".").replace("]", "")
    return "".join(character if character.isalnum() or character in ".-" else "_" for character in plain)[:250]


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]
