"""Two replicas on one PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx2
import pytest

from mixtune_service.scheduler.cluster import Capacity
from tests.service.receiver import Receiver
from tests.service.site import spec
from tests.support.programs import wait_until
from tests.support.service import ServiceProcess

SECRETS_KEY = "k" * 32


def at_once(replicas, action):
    barrier = threading.Barrier(len(replicas))
    with ThreadPoolExecutor(len(replicas)) as pool:
        return list(pool.map(lambda replica: (barrier.wait(), action(replica))[1], replicas))


@pytest.fixture
def replicas(make_site, postgres):
    url = postgres.new_database()
    one, other = make_site(database_url=url), make_site(database_url=url)
    other.ray = one.ray
    one.ray.room = Capacity([{"CPU": 64, "GPU": 64}])
    other.restart()
    return one, other


def test_together_they_start_no_more_than_a_teams_gpus_even_if_both_believe_it_is_their_turn(replicas):
    one, other = replicas
    one.store.usage.set_limits("default", {"gpus": 2})
    small = one.submit()
    judge = one.reconciler._judge

    def overtaken(*arguments):
        """While it plans, it loses its connection and with that its turn, and the other starts a job."""
        decisions = judge(*arguments)
        other.submit(priority=1, compute={"workers": 2})
        other.reconcile()
        return decisions

    one.store.database.reconciler_turn = lambda: nullcontext(True)
    one.reconciler._judge = overtaken
    one.reconcile()
    assert (one.job(small).status, len(one.ray.started)) == ("queued", 1)


def test_together_they_store_no_more_than_a_teams_disk(replicas):
    replicas[0].store.usage.set_limits("default", {"disk_bytes": 1000})

    def upload(replica):
        with replica.http() as http:
            return http.post("/v1/files", files={"file": ("a.jsonl", b"x" * 600)}).status_code

    assert sorted(at_once(replicas, upload)) == [200, 403]


@pytest.mark.slow
def test_a_webhook_arrives_though_the_replica_that_was_sending_it_is_killed(postgres, tmp_path):
    with Receiver() as receiver:
        settings = {
            "database_url": postgres.new_database(),
            "storage": tmp_path / "storage",
            "ray_url": receiver.url,  # It is no Ray, so jobs stay queued.
            "allowed_webhooks": receiver.url,
            "secrets_key": SECRETS_KEY,
        }
        with ServiceProcess(tmp_path / "one", **settings) as one, one.client() as client:
            client.add_webhook(f"{receiver.url}/hook")
            receiver.open.clear()
            job_id = httpx2.post(f"{one.url}/v1/jobs", json=spec()).json()["id"]
            client.cancel(job_id)
            wait_until(lambda: receiver.requests, what="the first try")
            with ServiceProcess(tmp_path / "other", **settings) as other, other.client() as survivor:
                one.kill()
                receiver.open.set()
                wait_until(lambda: survivor.webhooks()[0].delivered_at, 120, "the delivery", pause=1)
                assert survivor.webhooks()[0].pending == 0
    assert len(receiver.events) == 2
    assert receiver.events[0] == receiver.events[1]
    assert receiver.events[0]["data"]["id"] == job_id
