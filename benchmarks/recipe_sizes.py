"""What the `auto` settings choose for each recipe at its real size, and the memory that they expect.

    python -m benchmarks.recipe_sizes

It needs no weights, no data and no GPU: each model is a config of the right shape.
"""

import json
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from mixtune.spec import load_spec
from mixtune_trainers.sizing.choose import choose_layout
from mixtune_trainers.sizing.devices import described

EXAMPLES = Path(__file__).parents[1] / "examples"
TERNARY_140B = {
    "hidden_size": 12288,
    "intermediate_size": 32768,
    "num_hidden_layers": 90,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"},
}
OWN_108M = {"vocab_size": 29_440, "width": 768, "heads": 12, "layers": 12, "block_size": 512}
BATCH = {"train.batch_tokens": 8192}  # For the recipes that leave it to their data.
CASES = [
    ("frozen_experts", "16x141GB", {}),
    ("frozen_experts", "16x80GB", {}),
    ("huge_replay", "48x80GB", {}),
    ("huge_replay", "16x192GB", {}),
    ("chat_lora", "1x24GB", BATCH),
    ("chat_lora", "1x12GB", BATCH | {"tune.quantize": "4bit"}),
    ("own_model", "1x4GB", BATCH),
    ("own_model", "1x4GB", BATCH | {"compute.precision": "fp16"}),
    ("answers_only", "1x4GB", BATCH),
]


def models(folder: Path) -> dict[str, dict[str, str]]:
    AutoConfig.for_model("deepseek_v4").save_pretrained(folder / "frozen_experts")
    AutoConfig.for_model("bitnet", **TERNARY_140B).save_pretrained(folder / "huge_replay")
    AutoConfig.for_model("mistral", vocab_size=32768, sliding_window=None).save_pretrained(folder / "chat_lora")
    (folder / "config.json").write_text(json.dumps(OWN_108M))
    own = {"path": str(folder), "factory": "own_gpt:build"}
    return {name: {"path": str(folder / name)} for name, _, _ in CASES} | {"own_model": own, "answers_only": own}


def main() -> None:
    sys.path.append(str(EXAMPLES))
    print("| Recipe | Trained, frozen | GPUs | Chosen | A GPU | Main memory a GPU |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = models(Path(folder))
        for name, hardware, changes in CASES:
            spec = load_spec(EXAMPLES / f"{name}.yaml").changed({"model": model[name], **changes})
            devices = described(hardware)
            sizing = choose_layout(spec, devices, devices.count)
            counts = f"{sizing.trainable_parameters / 1e6:,.1f}M, {sizing.frozen_parameters / 1e6:,.0f}M"
            chosen = sizing.layout.describe().partition(", ")[2] + ", 4-bit base" * (spec.tune.quantize == "4bit")
            memory = f"{sizing.memory_bytes / 2**30:.1f} GiB | {sizing.host_memory_bytes / 2**30:.0f} GiB"
            print(f"| `{name}` | {counts} | {hardware} | {chosen} | {memory} |")


if __name__ == "__main__":
    main()
