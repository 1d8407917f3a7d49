"""Webhooks, and the events that they have yet to get.

An event is stored in the transaction that changes its job, and removed once it has been delivered, so none is lost.
"""

import json
import time
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from mixtune.client.team_objects import Webhook
from mixtune_service.refusals import Conflict, NotFound
from mixtune_service.store.database import Database
from mixtune_service.store.records import Caller, JobRecord, new_id
from mixtune_service.store.tables import deliveries, webhooks

MOST_WEBHOOKS = 10
_OF_TEAM = select(webhooks.c.id).where(webhooks.c.team == bindparam("team"))


@dataclass(frozen=True)
class Delivery:
    id: str
    webhook: str
    url: str
    body: str
    tries: int
    """With the one that is under way."""


class Webhooks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, webhook: Webhook) -> None:
        with self._database.exclusive() as connection:
            urls = list(connection.scalars(select(webhooks.c.url).filter_by(team=webhook.team)))
            if webhook.url in urls:
                raise Conflict(
                    "Your team already has this webhook. For a new secret, delete it and add it again.", "url"
                )
            if len(urls) >= MOST_WEBHOOKS:
                raise Conflict(f"A team may have {MOST_WEBHOOKS} webhooks. Delete one first.")
            connection.execute(insert(webhooks), webhook.model_dump(include=set(webhooks.c.keys())))

    def seen_by(self, caller: Caller) -> list[Webhook]:
        pending = select(func.count()).where(deliveries.c.webhook == webhooks.c.id).scalar_subquery()
        query = select(webhooks, pending.label("pending")).order_by(webhooks.c.created_at)
        with self._database.read() as connection:
            return [Webhook(**row._asdict()) for row in connection.execute(query) if caller.sees(row.team)]

    def remove(self, webhook_id: str, caller: Caller) -> None:
        if webhook_id not in (webhook.id for webhook in self.seen_by(caller)):
            raise NotFound(f"There is no webhook {webhook_id!r}. `mixtune webhooks list` shows yours.")
        with self._database.write() as connection:
            connection.execute(delete(webhooks).filter_by(id=webhook_id))

    def lease(self, now: float, seconds: float, most: int) -> list[Delivery]:
        """Those that are due. If whoever took them dies, they are due again `seconds` later."""
        due = select(deliveries, webhooks.c.url).join(webhooks).where(deliveries.c.due_at <= now)
        due = due.order_by(deliveries.c.due_at).limit(most)
        with self._database.read() as connection:
            if connection.execute(due).first() is None:
                return []
        with self._database.write() as connection:
            rows = connection.execute(due.with_for_update(skip_locked=True, of=deliveries)).all()
            taken = update(deliveries).where(deliveries.c.id.in_([row.id for row in rows]))
            connection.execute(taken.values(due_at=now + seconds, tries=deliveries.c.tries + 1))
        return [Delivery(row.id, row.webhook, row.url, row.body, row.tries + 1) for row in rows]

    def settle(self, delivery: Delivery, now: float, error: str | None, again_at: float | None) -> None:
        outcome = {"error": error} if error else {"error": None, "delivered_at": now}
        with self._database.write() as connection:
            connection.execute(update(webhooks).filter_by(id=delivery.webhook).values(outcome))
            statement = delete(deliveries) if again_at is None else update(deliveries).values(due_at=again_at)
            connection.execute(statement.where(deliveries.c.id == delivery.id))


def announce(connection: Connection, job: JobRecord) -> None:
    """Tells the team's webhooks that the job has come to rest, with OpenAI's names for the events."""
    kind = f"fine_tuning.job.{job.status}"
    if job.kind == "evaluation":
        kind = f"eval.run.{job.status.replace('cancelled', 'canceled')}"
    data = {"id": job.id, "name": job.spec.get("name"), "status": job.status, "reason": job.reason, "sweep": job.sweep}
    now = time.time()
    # The lock keeps a webhook from being deleted between this and the insert.
    for webhook in connection.scalars(_OF_TEAM.with_for_update(read=True, key_share=True), {"team": job.team}).all():
        event_id = new_id("evt")
        body = json.dumps({"object": "event", "id": event_id, "type": kind, "created_at": int(now), "data": data})
        connection.execute(insert(deliveries).values(id=event_id, webhook=webhook, body=body, tries=0, due_at=now))
