from mixtune.cluster.capacity import Need, NodeGroup, need_of, never_fits
from mixtune.spec import ComputeSpec

HEAD = {"memory": 1}
H100 = {"CPU": 64, "GPU": 8, "accelerator_type:H100": 1}


def test_a_job_larger_than_the_cluster_can_ever_be_is_refused_with_what_fits():
    assert never_fits(ComputeSpec(workers=8), [HEAD, H100], []) is None
    assert "needs 9 x GPU, and the cluster has 8" in never_fits(ComputeSpec(workers=9), [HEAD, H100], [])
    assert never_fits(ComputeSpec(workers=(16, 99)), [HEAD], [NodeGroup(H100, 2)]) is None
    assert "can grow to 16" in never_fits(ComputeSpec(workers=17), [HEAD, H100], [NodeGroup(H100, 2)])
    assert "one that it has: H100" in never_fits(ComputeSpec(accelerator="A100"), [H100], [])
    assert "x GPU" in never_fits(ComputeSpec(device="gpu"), [{"CPU": 8}], [])


def test_auto_means_gpus_even_while_none_is_up():
    assert need_of(ComputeSpec(), [{"CPU": 4}], [NodeGroup(H100, 1)]) == Need("gpu")
    assert need_of(ComputeSpec(), [{"CPU": 4}], []) == Need("cpu")
    assert need_of(ComputeSpec(device="cpu"), [H100], []) == Need("cpu")


def test_a_worker_cannot_be_split_over_nodes():
    assert Need("gpu").count([{"GPU": 0.5}, {"GPU": 1.5}]) == 1
