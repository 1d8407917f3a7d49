"""The JSON files of an export, derived from the base's own so that nothing we do not know about is lost."""

import json
from collections.abc import Mapping
from typing import Any

from mixtune_trainers.export.tokenizer import TrainedTokenizer

Json = dict[str, Any]


def encoded(content: Json) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def generation_config(base: Mapping[str, Any], tokens: TrainedTokenizer) -> Json:
    config = {key: value for key, value in base.items() if key not in ("_from_model_config", "use_cache")}
    stops = tokens.stops_with(base.get("eos_token_id"))
    config["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    config |= {"bos_token_id": tokens.begin, "pad_token_id": tokens.pad}
    if not config.get("do_sample"):  # transformers refuses to save sampling settings that have no effect.
        config = {key: value for key, value in config.items() if key not in ("temperature", "top_p", "top_k", "min_p")}
    return {key: value for key, value in config.items() if value is not None}


def dequantized(config: Mapping[str, Any]) -> Json:
    """FP8 and MXFP4 weights are exported in bf16."""
    if (config.get("quantization_config") or {}).get("quant_method") not in ("fp8", "mxfp4"):
        return dict(config)
    gone = ("quantization_config", "expert_dtype", "torch_dtype")
    return {key: value for key, value in config.items() if key not in gone} | {"dtype": "bfloat16"}


def model_config(base: Mapping[str, Any], tokens: TrainedTokenizer, changes: Json, vocabulary: int | None) -> Json:
    config = dequantized({k: v for k, v in base.items() if k not in ("_name_or_path", "transformers_weights")})
    if tokens.stops:
        # One id, which every config class accepts. The generation config has them all.
        changes = changes | {"eos_token_id": tokens.stops[0]}
    for part in [config, *([config["text_config"]] if isinstance(config.get("text_config"), dict) else [])]:
        part.update(changes, **({"use_cache": True} if part.get("use_cache") is False else {}))
        if "dtype" in changes and "torch_dtype" in part:
            part["torch_dtype"] = changes["dtype"]
        if vocabulary and ("vocab_size" in part or "text_config" not in part):
            part["vocab_size"] = vocabulary
    return config


def adapter_config(lora: Mapping[str, Any], base: str, revision: str | None) -> Json:
    """Only long-standing keys, so that older releases of PEFT and servers with their own reader accept it."""
    return {"peft_type": "LORA", "base_model_name_or_path": base, "revision": revision, "bias": "none", **lora}
