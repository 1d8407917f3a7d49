"""The speed that a finished run has reached, for the estimates of later ones."""

import time
from contextlib import suppress

import psutil
from torch import nn

from mixtune.runs import confinement
from mixtune.runs.estimate import Speed
from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune_data.plan import DataPlan
from mixtune_trainers.driver import clock
from mixtune_trainers.estimate.history import remember
from mixtune_trainers.estimate.work import work_of
from mixtune_trainers.sizing.layout import Devices, Layout


def recorded_speed(
    folder: RunFolder, plan: DataPlan, model: nn.Module, devices: Devices, layout: Layout
) -> Speed | None:
    """Of the steps that this command took. A service keeps its jobs' speeds itself."""
    with suppress(Exception):  # A model that has been delivered is not failed for the sake of later estimates.
        events, now, work = clock.of_last_command(read_events(folder)), time.time(), work_of(plan, model)
        if rate := clock.tokens_per_second(events):
            speed = Speed(
                flops_per_second=rate * work.token_flops / (layout.workers if devices.kind == "gpu" else 1),
                fixed_seconds=now - psutil.Process().create_time() - clock.seconds_computing_or_waiting(events, now),
                token_flops=work.token_flops,
                precisions=(work.precision, layout.precision),
                own_answers_key=work.own_answers_key,
            )
            if confinement.current() is None:
                remember(speed, devices)
            return speed
    return None
