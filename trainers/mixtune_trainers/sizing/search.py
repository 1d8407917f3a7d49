"""Decide the `auto` settings: the fastest layout that fits. Pure functions, without torch."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mixtune.errors import UserError
from mixtune.spec import ComputeSpec
from mixtune_trainers.sizing.layout import Devices, Layout, Offload, Precision, ReferenceKind, Sizing
from mixtune_trainers.sizing.memory import ModelSizes, estimate

HEADROOM = 0.85
"""A layout is chosen to fill at most this share of memory, and refused only if it is expected not to fit at all."""

_MICRO_BATCH_TOKENS: dict[str, tuple[int, ...]] = {"cpu": (2048, 1024, 512), "gpu": (16384, 8192, 4096, 2048)}
"""The sizes that keep a device busy. A CPU gains nothing from more, once activations leave its cache."""
_MOST_WORKERS = 4096

# ZeRO stage, offload and activation checkpointing, from the fastest to the most frugal. Checkpointing costs a third
# more compute whatever the network is like, so it comes before ZeRO-3, which sends every weight twice a micro-batch.
_LADDER: list[tuple[int, Offload, bool]] = [
    *((stage, "none", checkpointing) for checkpointing in (False, True) for stage in (0, 1, 2)),
    *((3, "none", checkpointing) for checkpointing in (False, True)),
    *((stage, "optimizer", checkpointing) for checkpointing in (False, True) for stage in (2, 1, 3)),
    *((3, "all", checkpointing) for checkpointing in (False, True)),
]


@dataclass(frozen=True)
class Workload:
    """All that the choice depends on."""

    model: ModelSizes
    compute: ComputeSpec
    devices: Devices
    workers: int
    longest: int
    """Tokens of the longest example."""
    batch_tokens: int
    """At most this many are in one step."""
    can_split: Callable[[int], bool]
    """Whether the model's sequences can be shared by that many workers."""
    reference: ReferenceKind = "none"
    begin_alike: bool = False
    """The examples share a long beginning, which each micro-batch computes again."""

    @property
    def memory_bytes(self) -> int:
        """Of one worker."""
        sharing = 1 if self.devices.kind == "gpu" else -(-self.workers // self.devices.count)
        return self.devices.memory_bytes // sharing

    def with_settings(self, **settings: object) -> "Workload":
        return replace(self, compute=self.compute.model_copy(update=settings))


def fastest_fit(job: Workload) -> Sizing:
    """Raises `UserError` if no layout that the settings allow can fit."""
    _refuse_contradictions(job)
    sizings = _sizings(job)
    best = next((sizing for sizing in sizings if _load(job, sizing) <= HEADROOM), None)
    best = best or min(sizings, key=lambda sizing: _load(job, sizing))
    if _load(job, best) > 1:
        raise UserError(f"{_shortage(job, best)} {_what_would_fit(job)}", param="compute")
    return _keeping_layers(job, best)


def fits_easily(job: Workload, factor: int) -> bool:
    """Whether the fastest layout would still fit with `factor` times the activations."""
    own = job.model.activations
    more = replace(job, model=replace(job.model, activations=replace(own, saved=own.saved * factor)))
    return any(_load(job, sizing) <= HEADROOM for sizing in _sizings(more)[:1])


def longest_fit(job: Workload) -> int:
    """The longest example, up to the job's own, that fits; 0 if none does."""
    return _last(range(job.longest + 1), lambda length: length < 2 or _fits(replace(job, longest=length)), least=2)


def _keeping_layers(job: Workload, sizing: Sizing) -> Sizing:
    """Checkpointing that was not asked for covers only as many layers as memory needs."""
    layout = sizing.layout
    if not layout.activation_checkpointing or job.compute.activation_checkpointing != "auto":
        return sizing
    if layout.zero_stage < 2:  # Nothing is sent between micro-batches, so small ones cost nothing.
        layout = replace(layout, micro_batch_tokens=min(layout.micro_batch_tokens, _micro_batch_sizes(job)[0][-1]))

    def keeping(layers: int) -> Sizing:
        return _estimated(job, replace(layout, kept_layers=layers))

    kept = _last(range(job.model.layers), lambda layers: _load(job, keeping(layers)) <= HEADROOM, least=1)
    return keeping(kept) if kept else sizing


def _refuse_contradictions(job: Workload) -> None:
    if job.compute.offload is True and job.compute.zero_stage == 0:
        raise UserError(
            "compute.offload needs ZeRO stage 1 or higher. Remove compute.zero_stage: 0.", param="compute.offload"
        )


def _precision(job: Workload) -> Precision:
    if job.compute.precision != "auto":
        return job.compute.precision
    if job.devices.bf16:
        return "bf16"
    return "fp16" if job.devices.kind == "gpu" else "fp32"  # A CPU without the instructions is 12 times slower in bf16.


def _rungs(job: Workload) -> Iterator[tuple[int, Offload, bool]]:
    compute = job.compute
    # A CPU worker has nowhere to offload to.
    offloading = False if compute.offload == "auto" and job.devices.kind == "cpu" else compute.offload
    for stage, offload, checkpointing in _LADDER:
        if (
            compute.zero_stage in ("auto", stage)
            and offloading in ("auto", offload != "none")
            and compute.activation_checkpointing in ("auto", checkpointing)
            and not (offload == "all" and job.devices.kind == "cpu")
        ):
            yield stage, offload, checkpointing


def _sizings(job: Workload) -> list[Sizing]:
    """Every layout that the settings allow, the fastest first. Even small micro-batches are faster than offload."""
    return [
        _sizing(job, rung, size)
        for offloading in (False, True)
        for sizes in _micro_batch_sizes(job)
        for rung in _rungs(job)
        if (rung[1] != "none") == offloading
        for size in sizes
    ]


def _micro_batch_sizes(job: Workload) -> list[list[int]]:
    """Those that keep a device busy, and then the least that holds an example."""
    if job.compute.micro_batch_tokens != "auto":
        return [[job.compute.micro_batch_tokens]]
    busy = _MICRO_BATCH_TOKENS[job.devices.kind]
    if job.begin_alike and job.devices.kind == "cpu" and 2 * job.longest > busy[0]:
        busy = (2 * busy[0], *busy)
    least = [min(job.longest, busy[-1])]
    if job.model.own_module:  # It takes one example a call, so a larger micro-batch would only hold more memory.
        return [least]
    return [[size * job.compute.sequence_parallel for size in busy], least]


def _sizing(job: Workload, rung: tuple[int, Offload, bool], micro_batch_tokens: int) -> Sizing:
    stage, offload, checkpointing = rung
    layout = Layout(
        workers=job.workers,
        device=job.devices.kind,
        precision=_precision(job),
        zero_stage=stage,
        offload=offload,
        micro_batch_tokens=micro_batch_tokens,
        activation_checkpointing=checkpointing,
        compile=job.devices.native_kernels if job.compute.compile == "auto" else job.compute.compile,
        sequence_parallel=job.compute.sequence_parallel,
        reference=job.reference,
    )
    sizing = _estimated(job, layout)
    main_memory_load = _load(job, sizing) if layout.device == "cpu" else _host_load(job, sizing)
    return sizing if main_memory_load <= HEADROOM else _estimated(job, replace(layout, checkpoint_copy=False))


def _estimated(job: Workload, layout: Layout) -> Sizing:
    share = job.batch_tokens // layout.data_ranks + (job.longest if layout.data_ranks > 1 else 0)
    memory = estimate(job.model, layout, max(job.longest, min(layout.micro_batch_tokens, share)), job.longest)
    return Sizing(layout, memory.device, job.model.trainable, job.model.frozen, memory.host)


def _host_load(job: Workload, sizing: Sizing) -> float:
    return sizing.host_memory_bytes / job.devices.host_memory_bytes if job.devices.host_memory_bytes else 0


def _load(job: Workload, sizing: Sizing) -> float:
    """The fuller of the device's memory and, where its size is known, main memory."""
    return max(sizing.memory_bytes / job.memory_bytes, _host_load(job, sizing))


def _fits(job: Workload) -> bool:
    return any(_load(job, sizing) <= HEADROOM for sizing in _sizings(job))


def _shortage(job: Workload, sizing: Sizing) -> str:
    needed, there, memory = sizing.memory_bytes, job.memory_bytes, f"on {job.devices.name}"
    if needed <= there and job.devices.host_memory_bytes:
        needed, there, memory = sizing.host_memory_bytes, job.devices.host_memory_bytes, "of main memory"
    return (
        f"The job does not fit: a worker would need about {needed / 2**30:,.1f} GB {memory} and has "
        f"{there / 2**30:,.1f} GB, even with {sizing.layout.describe()}."
    )


def _what_would_fit(job: Workload) -> str:
    remedies = []
    for key in ("zero_stage", "offload", "activation_checkpointing", "micro_batch_tokens", "precision"):
        if getattr(job.compute, key) != "auto" and _fits(job.with_settings(**{key: "auto"})):
            remedies.append(f"compute.{key}: auto")
    if workers := _fewest_workers(job):
        remedies.append(f"compute.workers: {workers}" + (", each on a node like this" * (job.devices.kind == "cpu")))
    if length := longest_fit(job):
        remedies.append(f"train.max_length: {length}")
    if degree := next((d for d in _wider_splits(job) if _fits(job.with_settings(sequence_parallel=d))), None):
        remedies.append(f"compute.sequence_parallel: {degree}")
    model = job.model
    if not model.trainable_in_fp32:
        adapters = (model.trainable + model.frozen) // 100
        lora = replace(
            model,
            frozen=model.trainable + model.frozen,
            trainable=adapters,
            trainable_in_fp32=True,
            trainable_head=0,
            largest_trainable_gather=adapters // model.layers,
        )
        if _fits(replace(job, model=lora)):
            remedies.append("tune.method: lora")
    elif not model.quantized and _fits(replace(job, model=replace(model, quantized=True))):
        remedies.append("tune.quantize: 4bit")
    if not remedies:
        return "Use devices with more memory, or a smaller model."
    return f"It would fit with {' or with '.join(remedies)}."


def _wider_splits(job: Workload) -> Iterator[int]:
    degrees = range(job.compute.sequence_parallel + 1, job.workers + 1)
    return (degree for degree in degrees if job.workers % degree == 0 and job.can_split(degree))


def _fewest_workers(job: Workload) -> int:
    """More workers than now, on a device each; 0 if no number is enough."""
    counts = range(_MOST_WORKERS, 0, -1)
    counts = counts[_MOST_WORKERS % job.compute.sequence_parallel :: job.compute.sequence_parallel]
    fewest = _last(counts, lambda n: _fits(replace(job, workers=n, devices=replace(job.devices, count=n))), least=1)
    return max(fewest, job.workers) if fewest else 0


def _last(values: range, holds: Callable[[int], bool], *, least: int) -> int:
    """The last of the leading values for which `holds` is true; 0 if there is none, or it is below `least`."""
    count = bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count and values[count - 1] >= least else 0
