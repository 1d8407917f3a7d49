"""How long a run will take: its work in FLOPs, over the speed that earlier runs reached on the same hardware. Pure."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from mixtune.errors import UserError

SPREAD = 1.4
"""From the likeliest duration to either end of its range."""
_NEAREST = 5
_LIKE_SIZE = 30  # Far smaller models keep a device far less busy, so their speed says nothing.

# Dense 16-bit TFLOP/s from the makers' data sheets, by Ray's accelerator type.
PEAKS = {
    "T4": 65,
    "V100": 125,
    "A10G": 70,
    "L4": 121,
    "L40S": 362,
    "A100": 312,
    "A100-40G": 312,
    "A100-80G": 312,
    "H20": 148,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "AMD-Instinct-MI210": 181,
    "AMD-Instinct-MI300X-OAM": 1307,
    "AMD-Instinct-MI325X-OAM": 1307,
}
_SHARE_OF_PEAK, _SPREAD_OF_PEAK, _FIXED_SECONDS = 0.25, 2.0, 180


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Work(_Value):
    """What one run has to compute, on any hardware."""

    training_flops: float
    tokens: int
    measuring_flops: float
    """Evaluations, probes and answers."""
    own_answers_flops: float = 0
    """Of writing self-replay's answers, which a node keeps for the next run on that base."""
    own_answers_key: str | None = None
    precision: str
    """As the spec asks for it."""
    workers: tuple[int, int]
    max_hours: float | None = None

    @property
    def token_flops(self) -> float:
        return self.training_flops / max(self.tokens, 1)


class Speed(_Value):
    """What one run reached."""

    flops_per_second: float
    """Of one GPU, or of all CPU workers together, since those share their cores."""
    fixed_seconds: float
    """Starting, preparing, loading and exporting."""
    token_flops: float
    precisions: tuple[str, str]
    """As asked for, and as chosen."""
    own_answers_key: str | None = None


class Estimate(_Value):
    """Each figure is a range. Waiting in the queue is not part of it."""

    seconds: tuple[float, float]
    """For a sweep, of all runs one after the other, with none stopped early."""
    gpu_hours: tuple[float, float]
    """Without GPUs, each CPU worker counts as one."""
    cost: tuple[float, float] | None = None
    """Where the operator has set a price."""
    currency: str | None = None
    hardware: str
    runs: int = 1
    earlier_runs: int
    """Whose speed it rests on. With 0 it rests on the GPU's data sheet."""
    cut_short: bool = False
    """`compute.max_hours` may end it before its last step."""

    @property
    def likeliest_seconds(self) -> float:
        return math.sqrt(self.seconds[0] * self.seconds[1])

    def priced(self, price: float | None, currency: str) -> Self:
        if price is None:
            return self
        return self.model_copy(update={"cost": tuple(price * one for one in self.gpu_hours), "currency": currency})

    def __str__(self) -> str:
        figures = [" to ".join(map(duration, self.seconds)), f"{_span(self.gpu_hours)} GPU hours"]
        figures += [f"{self.cost[0]:,.2f} to {self.cost[1]:,.2f} {self.currency}"] if self.cost else []
        earlier = f"{self.earlier_runs} earlier run{'s' * (self.earlier_runs > 1)}"
        basis = f"From {earlier} on {self.hardware}" if self.earlier_runs else f"From the {self.hardware}'s data sheet"
        runs = f", for all {self.runs} runs one after the other" * (self.runs > 1)
        return f"{', '.join(figures)}{runs}. {basis}." + " compute.max_hours may end it early." * self.cut_short


NO_ESTIMATE = "Unknown until a run with a model of about this size has finished on this hardware."


def estimate(works: Sequence[Work], hardware: str, speeds: Sequence[Speed]) -> Estimate | None:
    """`hardware` is `CPU`, `GPU` or an accelerator type, and `speeds` were reached on it, newest first."""
    parts, written = [], {speed.own_answers_key for speed in speeds} - {None}
    for work in works:
        flops = work.training_flops + work.measuring_flops
        flops += 0 if work.own_answers_key in written else work.own_answers_flops
        written |= {work.own_answers_key} - {None}
        if (part := _of_one(work, flops, hardware, _alike(work, speeds))) is None:
            return None
        parts.append(part)
    if not parts:
        return None
    return Estimate(
        seconds=(sum(part.seconds[0] for part in parts), sum(part.seconds[1] for part in parts)),
        gpu_hours=(sum(part.gpu_hours[0] for part in parts), sum(part.gpu_hours[1] for part in parts)),
        hardware=hardware,
        runs=len(parts),
        earlier_runs=min(part.earlier_runs for part in parts),
        cut_short=any(part.cut_short for part in parts),
    )


def _alike(work: Work, speeds: Sequence[Speed]) -> list[Speed]:
    """The newest of those whose model is nearest in size."""

    def distance(speed: Speed) -> float:
        return abs(math.log(speed.token_flops / work.token_flops))

    usable = [one for one in speeds if work.precision in one.precisions and distance(one) <= math.log(_LIKE_SIZE)]
    nearest = min(map(distance, usable), default=0)
    return [one for one in usable if distance(one) <= nearest + math.log(2)][:_NEAREST]


def _of_one(work: Work, flops: float, hardware: str, alike: Sequence[Speed]) -> Estimate | None:
    if alike:
        rate = statistics.median(speed.flops_per_second for speed in alike)
        fixed, spread = statistics.median(speed.fixed_seconds for speed in alike), SPREAD
    elif hardware in PEAKS and work.precision != "fp32":
        rate, fixed, spread = _SHARE_OF_PEAK * PEAKS[hardware] * 1e12, _FIXED_SECONDS, _SPREAD_OF_PEAK
    else:
        return None
    (fewest, most), limit = work.workers, 3600 * (work.max_hours or math.inf)
    slow, quick = (fixed + flops / rate / (1 if hardware == "CPU" else workers) for workers in work.workers)
    cases = itertools.product([(slow, fewest), (quick, most)], [1 / spread, spread])
    held = [min(seconds * factor, limit) * workers for (seconds, workers), factor in cases]
    return Estimate(
        seconds=(min(quick / spread, limit), min(slow * spread, limit)),
        gpu_hours=(min(held) / 3600, max(held) / 3600),
        hardware=hardware,
        earlier_runs=len(alike),
        cut_short=slow * spread > limit,
    )


def parse_prices(text: str) -> dict[str, float]:
    """From `2.5`, or `H100=3.2,A10G=0.9,CPU=0.05`. A price without a name is that of any GPU."""
    prices: dict[str, float] = {}
    for entry in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*(?:([\w.-]+)\s*=\s*)?(\d{1,12}(?:\.\d+)?)\s*", entry)
        if not match or (name := (match[1] or "GPU").upper()) in prices or (not match[1] and prices):
            raise UserError("MIXTUNE_PRICES should be the price of a GPU hour, such as 2.5, or 2.5,H100=3.2,CPU=0.05.")
        prices[name] = float(match[2])
    return prices


def price_of(hardware: str, prices: Mapping[str, float]) -> float | None:
    return prices.get(hardware.upper(), None if hardware == "CPU" else prices.get("GPU"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.{int(seconds < 600)}f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _span(hours: tuple[float, float]) -> str:
    return " to ".join(f"{one:,.0f}" if one >= 10 else f"{one:.2g}" for one in hours)
