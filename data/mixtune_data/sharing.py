"""Takes over the data that another run of the same sweep has prepared, and the base model's results on it."""

import fnmatch
import os
from contextlib import suppress

from mixtune.errors import UserError
from mixtune.runs import written
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_data.plan import DataPlan
from mixtune_data.prepare import check_unchanged
from mixtune_data.store import load_plan, save_plan


def shared_plan(spec: JobSpec, folder: RunFolder) -> DataPlan | None:
    """None unless the service has named a run, and its data is still there."""
    if origin := os.environ.get(SHARED_DATA_VARIABLE):
        with suppress(UserError, OSError):
            return _copied(spec, RunFolder(Location(origin)), folder)
    return None


def _copied(spec: JobSpec, origin: RunFolder, folder: RunFolder) -> DataPlan:
    """`spec` differs from the origin's only in settings that play no part in preparing.

    A copy, so that either run can be deleted or moved without the other.
    """
    plan = check_unchanged(spec.changed({"train.epochs": load_plan(origin).spec.train.epochs}), origin)
    if origin.synthesized.exists():
        origin.synthesized.copy_to(folder.synthesized)
    with written.replacing(folder, written.DATA):
        for name in origin.data.files().keys() - {"plan.json"}:
            (origin.data / name).copy_to(folder.data / name)
        save_plan(plan, folder)
    for name in fnmatch.filter(origin.base_results.files(), "*.json"):
        (origin.base_results / name).copy_to(folder.base_results / name)
    return plan
