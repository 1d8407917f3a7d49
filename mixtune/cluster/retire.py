"""The head pod's preStop hook: tells the runs that their node is going, and returns once they have saved and ended.

Ray's own drain on SIGTERM waits for the node to be idle. A head on which Ray Data has left its actors never is, so
an upgrade would wait for the whole grace period.
"""

import time

from ray._private.services import canonicalize_bootstrap_address_or_die
from ray._raylet import RAY_INTERNAL_NAMESPACE_PREFIX, GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import DrainNodeReason  # type: ignore[attr-defined]

_POLL_SECONDS = 1.0


def main() -> None:
    gcs = GcsClient(address=canonicalize_bootstrap_address_or_die("auto"))
    head = next(node_id for node_id, node in gcs.get_all_node_info().items() if node.is_head_node)
    no_deadline = 0
    gcs.drain_node(head.hex(), DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "Its pod is ending.", no_deadline)
    while any(
        not job.is_dead and not job.config.ray_namespace.startswith(RAY_INTERNAL_NAMESPACE_PREFIX)
        for job in gcs.get_all_job_info(skip_submission_job_info_field=True, skip_is_running_tasks_field=True).values()
    ):
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
