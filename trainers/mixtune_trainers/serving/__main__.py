"""A replica's driver. It imports no torch, since it runs on Ray's head."""

import asyncio
import sys

from mixtune.cluster.capacity import Need
from mixtune.cluster.connection import RayConnection
from mixtune.runs.chat import WEIGHTS_FILE, Weights
from mixtune.runs.storage import Location


def main(folder: str, idle_seconds: str, kind: str, accelerator: str) -> None:
    with RayConnection(1) as connection:
        from mixtune_trainers.serving.ray_worker import RayWorker
        from mixtune_trainers.serving.replica import Replica
        from mixtune_trainers.serving.routes import serve

        connection.connect()
        worker = RayWorker(Need("gpu" if kind == "gpu" else "cpu", accelerator or None))
        weights = Weights.model_validate_json((Location(folder) / WEIGHTS_FILE).read_bytes())
        replica = Replica(worker, weights, float(idle_seconds))
        asyncio.run(serve(replica, worker.head_address, Location(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
