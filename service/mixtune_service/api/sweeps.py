"""The jobs that one spec's `sweep` section made, as a group."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Path

from mixtune.client.team_objects import Sweep
from mixtune_service import actions
from mixtune_service.api.context import TheCaller, TheStore
from mixtune_service.refusals import Conflict, NotFound
from mixtune_service.store.records import JobRecord
from mixtune_service.sweeps.ranking import ranked

router = APIRouter(prefix="/v1/sweeps/{sweep_id}", tags=["Sweeps"])


def _group(
    sweep_id: Annotated[str, Path(description="The `sweep` of any of its jobs.")], caller: TheCaller, store: TheStore
) -> list[JobRecord]:
    group = store.jobs.of_sweep(sweep_id) if sweep_id.isprintable() else []
    if not group or not caller.sees(group[0].team):
        raise NotFound(f"There is no sweep {sweep_id!r}. `mixtune jobs` shows the sweep of each of its runs.")
    return group


TheGroup = Annotated[list[JobRecord], Depends(_group)]


@router.get("")
def get_sweep(group: TheGroup, store: TheStore) -> Sweep:
    """The runs, ranked by what they learned within the budget, and whether the leaders differ by more than noise."""
    return ranked(group, store)


@router.post("/cancel")
def cancel_sweep(group: TheGroup, caller: TheCaller, store: TheStore) -> Sweep:
    """Cancels the runs that have not ended."""
    for job in sorted(group, key=lambda job: job.is_active):  # Or a queued one would take the workers that fall free.
        with suppress(Conflict, NotFound):
            actions.cancel(job, caller, store)
    return ranked(store.jobs.of_sweep(group[0].sweep or "") or group, store)
