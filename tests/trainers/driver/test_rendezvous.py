"""The rendezvous of workers on several machines, which a Ray on 127.0.0.1 never takes."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import ray

from mixtune_trainers.driver import rendezvous


def test_ranks_meet_at_the_address_that_rank_0_publishes(monkeypatch):
    published = Future()
    link = SimpleNamespace(publish=lambda key, value: published.set_result(value), lookup=lambda key: published)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "localhost")
    monkeypatch.setattr(ray, "get", Future.result)
    with ThreadPoolExecutor(2) as ranks:
        first, second = ranks.map(lambda rank: rendezvous._rendezvous(link, rank, 2), range(2))
    first.set("greeting", "hello")
    assert second.get("greeting") == b"hello"
    assert published.result() == ("localhost", first.port)
