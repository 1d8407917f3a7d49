"""DeepSpeed's configuration, derived from the layout.

DeepSpeed is told that the model is fp32 whatever it is. It then casts nothing, so fp32 adapters and RoPE frequencies
survive on a bf16 base, and it sums gradients in fp32. Its ZeRO optimizers keep fp32 master weights all the same.
"""

from typing import Any

from mixtune.spec import JobSpec
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.sizing.memory import ZeroBuffers


def deepspeed_config(layout: Layout, spec: JobSpec) -> dict[str, Any]:
    # The one exception: offloaded trainable weights are stored in the dtype that the configuration names.
    declared = layout.precision if spec.tune.method == "full" and layout.offload == "all" else "fp32"
    return {
        # The engine marks the last micro-batch itself, and scales the loss itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "fp16": {"enabled": declared == "fp16", "loss_scale": 1},
        "bf16": {"enabled": declared == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
        "gradient_clipping": spec.train.max_grad_norm if layout.zero_stage else 0.0,  # ZeRO-0 clips by itself.
        "zero_optimization": _zero(layout),
        # torch's fused AdamW runs on every device and needs no compiler, as DeepSpeed's CPU Adam would.
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # It would synchronise the device in every micro-batch.
    }


def _zero(layout: Layout) -> dict[str, Any]:
    buffers = ZeroBuffers.on(layout.device)
    on_gpu = layout.device == "gpu"
    zero: dict[str, Any] = {
        "stage": layout.zero_stage,
        "overlap_comm": on_gpu and layout.zero_stage >= 2,
        "reduce_bucket_size": buffers.bucket,
        "allgather_bucket_size": buffers.bucket,
        "sub_group_size": buffers.bucket,
        "stage3_prefetch_bucket_size": buffers.prefetch,
        "stage3_max_live_parameters": buffers.prefetch,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,  # A layer is gathered in one piece, small parameters included.
        "leaf_module": {"classes": []},
    }
    if layout.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    if layout.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": on_gpu}
    return zero
