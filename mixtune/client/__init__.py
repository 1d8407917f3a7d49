"""A typed client for the mixtune service.

with Client("http://127.0.0.1:8000") as client:
    job = client.submit("job.yaml")
    for event in client.follow(job.id):
        print(event)
    client.download(job.id, "tuned-model")
"""

from mixtune.client.api import Client
from mixtune.client.connection import ApiError, ServiceError
from mixtune.client.objects import (
    Checkpoint,
    Cluster,
    Curve,
    DevicePool,
    File,
    Inspection,
    Job,
    JobStatus,
    Metrics,
    Secret,
)
from mixtune.client.team_objects import Limits, Sweep, Usage, Webhook
from mixtune.runs.estimate import Estimate
from mixtune.runs.evaluation import AnsweredRow, EvaluationResult
from mixtune.runs.events import CheckpointEvent, EvalEvent, Event, MixEvent, NoticeEvent, StatusEvent, StepEvent
from mixtune.runs.summary import Pushed, Summary

__all__ = [
    "AnsweredRow",
    "ApiError",
    "Checkpoint",
    "CheckpointEvent",
    "Client",
    "Cluster",
    "Curve",
    "DevicePool",
    "Estimate",
    "EvalEvent",
    "EvaluationResult",
    "Event",
    "File",
    "Inspection",
    "Job",
    "JobStatus",
    "Limits",
    "Metrics",
    "MixEvent",
    "NoticeEvent",
    "Pushed",
    "Secret",
    "ServiceError",
    "StatusEvent",
    "StepEvent",
    "Summary",
    "Sweep",
    "Usage",
    "Webhook",
]
