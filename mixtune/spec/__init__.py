"""The job spec: what to train, on what, and how."""

from mixtune.spec.evaluation import EvaluationSpec, parse_evaluation
from mixtune.spec.export import ExportSpec, HubSpec
from mixtune.spec.job import JobSpec, parse_spec
from mixtune.spec.load import load_spec
from mixtune.spec.model import ModelSpec, TuneSpec
from mixtune.spec.self_replay import SelfReplaySpec
from mixtune.spec.sources import Columns, MixPhase, MixSpec, SourceSpec
from mixtune.spec.training import CheckpointsSpec, ComputeSpec, EvalSpec, TrainSpec

__all__ = [
    "CheckpointsSpec",
    "Columns",
    "ComputeSpec",
    "EvalSpec",
    "EvaluationSpec",
    "ExportSpec",
    "HubSpec",
    "JobSpec",
    "MixPhase",
    "MixSpec",
    "ModelSpec",
    "SelfReplaySpec",
    "SourceSpec",
    "TrainSpec",
    "TuneSpec",
    "load_spec",
    "parse_evaluation",
    "parse_spec",
]
