"""The settings under which a benchmark's own process joins an embedded Ray."""

import os

from mixtune.cluster.embedded import LOOPBACK_ENV


def set_ray_env():
    """Call it before Ray is imported."""
    os.environ.update(LOOPBACK_ENV, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
