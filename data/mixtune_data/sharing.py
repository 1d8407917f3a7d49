"""Takes over the data that another run of the same sweep has prepared."""

from mixtune.runs import written
from mixtune.runs.folder import RunFolder
from mixtune.spec import JobSpec
from mixtune_data.plan import DataPlan
from mixtune_data.prepare import check_unchanged
from mixtune_data.store import load_plan, save_plan


def copy_prepared(spec: JobSpec, origin: RunFolder, folder: RunFolder) -> DataPlan:
    """`spec` differs from the origin's only in settings that play no part in preparing.

    A copy, so that either run can be deleted or moved without the other.
    """
    plan = check_unchanged(spec.changed({"train.epochs": load_plan(origin).spec.train.epochs}), origin)
    with written.replacing(folder, written.DATA):
        for name in origin.data.files().keys() - {"plan.json"}:
            (origin.data / name).copy_to(folder.data / name)
        save_plan(plan, folder)
    return plan
