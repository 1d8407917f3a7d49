"""The speeds of the runs that were started from this machine, for `mixtune inspect`. A service keeps its own."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from mixtune.runs.estimate import PEAKS, Estimate, Speed, Work, estimate, parse_prices, price_of
from mixtune.runs.storage import Location
from mixtune_trainers.sizing.layout import Devices

_SPEEDS = TypeAdapter(list[Speed])
_KEPT_OF_A_SIZE = 5


def hardware_of(devices: Devices) -> str:
    """Ray's accelerator type where the name holds one, as `NVIDIA H100 80GB HBM3` does."""
    words = devices.name.replace("-", " ").split()
    return devices.name if devices.name in PEAKS else next((name for name in PEAKS if name in words), devices.name)


def remember(speed: Speed, devices: Devices) -> None:
    hardware = hardware_of(devices)
    earlier = _read(hardware)
    alike = [one for one in earlier if abs(math.log2(one.token_flops / speed.token_flops)) < 1]
    kept = [one for one in earlier if one not in alike[_KEPT_OF_A_SIZE - 1 :]]
    with suppress(OSError):
        _file(hardware).write_bytes(_SPEEDS.dump_json([speed, *kept]))


def estimate_here(works: Sequence[Work], devices: Devices) -> Estimate | None:
    hardware, prices = hardware_of(devices), parse_prices(os.environ.get("MIXTUNE_PRICES", ""))
    found = estimate(works, hardware, _read(hardware))
    return found and found.priced(price_of(hardware, prices), os.environ.get("MIXTUNE_CURRENCY") or "USD")


def _read(hardware: str) -> list[Speed]:
    try:
        return _SPEEDS.validate_json(_file(hardware).read_bytes())
    except (OSError, ValidationError):
        return []


def _file(hardware: str) -> Location:
    from huggingface_hub.constants import HF_HOME

    folder = Location(os.environ.get("MIXTUNE_SPEEDS") or f"{HF_HOME}/mixtune/speeds")
    return folder / f"{hardware.replace('/', '-')}.json"
