"""A tiny model of each family that people tune, saved as it is published, with the family's real chat template."""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from benchmarks.families import config_of, two_layers
from tests.support.models import vary_constants

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 8}
_ENCODER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>")
_QWEN_VISION = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")


@dataclass(frozen=True)
class Family:
    shape: str
    template: str
    tokens: tuple[str, ...]
    """Padding, the beginning, the end of an answer, and the others that the template or the processor writes."""
    whole: dict = field(default_factory=dict)
    """The config around the text model's, where there is a vision tower."""
    processor: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)


FAMILIES = {
    "Llama 3": Family(
        "Llama 3.1 8B",
        "llama3_1",
        ("<|pad|>", "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    ),
    "Qwen3": Family("Qwen3 8B", "qwen3", _CHATML),
    "Qwen3 MoE": Family("Qwen3 30B-A3B", "qwen3", _CHATML),
    "Qwen3-Next": Family("Qwen3-Next 80B-A3B", "qwen3_instruct_2507", _CHATML),
    "Qwen3.5": Family(
        "Qwen3.5 9B",
        "qwen3_5_think",
        _CHATML + _QWEN_VISION,
        {"model_type": "qwen3_5", "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}}
        | {"vision_start_token_id": 5, "vision_end_token_id": 6, "image_token_id": 7, "video_token_id": 8},
        {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8},
    ),
    "gpt-oss": Family(
        "gpt-oss-20b",
        "gptoss",
        ("<|endoftext|>", "<|startoftext|>", "<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"),
    ),
    "Gemma 3": Family(
        "Gemma 3 12B",
        "gemma3",
        (
            "<pad>",
            "<bos>",
            "<end_of_turn>",
            "<start_of_turn>",
            "<start_of_image>",
            "<end_of_image>",
            "<image_soft_token>",
        ),
        {"model_type": "gemma3", "vision_config": _ENCODER | {"vision_use_head": False}, "mm_tokens_per_image": 4}
        | {"boi_token_index": 4, "eoi_token_index": 5, "image_token_index": 6},
        {"processor_class": "Gemma3Processor", "image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 4}
        | {"size": {"height": 16, "width": 16}},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    ),
    "Mistral Small": Family(
        "Mistral Small 3.1",
        "mistral_medium_3_5",
        ("<pad>", "<s>", "</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"),
        {"model_type": "mistral3", "vision_config": _ENCODER | {"model_type": "pixtral", "head_dim": 8}}
        | {"image_token_index": 3, "tie_word_embeddings": False},
        {"processor_class": "PixtralProcessor", "image_processor_type": "PixtralImageProcessor"},
    ),
    "Phi-4-mini": Family("Phi-4-mini", "phi4_mini", ("<|endoftext|>", "<s>", "<|end|>", "<|user|>", "<|assistant|>")),
}


def auto_class(name):
    return AutoModelForImageTextToText if FAMILIES[name].whole else AutoModelForCausalLM


def family_model(name):
    family = FAMILIES[name]
    text = two_layers(family.shape, tiny=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class(name).from_config(config_of(family.whole | {"text_config": text} if family.whole else text))
        vary_constants(model)
    return model.eval()


def save_family(folder, name):
    family = FAMILIES[name]
    family_model(name).save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    if family.processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(family.processor))
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
    if name == "gpt-oss":
        _with_mxfp4_experts(folder)
    return folder


def _tokenizer(family):
    vocabulary = {
        token: index for index, token in enumerate([*family.tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(family.tokens))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=(TEMPLATES / f"{family.template}.jinja").read_text(),
        extra_special_tokens=family.named_tokens,
        **dict(zip(("pad_token", "bos_token", "eos_token"), family.tokens, strict=False)),
    )


def _with_mxfp4_experts(folder):
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=random, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, generator=random, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
