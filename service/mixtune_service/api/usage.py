"""Teams' limits, and what they have used."""

import logging
import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, ByteSize, ConfigDict, Field

from mixtune.client.objects import Page
from mixtune.client.team_objects import JobUsage, Limits, TeamUsage, Usage
from mixtune.errors import UserError
from mixtune.spec.fields import NotAFlag
from mixtune_service.api.bodies import Document, documented_body, validated
from mixtune_service.api.context import Limit, TheCaller, TheStore
from mixtune_service.months import month_of
from mixtune_service.refusals import Forbidden
from mixtune_service.store.keys import TEAM_NAME
from mixtune_service.store.store import Store
from mixtune_service.store.usage import EVERY_TEAM, Account, Charge

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["Usage"])


class LimitsRequest(BaseModel):
    """Null removes a limit. One that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    gpus: Annotated[int, Field(ge=0, lt=2**31), NotAFlag] | None = None
    gpu_hours: Annotated[float, Field(ge=0, le=1e12), NotAFlag] | None = None
    disk_bytes: Annotated[ByteSize, Field(ge=0, le=2**62), NotAFlag] | None = Field(None, description="Or as `2TB`.")
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), NotAFlag] | None = None


@router.get("/limits")
def list_limits(caller: TheCaller, store: TheStore) -> Page[Limits]:
    """The limits that apply to your team. An admin key gets every team's, as they were set."""
    return Page[Limits](data=store.usage.limits_as_set() if caller.admin else [store.usage.limits(caller.team)])


@router.patch("/limits/{team}", openapi_extra=documented_body(LimitsRequest, {"gpus": 8, "gpu_hours": 500}))
def set_limits(
    team: Annotated[str, Path(description="A team, or `*` for every team that has no such limit of its own.")],
    body: Document,
    caller: TheCaller,
    store: TheStore,
) -> Limits:
    """Needs an admin key. The limits apply at once, also to jobs that wait or run."""
    if not caller.admin:
        raise Forbidden("Only an admin key may set limits. `mixtune keys create --admin` makes one.")
    if team != EVERY_TEAM and not TEAM_NAME.fullmatch(team):
        raise UserError("A team's name is 1 to 63 lower-case letters, digits, '-' or '_'; * stands for all.", "team")
    unknown = "is no limit; there are gpus, gpu_hours, disk_bytes and priority."
    changes = validated(LimitsRequest, body, unknown).model_dump(exclude_unset=True)
    log.info("team=%s action=limits %s key=%r", team, changes, caller.name or "")
    return store.usage.set_limits(team, changes)


@router.get("/usage")
def get_usage(
    caller: TheCaller,
    store: TheStore,
    month: Annotated[str | None, Query(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$", description="Like `2026-12`.")] = None,
    limit: Limit = 100,
) -> Usage:
    """GPU hours, cost and disk of your team and of each of its jobs, in one month. An admin key sees every team."""
    now, only = time.time(), None if caller.admin else caller.team
    month = month or month_of(now)
    accounts, charges = store.usage.accounts(now, disk=True), store.usage.of_month(month, only, now)
    known = {*accounts, *(charge.team for charge in charges), *(key.team for key in store.keys.all()), caller.team}
    names = [only] if only else sorted(known)
    teams = [_of_team(accounts[name], [one for one in charges if one.team == name]) for name in names]
    jobs = _of_jobs(charges, only, limit + 1, store)
    return Usage(
        month=month, currency=store.settings.currency, teams=teams, jobs=jobs[:limit], has_more=len(jobs) > limit
    )


def _of_team(account: Account, charges: Sequence[Charge]) -> TeamUsage:
    costs = [charge.cost for charge in charges if charge.cost is not None]
    return TeamUsage(
        team=account.limits.team,
        gpu_hours=sum(charge.gpu_seconds for charge in charges) / 3600,
        cost=sum(costs) if costs else None,
        gpus=account.gpus,
        disk_bytes=account.disk_bytes,
        limits=account.limits,
    )


def _of_jobs(charges: Sequence[Charge], team: str | None, most: int, store: Store) -> list[JobUsage]:
    chosen = {charge.job_id: charge for charge in sorted(charges, key=lambda charge: -charge.gpu_seconds)[:most]}
    for job in store.jobs.largest(team, most):
        chosen.setdefault(job.id, Charge(job.team, job.id, job.spec.get("name"), job.created_by, 0, None))
    present = {job.id: job for job in store.jobs.with_ids(chosen)}
    return [
        JobUsage(
            id=charge.job_id,
            team=charge.team,
            name=charge.name,
            created_by=charge.created_by,
            status=found.status if (found := present.get(charge.job_id)) else None,
            gpu_hours=charge.gpu_seconds / 3600,
            cost=charge.cost,
            disk_bytes=(found.disk_bytes or 0) if found else 0,
        )
        for charge in chosen.values()
    ]
