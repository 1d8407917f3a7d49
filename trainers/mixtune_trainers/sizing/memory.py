"""A worker's peak memory, estimated from a model's sizes. `benchmarks/zero3_memory.py` checks the estimate."""

from dataclasses import dataclass

from mixtune_trainers.sizing.activations import Activations
from mixtune_trainers.sizing.layout import DeviceKind, Layout

MIB = 2**20
_FP32 = 4
_RUNTIME_BYTES = {"cpu": 600 * MIB, "gpu": 1024 * MIB}
"""The Python process with its libraries; on a GPU, the driver's context and the collectives' buffers."""
_CODE_BYTES = 0.5
_SCALE_BYTES = 0.016
"""Of a weight in four bits: a byte for each block of 64, and an fp32 for each 256 of those."""


@dataclass(frozen=True)
class ModelSizes:
    """What memory depends on. Sizes are in parameters."""

    trainable: int
    frozen: int
    quantizable: int
    """Of the frozen parameters, those that can be kept in four bits."""
    largest_quantizable: int
    quantized: bool
    trainable_in_fp32: bool
    """Adapters are; under full tuning, the model's own weights are in the run's precision."""
    largest_gather: int
    """The most parameters that ZeRO-3 gathers at once: a layer, or the embeddings."""
    largest_trainable_gather: int
    trainable_head: int
    viewed_experts: int
    """Of experts that share one tensor and run their own code, which saves views of it for the backward pass."""
    layers: int
    activations: Activations
    own_module: bool


@dataclass(frozen=True)
class ZeroBuffers:
    """DeepSpeed's buffers, in parameters. Large ones hide the network's latency, which a CPU hardly notices."""

    bucket: int
    prefetch: int

    @staticmethod
    def on(device: DeviceKind) -> "ZeroBuffers":
        return ZeroBuffers(bucket=2**25, prefetch=2**28) if device == "gpu" else ZeroBuffers(bucket=2**22, prefetch=0)


@dataclass(frozen=True)
class Memory:
    """One worker's peak, in bytes. For a CPU worker all is in `device`."""

    device: int
    host: int


def estimate(model: ModelSizes, layout: Layout, tokens: int, longest: int) -> Memory:
    """`tokens` is the size of the largest micro-batch, and `longest` that of its longest example."""
    state = _optimizer_state(model, layout) + _summed_gradients(model, layout)
    copies = 2 if layout.reference == "copy" else 1
    weights = copies * _weights(model, layout)
    scales = copies * _SCALE_BYTES * model.quantizable * model.quantized  # They are never divided or offloaded.
    checkpoint = 3 * _FP32 * model.trainable / layout.workers if layout.checkpoint_copy else 0
    working = _working_memory(model, layout) + _activations(model, layout, tokens, longest)

    offloaded = {"none": 0.0, "optimizer": state, "all": state + weights}[layout.offload]
    device = _RUNTIME_BYTES[layout.device] + weights + scales + state + working
    if layout.device == "cpu":
        return Memory(round(device + checkpoint), 0)
    return Memory(round(device - offloaded), round(_RUNTIME_BYTES["cpu"] + offloaded + checkpoint))


def _width(layout: Layout) -> int:
    return _FP32 if layout.precision == "fp32" else 2


def _trainable_width(model: ModelSizes, layout: Layout) -> int:
    return _FP32 if model.trainable_in_fp32 else _width(layout)


def _weights(model: ModelSizes, layout: Layout) -> float:
    quantized = model.quantizable if model.quantized else 0
    frozen = (model.frozen - quantized) * _width(layout) + quantized * _CODE_BYTES
    whole = frozen + model.trainable * _trainable_width(model, layout)
    return whole / layout.workers if layout.zero_stage == 3 else whole


def _optimizer_state(model: ModelSizes, layout: Layout) -> float:
    """Master weights and Adam's two moments. Under ZeRO-0 an fp32 weight is its own master."""
    if layout.zero_stage == 0:
        return (2 if _trainable_width(model, layout) == _FP32 else 3) * _FP32 * model.trainable
    return 3 * _FP32 * model.trainable / layout.workers


def _summed_gradients(model: ModelSizes, layout: Layout) -> float:
    """The fp32 sum that the optimizer reads. Offload keeps it twice: as it is summed, and beside the master weights."""
    copies = 1 if layout.offload == "none" else 2
    return copies * _FP32 * model.trainable / (layout.workers if layout.zero_stage else 1)


def _working_memory(model: ModelSizes, layout: Layout) -> float:
    """Gradients on their way to the sum, gathered weights and DeepSpeed's buffers; never offloaded."""
    buffers = ZeroBuffers.on(layout.device)
    fresh_gradients = model.largest_trainable_gather * _trainable_width(model, layout)
    in_transit = 4 * _FP32 * min(buffers.bucket, model.trainable) + 2 * _FP32 * model.largest_trainable_gather
    share = _FP32 * model.trainable / layout.workers
    if layout.zero_stage == 0:  # Its all-reduce flattens up to 500M gradients at a time.
        return fresh_gradients + (_FP32 * min(model.trainable, 5e8) if layout.workers > 1 else 0)
    if layout.zero_stage == 1:  # Every worker sums whole gradients until the step's last micro-batch.
        return fresh_gradients + in_transit + _FP32 * model.trainable
    if layout.zero_stage == 2:  # The worker's share passes through one more buffer.
        return fresh_gradients + in_transit + share
    gathered = 2 * model.largest_gather + min(buffers.prefetch, model.trainable + model.frozen)
    kept = layout.kept_layers if layout.activation_checkpointing else model.layers
    gathered += model.viewed_experts * kept // max(model.layers, 1)
    return fresh_gradients + in_transit + gathered * _width(layout)


def _activations(model: ModelSizes, layout: Layout, tokens: int, longest: int) -> float:
    checkpointed = model.layers - layout.kept_layers if layout.activation_checkpointing else 0
    own = tokens / layout.sequence_parallel
    peak = model.activations.peak(layout.device, own, longest, checkpointed=checkpointed, width=_width(layout))
    dequantized = model.largest_quantizable * model.quantized * _width(layout)
    return peak + dequantized + _FP32 * model.trainable_head
