"""Reads a run back with each tracker's own code. Each gives pairs of step and value, by metric."""

import json
import struct
from collections import defaultdict


def tensorboard_scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def mlflow_run(uri):
    """The store's one run, and its metrics."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("mixtune").experiment_id])
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((one.step, one.value) for one in history) for name, history in histories.items()}


def wandb_history(files):
    """From the files that `wandb sync` uploads: LevelDB logs of its protocol buffers, each within one block here."""
    from wandb.proto.wandb_internal_pb2 import Record

    history = defaultdict(list)
    for file in files:
        content, at = file.read_bytes(), 7
        while at < len(content):
            _checksum, length, kind = struct.unpack_from("<IHB", content, at)
            assert kind == 1, "a whole record"
            record, at = Record.FromString(content[at + 7 : at + 7 + length]), at + 7 + length
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for name, value in row.items():
                history[name].append((row["step"], value))
    return history
