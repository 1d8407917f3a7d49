"""Prints the autoscaler's limits. Ray tells them only to a driver, so the service runs this as a Ray job."""

import json
from dataclasses import asdict

MARKER = "node groups: "


def main() -> None:
    import ray

    from mixtune.cluster.state import node_groups

    ray.init(log_to_driver=False)
    print(MARKER + json.dumps([asdict(group) for group in node_groups()]))


if __name__ == "__main__":
    main()
