"""Ten teams and their jobs, on the real reconciler and database. Only Ray and the clock are stand-ins.

python -m benchmarks.fair_share

The stand-in keeps its own books of who held what, and the limits are judged by those.
"""

import json
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import event

from mixtune.runs.events import StatusEvent
from mixtune.spec import parse_spec
from mixtune_service import actions
from mixtune_service.refusals import OverLimit
from mixtune_service.scheduler.cluster import Capacity, RayJob
from mixtune_service.store.records import Caller
from tests.service.site import Site, spec

GPUS, TICK = 48, 60
NEW_MONTH = datetime(2026, 2, 1, tzinfo=UTC).timestamp()
TEAMS = {f"team-{n}": {"gpus": (8, 16, 32)[n % 3], "priority": 0} for n in range(10)}
TEAMS["team-0"]["priority"] = 5
GREEDY, SHORT_OF_HOURS = "team-8", {"team-1", "team-2"}


@dataclass
class Wanted:
    team: str
    ticks_left: int
    queued_at: float
    waited: float | None = None


def simulate(site, count):
    """Fails if a limit is broken, or a job never ends. Returns each team's longest wait, in minutes."""
    chance = random.Random(21)
    site.ray.room, site.now = Capacity([{"CPU": 64, "GPU": GPUS}]), NEW_MONTH - count // 3 * TICK
    site.store.database.close()
    event.listen(site.store.database.engine, "connect", lambda sqlite, _: sqlite.execute("PRAGMA synchronous = OFF"))
    hours = {team: count / 100 if team in SHORT_OF_HOURS else 1000 for team in TEAMS}
    for team, limits in TEAMS.items():
        site.store.usage.set_limits(team, limits | {"gpu_hours": hours[team]})
    jobs, held, seconds, seen = {}, {}, Counter(), 0
    refused, paused, busiest = 0, set(), 0

    def submit(team):
        nonlocal refused
        least = chance.choice([1, 1, 2, 2, 4, 8, 8, 16, 32 if chance.random() < 0.2 else 4])
        least, ticks = (1, 60) if team in SHORT_OF_HOURS and chance.random() < 0.15 else (least, chance.randint(1, 6))
        priority = chance.choice([0] * 9 + [5])
        given = spec(priority=priority, compute={"workers": [least, least * chance.choice([1, 1, 1, 2])]})
        try:
            job = actions.submit(parse_spec(given), Caller(team), site.store, None)
            jobs[job.id] = Wanted(team, ticks, site.now)
        except OverLimit:
            assert least > TEAMS[team]["gpus"] or priority > TEAMS[team]["priority"]
            refused += 1

    while len(jobs) < count * 0.06:
        submit(GREEDY)
    for _ in range(1500):
        while len(jobs) < count and chance.random() < 0.67:
            submit(chance.choice(list(TEAMS)))
        for submission_id, (job_id, gpus) in list(held.items()):
            job = jobs[job_id]
            job.ticks_left -= 1
            seconds[job.team] += gpus * TICK * (site.now < NEW_MONTH)
            if not job.ticks_left or submission_id in site.ray.stopped:
                site.ray.jobs[submission_id] = RayJob("STOPPED" if job.ticks_left else "SUCCEEDED")
                paused |= {job.team} if job.ticks_left else set()
                del held[submission_id]
        if site.now == NEW_MONTH + 20 * TICK:
            for team in SHORT_OF_HOURS:
                site.store.usage.set_limits(team, {"gpu_hours": 1000})
        site.reconcile(TICK)
        for submission in site.ray.started[seen:]:
            job_id, launched = submission.id.rpartition("-")[0], json.loads(Path(submission.arguments[3]).read_text())
            (least, most), free = launched["compute"]["workers"], GPUS - sum(gpus for _, gpus in held.values())
            held[submission.id] = job_id, (gpus := max(least, min(most, free)))
            if gpus > least:
                site.store.events.append(job_id, site.write(job_id, StatusEvent(status="running", workers=gpus)))
                site.reconciler._book(site.job(job_id))  # As the pass of the next second would.
            if jobs[job_id].waited is None:
                jobs[job_id].waited = site.now - jobs[job_id].queued_at
        seen = len(site.ray.started)
        at_once = Counter()
        for job_id, gpus in held.values():
            at_once[jobs[job_id].team] += gpus
        assert all(gpus <= TEAMS[team]["gpus"] for team, gpus in at_once.items())
        assert (busiest := max(busiest, at_once.total())) <= GPUS
        if len(jobs) == count and not any(job.ticks_left for job in jobs.values()):
            break

    assert site.store.jobs.counts() == {"succeeded": count}
    assert all(seconds[team] <= 3600 * hours[team] for team in TEAMS)
    assert (busiest, refused > 0) == (GPUS, True)
    assert paused <= SHORT_OF_HOURS
    print(f"{count:,} jobs ended, {refused} more were refused, and jobs of {len(paused)} teams paused for their hours.")
    return {team: max(job.waited for job in jobs.values() if job.team == team) / 60 for team in TEAMS}


def main():
    with tempfile.TemporaryDirectory() as home:
        waits = simulate(Site(Path(home), max_queued_jobs=1000), 1000)
    for team, minutes in waits.items():
        about = ", which began with a flood" * (team == GREEDY) + ", which ran out of hours" * (team in SHORT_OF_HOURS)
        print(f"The longest wait of {team}{about}: {minutes:.0f} minutes")


if __name__ == "__main__":
    main()
