"""A model's modules with no weights in them: parameters are on the meta device, and buffers are real."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from mixtune.errors import UserError
from mixtune.runs.model_files import CONFIG, read_json

FACTORY_NOTE = "mixtune.json"
"""In the export of a user's own module: which factory builds it."""


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None  # Also a parameter that is being tied, which must stay the same object.
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def factory_module(factory: str, config: dict[str, Any]) -> nn.Module:
    module_name, _, function_name = factory.partition(":")
    try:
        function = getattr(importlib.import_module(module_name), function_name)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"model.factory {factory} cannot be imported ({error}). "
            "Put its module beside the spec or in the folder that you run mixtune from, or install it.",
            "model.factory",
        ) from None
    # In evaluation, torch's own transformer layers would read their weights directly, past any adapter.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        try:
            with _parameters_on_meta():
                module = function(dict(config))
        except (NotImplementedError, RuntimeError):  # It moves or reads its parameters, so they have to exist.
            module = function(dict(config))
    except Exception as error:
        raise UserError(
            f"model.factory {factory} failed on the config {config}: {type(error).__name__}: {error}", "model.factory"
        ) from error
    if not isinstance(module, nn.Module):
        raise UserError(
            f"model.factory {factory} returned a {type(module).__name__}, not an nn.Module.", "model.factory"
        )
    return module


def transformers_config(folder: Path, name: str, *, trust_remote_code: bool) -> PreTrainedConfig:
    if (folder / FACTORY_NOTE).exists():
        factory = read_json(folder / FACTORY_NOTE).get("factory")
        raise UserError(
            f"{name} holds the weights of a module that code builds. To run that code, set model.factory: {factory}",
            "model.factory",
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        raise _unknown(folder, name, trust_remote_code, str(error).strip().splitlines()[0]) from None
    quantization = quantization_of(config)
    if quantization and quantization.get("quant_method") not in ("fp8", "mxfp4", "bitnet"):
        raise UserError(
            f"{name} is stored quantised with {quantization.get('quant_method') or 'an unnamed method'}, which cannot "
            "be trained. Use the model's unquantised release; tune.quantize: 4bit makes that small in memory.",
            "model",
        )
    return config


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def transformers_module(
    config: PreTrainedConfig, name: str, dtype: torch.dtype, *, trust_remote_code: bool
) -> nn.Module:
    own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not own_code and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        auto_class = AutoModelForImageTextToText
    elif own_code or (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and _is_decoder(config)):
        auto_class = AutoModelForCausalLM
    else:
        cause = f"{config.model_type} is no decoder-only language model"
        raise _unknown(Path(config.name_or_path), name, trust_remote_code, cause)
    # Of the attention functions that are always there, only the eager one caps scores.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    try:
        with _parameters_on_meta():
            model: nn.Module = auto_class.from_config(
                config, dtype=dtype, attn_implementation=attention, trust_remote_code=trust_remote_code
            )
    except ImportError as error:
        raise UserError(f"{name} needs a package that is not installed: {error}", "model") from None
    config.get_text_config().use_cache = False
    if quantization_of(config).get("quant_method") == "bitnet":
        from mixtune_trainers.models.ternary import make_ternary

        make_ternary(model, quantization_of(config))
    return model


def _is_decoder(config: PreTrainedConfig) -> bool:
    """BERT and BART have causal classes too, but their checkpoints see the tokens that they are to predict."""
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or [])
    return not (masked or config.is_encoder_decoder)


def _unknown(folder: Path, name: str, trusted: bool, cause: str) -> UserError:
    if not trusted and "auto_map" in read_json(folder / CONFIG):
        return UserError(
            f"{name} comes with its own code. If you trust it, set model.trust_remote_code: true.",
            "model.trust_remote_code",
        )
    return UserError(f"{name} cannot be trained: {cause}", "model")
