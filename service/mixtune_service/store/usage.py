"""What teams may use, and what they have used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pydantic import ByteSize
from sqlalchemy import Connection, func, insert, select, update

from mixtune.client.team_objects import Limits
from mixtune_service.months import by_month, month_of
from mixtune_service.refusals import OverLimit
from mixtune_service.store.database import Database
from mixtune_service.store.records import ACTIVE, JobRecord
from mixtune_service.store.tables import files, jobs, team_limits, usage

EVERY_TEAM = "*"
FREE_DISK = "Free some with `mixtune delete`, or ask the operator for more; `mixtune usage` shows what takes it."


@dataclass(frozen=True)
class Charge:
    """One job's use of one month."""

    team: str
    job_id: str
    name: str | None
    created_by: str | None
    gpu_seconds: float
    cost: float | None

    def __add__(self, other: "Charge") -> "Charge":
        costs = [one.cost for one in (self, other) if one.cost is not None]
        return replace(self, gpu_seconds=self.gpu_seconds + other.gpu_seconds, cost=sum(costs) if costs else None)


@dataclass(frozen=True)
class Account:
    """A team as it stands now."""

    limits: Limits
    gpus: int = 0
    """The most that its active jobs can hold."""
    gpu_seconds: float = 0
    """Of this month."""
    disk_bytes: int = 0


class Accounts(dict[str, Account]):
    def __init__(self, defaults: Limits | None = None) -> None:
        self._defaults = defaults or Limits(team=EVERY_TEAM)

    def __missing__(self, team: str) -> Account:
        return Account(self._defaults.model_copy(update={"team": team}))


class Usage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def limits_as_set(self) -> list[Limits]:
        with self._database.read() as connection:
            return [Limits(**row._asdict()) for row in connection.execute(select(team_limits).order_by("team"))]

    def limits(self, team: str) -> Limits:
        with self._database.read() as connection:
            return limits_of(connection, team)

    def set_limits(self, team: str, changes: Mapping[str, float | None]) -> Limits:
        own = select(team_limits).filter_by(team=team)
        with self._database.exclusive() as connection:
            if connection.execute(own).first() is None:
                connection.execute(insert(team_limits).values(team=team))
            connection.execute(update(team_limits).filter_by(team=team).values(team=team, **changes))
            return Limits(**connection.execute(own).one()._asdict())

    def require_disk(self, team: str, more_bytes: int = 0) -> None:
        with self._database.read() as connection:
            require_disk(connection, team, more_bytes)

    def accounts(self, now: float, *, disk: bool = False) -> Accounts:
        """Adding up the disk reads every job, so unless `disk` is set it is done only where there is a limit."""
        with self._database.read() as connection:
            stored = {row.team: row._asdict() for row in connection.execute(select(team_limits))}
            sums = select(usage.c.team, func.sum(usage.c.gpu_seconds)).filter_by(month=month_of(now)).group_by("team")
            seconds: dict[str, float] = defaultdict(float, connection.execute(sums).all())
            gpus: dict[str, int] = defaultdict(int)
            for job in _holders(connection):
                gpus[job.team] += job.most_gpus
                seconds[job.team] += sum(one.gpu_seconds for month, one in charges(job, now) if month == month_of(now))
            limited = any(limits["disk_bytes"] is not None for limits in stored.values())
            taken = _disk_by_team(connection) if disk or limited else {}
        accounts = Accounts(_joined(EVERY_TEAM, stored))
        for team in {*stored, *seconds, *taken} - {EVERY_TEAM}:
            accounts[team] = Account(_joined(team, stored), gpus[team], seconds[team], taken.get(team, 0))
        return accounts

    def of_month(self, month: str, team: str | None, now: float) -> list[Charge]:
        """With what running jobs have used up to `now`."""
        query = select(*(column for column in usage.c if column.name != "month")).filter_by(month=month)
        with self._database.read() as connection:
            rows = connection.execute(query if team is None else query.filter_by(team=team))
            found = {row.job_id: Charge(**row._asdict()) for row in rows}
            for job in (job for job in _holders(connection) if team in (None, job.team)):
                for charge in (charge for its_month, charge in charges(job, now) if its_month == month):
                    found[job.id] = found[job.id] + charge if job.id in found else charge
        return list(found.values())


def charges(job: JobRecord, until: float) -> Iterator[tuple[str, Charge]]:
    """By month, for the GPUs that the job has held since they were last booked."""
    for month, seconds in by_month(job.gpus_since or until, until) if job.gpus and not job.awaits_nodes else ():
        cost = None if job.price is None else job.price * job.gpus * seconds / 3600
        yield month, Charge(job.team, job.id, job.spec.get("name"), job.created_by, job.gpus * seconds, cost)


def book(connection: Connection, job: JobRecord, until: float) -> None:
    """The job's row is locked, so nobody else books for it."""
    for month, charge in charges(job, until):
        key = {"month": month, "team": job.team, "job_id": job.id}
        if row := connection.execute(select(usage.c.gpu_seconds, usage.c.cost).filter_by(**key)).first():
            total = charge + replace(charge, **row._asdict())
            connection.execute(update(usage).filter_by(**key).values(gpu_seconds=total.gpu_seconds, cost=total.cost))
        else:
            connection.execute(insert(usage), {"month": month, **vars(charge)})


def limits_of(connection: Connection, team: str) -> Limits:
    rows = connection.execute(select(team_limits).where(team_limits.c.team.in_((team, EVERY_TEAM))))
    return _joined(team, {row.team: row._asdict() for row in rows})


def has_room_for(connection: Connection, job: JobRecord) -> bool:
    """Whether the team's GPUs at once allow this job beside its active ones."""
    limit = limits_of(connection, job.team).gpus
    return limit is None or job.most_gpus <= max(
        limit - sum(one.most_gpus for one in _holders(connection) if one.team == job.team), 0
    )


def require_disk(connection: Connection, team: str, more_bytes: int = 0) -> None:
    if (limit := limits_of(connection, team).disk_bytes) is None:
        return
    taken = _disk_by_team(connection, team).get(team, 0)
    if taken + max(more_bytes, 1) > limit:
        more = f", and this needs {size(more_bytes)} more" if more_bytes else ""
        raise OverLimit(f"Team {team} uses {size(taken)} of its {size(limit)} of disk{more}. {FREE_DISK}")


def size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


def _joined(team: str, stored: Mapping[str, Mapping[str, object]]) -> Limits:
    own = {name: value for name, value in stored.get(team, {}).items() if value is not None}
    return Limits.model_validate({**stored.get(EVERY_TEAM, {}), **own, "team": team})


def _holders(connection: Connection) -> list[JobRecord]:
    rows = connection.execute(select(jobs).where(jobs.c.status.in_(ACTIVE), jobs.c.gpus > 0))
    return [JobRecord(**row._asdict()) for row in rows]


def _disk_by_team(connection: Connection, team: str | None = None) -> dict[str, int]:
    taken: dict[str, int] = defaultdict(int)
    for column, present in ((files.c.size, files.c.state != "deleted"), (jobs.c.disk_bytes, ~jobs.c.deleted)):
        owner = column.table.c.team
        query = select(owner, func.sum(column)).where(present, *[owner == team] * (team is not None)).group_by(owner)
        for name, total in connection.execute(query):
            taken[name] += int(total or 0)
    return taken
