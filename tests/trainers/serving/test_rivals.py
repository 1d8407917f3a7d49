import pytest

from mixtune.cluster.capacity import Need, NodeGroup
from mixtune_trainers.serving.rivals import ClusterView

T4, H100 = Need("gpu", "T4"), Need("gpu", "H100")
NODES = [{"GPU": 4, "accelerator_type:T4": 1}, {"GPU": 2, "accelerator_type:H100": 1}]


def view(*, reserved=0, free=0, groups=(), jobs=(), others=()):
    """`reserved` and `free` count T4s."""
    return ClusterView(
        NODES, [NODES[0] | {"GPU": free}], [NODES[0] | {"GPU": 4 - reserved}, NODES[1]], groups, jobs, others
    )


@pytest.mark.parametrize(
    ("wanted", "reserved", "gives_way"),
    [
        ([T4.bundle] * 4, 0, True),
        ([T4.bundle] * 4, 1, False),
        ([Need("gpu").bundle] * 5, 1, True),
        ([H100.bundle], 0, False),
        ([Need("cpu").bundle], 0, False),
    ],
)
def test_a_replica_gives_way_only_to_a_job_that_could_then_start(wanted, reserved, gives_way):
    assert view(jobs=[wanted], reserved=reserved).job_needs(T4) == gives_way


def test_another_model_is_a_rival_only_where_it_can_get_no_other_device():
    waiting = [Need("gpu").bundle]
    assert view(others=waiting).other_needs(T4)
    assert not view(others=waiting, free=1).other_needs(T4)
    assert not view(others=waiting, groups=[NodeGroup({"GPU": 4}, 3)]).other_needs(T4)
    assert not view(others=[H100.bundle]).other_needs(T4)
