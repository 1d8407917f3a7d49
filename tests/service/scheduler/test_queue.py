from hypothesis import given
from hypothesis import strategies as st

from mixtune.cluster.capacity import NodeGroup
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.scheduler.queue import judge_size, plan
from mixtune_service.store.records import JobRecord
from tests.service.site import spec

H100 = {"CPU": 16, "GPU": 8, "accelerator_type:H100": 1}
A10 = {"CPU": 4, "GPU": 1, "accelerator_type:A10G": 1}


def job(number, priority=0, **compute):
    return JobRecord(f"job-{number}", "default", spec(priority=priority, compute=compute), number=number)


def started(queued, active, capacity):
    return [decision.job.number for decision in plan(queued, active, capacity) if decision.action == "start"]


def test_jobs_start_by_priority_and_then_in_order():
    assert started([job(3), job(1), job(2), job(4, priority=1)], [], Capacity([{"CPU": 3}])) == [4, 1, 2]


def test_a_small_job_does_not_pass_a_large_one_and_both_say_why():
    large, small = plan([job(2, workers=8), job(3)], [job(1, workers=2)], Capacity([H100]))
    assert (large.action, large.reason) == ("wait", "Waiting for 8 x GPU: 6 of the cluster's 8 are free.")
    assert small.action == "wait"
    assert "behind" in small.reason


def test_a_job_passes_one_that_waits_for_other_devices():
    queued = [job(2, workers=8, accelerator="H100"), job(3, accelerator="A10G"), job(4, device="cpu"), job(5)]
    assert started(queued, [job(1, accelerator="H100")], Capacity([H100, A10])) == [3, 4]


def test_devices_that_others_hold_on_ray_are_not_free():
    capacity = Capacity([H100], taken=[H100 | {"GPU": 6}])
    assert started([job(1, workers=2), job(2)], [], capacity) == [1]


def test_an_elastic_job_starts_at_its_minimum_and_keeps_room_to_grow():
    assert started([job(2, workers=[2, 8]), job(3)], [job(1, workers=5)], Capacity([H100])) == [2]
    assert started([job(3)], [job(2, workers=[2, 8])], Capacity([H100])) == []


def test_an_autoscaling_cluster_is_judged_by_what_it_can_grow_to():
    capacity = Capacity([{"CPU": 0}], groups=[NodeGroup(H100, max_nodes=2)])
    (decision,) = plan([job(1, workers=16)], [], capacity)
    assert (decision.action, decision.device) == ("start", "gpu")
    assert judge_size(job(1, workers=16), capacity) is None
    assert "can grow to 16" in judge_size(job(1, workers=17), capacity).reason


@given(st.lists(st.integers(1, 8), min_size=1, max_size=12))
def test_a_stream_of_small_jobs_starves_nobody_and_never_overfills(sizes):
    queued, active, order = [job(n, workers=size) for n, size in enumerate(sizes)], [], []
    for number in range(len(sizes), 2 * len(sizes)):
        queued.append(job(number))
        starting = started(queued, active, Capacity([H100]))
        active += [one for one in queued if one.number in starting]
        queued = [one for one in queued if one.number not in starting]
        order += starting
        assert sum(one.spec["compute"].get("workers", 1) for one in active) <= 8
        active.pop(0)
    assert order[: len(sizes)] == list(range(len(sizes)))
